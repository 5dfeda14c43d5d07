"""Both sweeps of each large row again, in pairs. Such rows are rare, so it is plain and slow.

In memory the low parts of some pairs lie a *gap* after their high parts.
"""

import triton.language as tl

from k2grad.ops.graph.triton_sweeps import HEADER
from k2grad.runtime.triton import pairs
from k2grad.runtime.triton.launch import ZERO, Kernel, helper
from k2grad.runtime.triton.packed import admit

_TILE = tl.constexpr(512)
_SCAN_TILE = tl.constexpr(4096)
_LANES = tl.constexpr(8)


@helper
def _sum_groups(
    out: tl.tensor,
    out_gap: tl.tensor,
    tables: tl.tensor,
    graph: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
    gap: tl.tensor,
    index: tl.tensor,
    addends: tl.tensor,
    factors: tl.tensor,
    factor_index: tl.tensor,
) -> None:
    """As the sweep's own. The values and the sums are pairs, and the others are scores or None."""
    table, first = tables + graph * (HEADER + 3 * width) + HEADER, 0
    while first < width:
        indices = first + tl.arange(0, _TILE // _LANES)
        is_group = indices < width
        members = tl.load(table + width + indices, is_group, 0)[None, :]
        ends = members + tl.load(table + 2 * width + indices, is_group, 0)[None, :]
        lanes = tl.arange(0, _LANES)[:, None]
        members += lanes
        # Each lane's sum is exp(top + best) * sums.
        top, best = tl.full(members.shape, ZERO, tl.float64), tl.zeros(members.shape, tl.float64)
        sums, left = best + 1.0, tl.load(table + 2 * width + first)
        while left > 0:
            at = values + tl.load(index + members, members < ends, 0)
            high, low = tl.load(at, members < ends, ZERO), tl.load(at + gap, members < ends, 0.0)
            if addends is not None:
                addend = pairs.shortened(tl.load(addends + members, members < ends, 0.0))
                high, low = pairs.add(high, low, addend)
            lead = (high - top) + (low - best)
            ratios = tl.exp(-tl.abs(lead))
            sums = tl.where(lead > 0, sums * ratios + 1.0, sums + ratios)
            top, best = tl.where(lead > 0, high, top), tl.where(lead > 0, low, best)
            members, left = members + _LANES, left - _LANES
        highs = tl.max(top, 0)
        best += top - highs[None, :]
        lows = tl.max(best, 0)
        lows += tl.log(tl.sum(sums * tl.exp(best - lows[None, :]), 0))
        groups = tl.load(table + indices, is_group, 0)
        if factors is not None:
            factor = tl.load(factors + tl.load(factor_index + groups, is_group, 0))
            highs, lows = pairs.add(highs, lows, factor)
        to, is_first = out + groups[None, :] + lanes, is_group[None, :] & (lanes == 0)
        tl.store(to, highs[None, :], is_first)
        tl.store(to + out_gap, lows[None, :], is_first)
        first += _TILE // _LANES
    tl.debug_barrier()  # any thread may read any sum next


@helper
def _start_at(row: tl.tensor, gap: tl.tensor, state: tl.tensor, num_states: tl.tensor) -> None:
    first = 0
    while first < num_states:
        states = first + tl.arange(0, _TILE)
        tl.store(row + states, tl.where(states == state, 0.0, ZERO), states < num_states)
        tl.store(row + gap + states, 0.0, states < num_states)
        first += _TILE


@helper
def _read_frame(
    emissions: tl.tensor,
    frame: tl.tensor,
    columns: tl.tensor,
    class_stride: tl.tensor,
    num_slots: tl.tensor,
    is_last: tl.tensor,
) -> None:
    """As `GraphPass.emissions`, for one step."""
    tl.debug_barrier()  # the last step's are no longer read
    num_read, first = tl.where(is_last, 0, num_slots), 0
    offset = pairs.offset_of(frame, columns, num_read, class_stride, tl.full((), ZERO, tl.float64))
    while first <= num_slots:
        slots = first + tl.arange(0, _TILE)
        is_read = slots < num_read
        at = frame + tl.load(columns + slots, is_read, 0) * class_stride
        scores = pairs.shortened(admit(tl.load(at, is_read, float("-inf"))) - offset)
        is_final = slots == tl.where(is_last, num_slots, -1)
        tl.store(emissions + slots, tl.where(is_final, 0.0, scores), slots <= num_slots)
        first += _TILE
    tl.debug_barrier()  # any thread may read any of these, or of a starting row


@helper
def _highest(
    scores: tl.tensor,
    columns: tl.tensor,
    frame_stride: tl.tensor,
    class_stride: tl.tensor,
    num_slots: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    """The highest of a segment's `size` scores, or 0. With no columns, they lie in a row."""
    highest, first = tl.zeros((_SCAN_TILE,), scores.dtype.element_ty), tl.zeros((), tl.int64)
    while first < size:
        at = tl.arange(0, _SCAN_TILE)
        is_read, offsets = first + at < size, first + at
        if columns is not None:  # a division of 64 bits is slow
            slots = num_slots.to(tl.int32)
            at += (first % slots).to(tl.int32)
            offsets = (first // slots + at // slots) * frame_stride
            offsets += tl.load(columns + at % slots) * class_stride
        highest = tl.maximum(highest, tl.load(scores + offsets, is_read, 0.0))
        first += _SCAN_TILE
    return tl.max(highest, 0).to(tl.float64)


@helper
def _join_sweeps(
    onward: tl.tensor,
    through: tl.tensor,
    nodes: tl.tensor,
    gap: tl.tensor,
    later: tl.tensor,
    emissions: tl.tensor,
    node_slots: tl.tensor,
    node_states: tl.tensor,
    num_states: tl.tensor,
    num_nodes: tl.tensor,
) -> None:
    """Each node's backward score with its emission, and with its forward score."""
    first = 0
    while first < num_nodes:
        ids = first + tl.arange(0, _TILE)
        is_node = ids < num_nodes
        at = later + tl.load(node_states + ids, is_node, 0)
        after, after_low = tl.load(at), tl.load(at + num_states)
        emission = tl.load(emissions + tl.load(node_slots + ids, is_node, 0))
        high, low = pairs.add(after, after_low, emission)
        tl.store(onward + ids, high, is_node)
        tl.store(onward + num_nodes + ids, low, is_node)
        after_low += tl.load(nodes + gap + ids, is_node, 0.0)
        high, low = pairs.add(after, after_low, tl.load(nodes + ids, is_node, 0.0))
        tl.store(through + ids, high, is_node)
        tl.store(through + num_nodes + ids, low, is_node)
        first += _TILE
    tl.debug_barrier()  # any thread may read any node next


@helper
def _share(high: tl.tensor, low: tl.tensor, total: tl.tensor, total_low: tl.tensor) -> tl.tensor:
    return tl.exp(tl.minimum((high - total) + (low - total_low), 0.0))


@helper
def _write_posteriors(
    out: tl.tensor, sums: tl.tensor, num_slots: tl.tensor, total: tl.tensor, total_low: tl.tensor
) -> None:
    first = 0
    while first < num_slots:
        slots = first + tl.arange(0, _TILE)
        high = tl.load(sums + slots, slots < num_slots, ZERO)
        low = tl.load(sums + num_slots + slots, slots < num_slots, 0.0)
        tl.store(out + slots, _share(high, low, total, total_low), slots < num_slots)
        first += _TILE


@helper
def _count_arcs(
    counts: tl.tensor,
    states: tl.tensor,
    gap: tl.tensor,
    later: tl.tensor,
    emissions: tl.tensor,
    arc_splits: tl.tensor,
    sources: tl.tensor,
    dests: tl.tensor,
    arc_slots: tl.tensor,
    weights: tl.tensor,
    num_states: tl.tensor,
    total: tl.tensor,
    total_low: tl.tensor,
    has_begun: tl.tensor,
) -> None:
    """Add one step's. The first to be counted replaces the counts that were rounded."""
    first, last = tl.load(arc_splits), tl.load(arc_splits + 1)
    while first < last:
        arcs = first + tl.arange(0, _TILE)
        is_arc = arcs < last
        before = states + tl.load(sources + arcs, is_arc, 0)
        after = later + tl.load(dests + arcs, is_arc, 0)
        low = tl.load(before + gap) + tl.load(after + num_states)
        high, low = pairs.add(tl.load(before), low, tl.load(after))
        high, low = pairs.add(high, low, pairs.shortened(tl.load(weights + arcs, is_arc, 0.0)))
        high, low = pairs.add(high, low, tl.load(emissions + tl.load(arc_slots + arcs, is_arc, 0)))
        sums = tl.load(counts + arcs, arcs < tl.where(has_begun, last, 0), 0.0)
        tl.store(counts + arcs, sums + _share(high, low, total, total_low), is_arc)
        first += _TILE
    tl.debug_barrier()  # the backward scores are about to be overwritten


@Kernel
def redo_rows(
    history: tl.tensor,
    scratch: tl.tensor,
    totals: tl.tensor,
    posteriors: tl.tensor,
    counts: tl.tensor,
    log_probs: tl.tensor,
    segments: tl.tensor,
    columns: tl.tensor,
    finals: tl.tensor,
    node_slots: tl.tensor,
    node_states: tl.tensor,
    entering: tl.tensor,
    entering_sources: tl.tensor,
    entering_weights: tl.tensor,
    leaving: tl.tensor,
    leaving_nodes: tl.tensor,
    leaving_weights: tl.tensor,
    by_slot: tl.tensor,
    slot_nodes: tl.tensor,
    by_state: tl.tensor,
    state_nodes: tl.tensor,
    arc_splits: tl.tensor,
    sources: tl.tensor,
    dests: tl.tensor,
    arc_slots: tl.tensor,
    weights: tl.tensor,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    class_stride: tl.int64,
    graph_step: tl.int64,
    weight_step: tl.int64,
    num_arcs: tl.int64,
    count_step: tl.int64,
    num_states: tl.int64,
    num_nodes: tl.int64,
    num_slots: tl.int64,
    num_rows: tl.int64,
    width: tl.int64,
    scratch_size: tl.int64,
    num_frames: tl.int64,
    num_columns: tl.int64,
) -> None:
    """Grid (segments). With no `num_frames` it writes no posteriors, and with no arcs no counts.

    The forward pairs take the place of both directions' history. If that is short, they go round
    in it, and the forward sweep runs again for each turn.
    """
    segment = tl.program_id(0).to(tl.int64)
    graph, frames = segment * graph_step, tl.load(segments + 3 * segment + 2)
    scores = log_probs + tl.load(segments + 3 * segment) * row_stride
    scores += tl.load(segments + 3 * segment + 1) * frame_stride
    columns += graph * num_slots
    weights += segment * weight_step
    gain = _highest(scores, columns, frame_stride, class_stride, num_slots, frames * num_slots)
    gain += _highest(weights, None, 0, 0, 0, num_arcs)
    if pairs.is_large(tl.load(totals + segment), (frames + 1) * gain):
        rows, gap = history + segment * num_rows * width, tl.num_programs(0) * num_rows * width
        later = scratch + segment * scratch_size
        onward = later + 2 * num_states
        through = onward + 2 * num_nodes
        slot_sums = through + 2 * num_nodes
        emissions = slot_sums + 2 * num_slots
        node_slots += graph * num_nodes
        final = tl.load(finals + graph)
        _start_at(later, num_states, final, num_states)
        time, total, total_low = frames + 1, tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        while time > 0:
            step, stop = tl.zeros((), tl.int64), tl.maximum(time - num_rows + 1, 0)
            _start_at(rows, gap, 0, num_states)
            while step < time:
                old, new = rows + step % num_rows * width, rows + (step + 1) % num_rows * width
                frame = scores + step * frame_stride
                _read_frame(emissions, frame, columns, class_stride, num_slots, step == frames)
                _sum_groups(
                    new + width - num_nodes, gap, entering, graph, num_nodes, old, gap,
                    entering_sources, entering_weights + segment * weight_step,
                    emissions, node_slots,
                )  # fmt: skip
                if by_state is not None:
                    _sum_groups(
                        new, gap, by_state, graph, num_states, new + width - num_nodes, gap,
                        state_nodes, None, None, None,
                    )  # fmt: skip
                step += 1
            if time > frames:
                end = rows + time % num_rows * width + final
                total, total_low = tl.load(end), tl.load(end + gap)
            while time > stop:
                nodes = rows + time % num_rows * width + width - num_nodes
                time -= 1
                frame = scores + time * frame_stride
                _read_frame(emissions, frame, columns, class_stride, num_slots, time == frames)
                _join_sweeps(
                    onward, through, nodes, gap, later, emissions, node_slots,
                    node_states + graph * num_nodes, num_states, num_nodes,
                )  # fmt: skip
                if sources is not None:
                    _count_arcs(
                        counts + segment * count_step, rows + time % num_rows * width, gap, later,
                        emissions, arc_splits + graph, sources, dests, arc_slots, weights,
                        num_states, total, total_low, time < frames,
                    )  # fmt: skip
                if time < tl.minimum(frames, num_frames):
                    _sum_groups(
                        slot_sums, num_slots, by_slot, graph, num_slots, through, num_nodes,
                        slot_nodes, None, None, None,
                    )  # fmt: skip
                    out = posteriors + (segment * num_frames + time) * num_columns
                    _write_posteriors(out, slot_sums, num_slots, total, total_low)
                _sum_groups(
                    later, num_states, leaving, graph, num_states, onward, num_nodes,
                    leaving_nodes, leaving_weights + segment * weight_step, None, None,
                )  # fmt: skip
