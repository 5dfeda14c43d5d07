"""Sweeps of a graph over steps, in float64 logs. One program has one segment and one direction.

Scores pass between a program's threads through global memory, and never between programs of one
launch. Each barrier says which values it guards.
"""

import triton.language as tl

from k2grad.runtime.triton.launch import EXTREME, ZERO, Kernel, helper

# A table of groups has a row for each graph: where each class of group begins, then the groups'
# numbers, first members and sizes, largest first. The classes give each group a whole TILE of
# lanes, a warp, and FEW.
HEADER = tl.constexpr(4)
MEDIUM_LANES = tl.constexpr(32)
ARC_TILE = tl.constexpr(256)


@helper
def _terms(
    members: tl.tensor,
    is_member: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    addends: tl.tensor,
    addend_index: tl.tensor,
) -> tl.tensor:
    terms = tl.load(values + tl.load(index + members, is_member, 0), is_member, ZERO)
    if addend_index is not None:
        members = tl.load(addend_index + members, is_member, 0)
    if addends is not None:
        terms += tl.load(addends + members, is_member, 0.0)
    return terms


@helper
def _sum_groups(
    out: tl.tensor,
    tables: tl.tensor,
    graph: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    addends: tl.tensor,
    addend_index: tl.tensor,
    factors: tl.tensor,
    factor_index: tl.tensor,
    LOG: tl.constexpr,
    TILE: tl.constexpr,
    FEW: tl.constexpr,
) -> None:
    """out[g] = factor(g) + the semiring's sum of value(i) + addend(i) over g's members i.

    The addends, their index and the factors may each be None.
    """
    table = tables + graph * (HEADER + 3 * width)
    for kind in tl.static_range(3):
        _sum_class(
            out, table, kind, width, values, index, addends, addend_index, factors, factor_index,
            LOG, TILE, TILE if kind == 0 else MEDIUM_LANES if kind == 1 else FEW,
        )  # fmt: skip


@helper
def _sum_class(
    out: tl.tensor,
    table: tl.tensor,
    kind: tl.constexpr,
    width: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    addends: tl.tensor,
    addend_index: tl.tensor,
    factors: tl.tensor,
    factor_index: tl.tensor,
    LOG: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    first, last = tl.load(table + kind), tl.load(table + kind + 1)
    while first < last:
        indices = first + tl.arange(0, TILE // LANES)
        is_group = indices < last
        groups = tl.load(table + HEADER + indices, is_group, 0)
        members = tl.load(table + HEADER + width + indices, is_group, 0)[None, :]
        ends = members + tl.load(table + HEADER + 2 * width + indices, is_group, 0)[None, :]
        # Lanes first, or Triton moves each gather through shared memory.
        lanes = tl.arange(0, LANES)[:, None]
        members += lanes
        done, largest = tl.full((), LANES, tl.int32), tl.load(table + HEADER + 2 * width + first)
        # Each lane keeps its best term, and its sum in units of that.
        best = _terms(members, members < ends, values, index, addends, addend_index)
        sums = tl.full(best.shape, 1.0, tl.float64)
        while done < largest:
            terms = _terms(
                members + done, members + done < ends, values, index, addends, addend_index
            )
            if LOG:
                ratios = tl.exp(-tl.abs(terms - best))
                sums = tl.where(terms > best, sums * ratios + 1.0, sums + ratios)
            best = tl.maximum(best, terms)
            done += LANES
        totals = tl.max(best, 0)
        if LOG:
            totals += tl.log(tl.sum(sums * tl.exp(best - totals[None, :]), 0))
        if factors is not None:
            totals += tl.load(factors + tl.load(factor_index + groups, is_group, 0))
        # By each group's first lane. A store with no lanes would also go through shared memory.
        tl.store(out + groups[None, :] + lanes, totals[None, :], is_group[None, :] & (lanes == 0))
        first += TILE // LANES


@helper
def _start_at(row: tl.tensor, state: tl.tensor, num_states: tl.tensor, TILE: tl.constexpr) -> None:
    first = 0
    while first < num_states:
        states = first + tl.arange(0, TILE)
        tl.store(row + states, tl.where(states == state, 0.0, ZERO), states < num_states)
        first += TILE
    tl.debug_barrier()  # the first step's threads read states that others wrote here


@Kernel
def sweep(
    history: tl.tensor,
    totals: tl.tensor,
    onward: tl.tensor,
    emissions: tl.tensor,
    segments: tl.tensor,
    finals: tl.tensor,
    node_slots: tl.tensor,
    node_states: tl.tensor,
    entering: tl.tensor,
    sources: tl.tensor,
    entering_weights: tl.tensor,
    leaving: tl.tensor,
    arc_nodes: tl.tensor,
    leaving_weights: tl.tensor,
    by_state: tl.tensor,
    state_nodes: tl.tensor,
    graph_step: tl.int64,
    weight_step: tl.int64,
    num_states: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    num_rows: tl.int64,
    width: tl.int64,
    begin: tl.int64,
    end: tl.int64,
    LOG: tl.constexpr,
    TILE: tl.constexpr,
    FEW: tl.constexpr,
) -> None:
    """Grid (segments, directions). `by_state` is None where the nodes are the states."""
    segment = tl.program_id(0).to(tl.int64)
    graph, steps = segment * graph_step, tl.load(segments + 3 * segment + 2) + 1
    stop, final = tl.minimum(end, steps), tl.load(finals + graph)
    rows = history + (tl.program_id(1) * tl.num_programs(0) + segment) * num_rows * width
    emissions += segment * (end - begin) * (num_slots + 1)
    node_slots += graph * num_nodes
    if tl.program_id(1) == 0:
        if begin == 0:
            _start_at(rows, 0, num_states, TILE)
        step = begin
        while step < stop:
            old = rows + (step - begin) * width
            nodes = old + 2 * width - num_nodes
            _sum_groups(
                nodes, entering, graph, num_nodes, old, sources,
                entering_weights + segment * weight_step, None,
                emissions + (step - begin) * (num_slots + 1), node_slots, LOG, TILE, FEW,
            )  # fmt: skip
            # Any thread may read any node next. Each step writes a new row, so a thread that
            # runs ahead overwrites nothing that a slower one still reads.
            tl.debug_barrier()
            if by_state is not None:
                _sum_groups(
                    old + width, by_state, graph, num_states, nodes, state_nodes,
                    None, None, None, None, LOG, TILE, FEW,
                )  # fmt: skip
                tl.debug_barrier()  # likewise for the states
            step += 1
        if (begin < steps) & (steps <= end):  # after the last step's barrier
            tl.store(totals + segment, tl.load(rows + (steps - begin) * width + final))
    elif LOG:
        if (begin < steps) & (steps <= end):
            _start_at(rows + (steps - begin) * width, final, num_states, TILE)
        onward += segment * num_nodes
        step = stop - 1
        while step >= begin:
            new = rows + (step - begin) * width
            first = 0
            while first < num_nodes:
                ids = first + tl.arange(0, TILE)
                is_node = ids < num_nodes
                slots = tl.load(node_slots + ids, is_node, 0)
                scores = tl.load(emissions + (step - begin) * (num_slots + 1) + slots)
                states = tl.load(node_states + graph * num_nodes + ids, is_node, 0)
                tl.store(onward + ids, scores + tl.load(new + width + states), is_node)
                first += TILE
            tl.debug_barrier()  # any thread may read any of `onward`
            _sum_groups(
                new, leaving, graph, num_states, onward, arc_nodes,
                leaving_weights + segment * weight_step, None, None, None, LOG, TILE, FEW,
            )  # fmt: skip
            # The next step reads these states, and overwrites `onward`, which is still being
            # read until every thread is here.
            tl.debug_barrier()
            step -= 1


@Kernel
def sum_slots(
    out: tl.tensor,
    history: tl.tensor,
    segments: tl.tensor,
    by_slot: tl.tensor,
    slot_nodes: tl.tensor,
    slot_states: tl.tensor,
    graph_step: tl.int64,
    count: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    num_rows: tl.int64,
    width: tl.int64,
    begin: tl.int64,
    end: tl.int64,
    TILE: tl.constexpr,
    FEW: tl.constexpr,
) -> None:
    """Grid (segments x steps): the log of the sum of the paths through each slot."""
    program = tl.program_id(0).to(tl.int64)
    segment, step = program // (end - begin), program % (end - begin)
    if begin + step < tl.load(segments + 3 * segment + 2):
        forward = history + (segment * num_rows + step + 1) * width
        _sum_groups(
            out + program * num_slots, by_slot, segment * graph_step, num_slots,
            forward + width - num_nodes, slot_nodes,
            forward + count.to(tl.int64) * num_rows * width, slot_states, None, None,
            True, TILE, FEW,
        )  # fmt: skip


@Kernel
def count_arcs(
    counts: tl.tensor,
    history: tl.tensor,
    totals: tl.tensor,
    emissions: tl.tensor,
    segments: tl.tensor,
    arc_splits: tl.tensor,
    sources: tl.tensor,
    dests: tl.tensor,
    arc_slots: tl.tensor,
    weights: tl.tensor,
    graph_step: tl.int64,
    weight_step: tl.int64,
    count_step: tl.int64,
    count: tl.int64,
    num_slots: tl.int64,
    num_rows: tl.int64,
    width: tl.int64,
    begin: tl.int64,
    end: tl.int64,
) -> None:
    """Grid (segments x tiles of arcs). One thread adds up an arc's steps, in their order."""
    count = count.to(tl.int64)
    tiles = tl.num_programs(0) // count
    segment, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    graph, total = segment * graph_step, tl.load(totals + segment)
    arcs = tl.load(arc_splits + graph) + tile * ARC_TILE + tl.arange(0, ARC_TILE)
    is_arc = arcs < tl.where(tl.abs(total) < EXTREME, tl.load(arc_splits + graph + 1), 0)
    row = history + segment * num_rows * width
    forward = row + tl.load(sources + arcs, is_arc, 0)
    backward = row + (count * num_rows + 1) * width + tl.load(dests + arcs, is_arc, 0)
    emitted = emissions + segment * (end - begin) * (num_slots + 1)
    emitted += tl.load(arc_slots + arcs, is_arc, 0)
    weight = tl.load(weights + segment * weight_step + arcs, is_arc, 0.0)
    sums = tl.load(counts + segment * count_step + arcs, is_arc, 0.0)
    steps = tl.minimum(end, tl.load(segments + 3 * segment + 2) + 1) - begin
    step = tl.zeros((), tl.int64)
    while step < steps:
        through = tl.load(forward + step * width) + weight
        through += tl.load(emitted + step * (num_slots + 1)) + tl.load(backward + step * width)
        sums += tl.exp(tl.minimum(through - total, 0.0))
        step += 1
    tl.store(counts + segment * count_step + arcs, sums, is_arc)


@Kernel
def trace_back(
    path: tl.tensor,
    states: tl.tensor,
    history: tl.tensor,
    totals: tl.tensor,
    emissions: tl.tensor,
    segments: tl.tensor,
    arrival_splits: tl.tensor,
    arrivals: tl.tensor,
    sources: tl.tensor,
    arc_slots: tl.tensor,
    weights: tl.tensor,
    graph_step: tl.int64,
    weight_step: tl.int64,
    num_states: tl.int64,
    num_slots: tl.int64,
    num_steps: tl.int64,
    num_rows: tl.int64,
    width: tl.int64,
    begin: tl.int64,
    end: tl.int64,
) -> None:
    """Grid (segments). The state passes between steps by a reduction, with its own barriers."""
    segment = tl.program_id(0).to(tl.int64)
    if tl.abs(tl.load(totals + segment)) < EXTREME:
        state = tl.load(states + segment)
        splits = arrival_splits + segment * graph_step * num_states
        step = tl.minimum(end, tl.load(segments + 3 * segment + 2) + 1) - 1
        while step >= begin:
            row = history + (segment * num_rows + step - begin) * width
            emitted = emissions + (segment * (end - begin) + step - begin) * (num_slots + 1)
            first, last = tl.load(splits + state), tl.load(splits + state + 1)
            best = tl.full((ARC_TILE,), ZERO, tl.float64)
            chosen = tl.full((ARC_TILE,), -1, tl.int32)
            while first < last:
                indices = first + tl.arange(0, ARC_TILE)
                is_arc = indices < last
                arcs = tl.load(arrivals + indices, is_arc, 0)
                scores = tl.load(row + tl.load(sources + arcs, is_arc, 0))
                scores += tl.load(weights + segment * weight_step + arcs)
                scores += tl.load(emitted + tl.load(arc_slots + arcs, is_arc, 0))
                wins = is_arc & ((scores > best) | ((scores == best) & (arcs > chosen)))
                best, chosen = tl.where(wins, scores, best), tl.where(wins, arcs, chosen)
                first += ARC_TILE
            arc = tl.max(tl.where(best == tl.max(best, 0), chosen, -1), 0)
            tl.store(path + segment * num_steps + step, arc)
            state = tl.load(sources + arc).to(tl.int64)
            step -= 1
        tl.debug_barrier()  # every thread has read the old state
        tl.store(states + segment, state)
