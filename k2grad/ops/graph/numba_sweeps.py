"""Forward and backward sweeps of one graph over frames.

A pack holds a few nodes or states, its items, for each of some segments, its rows. A graph that
many segments share has many rows, and one that serves a single segment has only items.

As in k2, a segment of T frames ends with one more, on which only the final label is allowed.
After that its row emits nothing, so segments of any lengths can run side by side.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.graph.numba_layout import Graph
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, frame_start, read_score, score_range
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, is_set
from k2grad.runtime.numba.rings import MIN_OVERLAP, Ring
from k2grad.runtime.scores import LARGE_OFFSET, RAISED

# How many packs ahead the forward sweep fetches the history that it will write.
_AHEAD = 16


class Sizes(NamedTuple):
    """In packs. A frame of history has its forward scores, its emissions, and the nodes' sum."""

    nodes: int
    forward: int
    slots: int  # without the final label's pack
    frame: int
    states: int
    # From one frame's backward scores to the next's, or 0 if they are not kept. They are followed
    # by the final state's pack, and by their sum.
    step: int


class Memory(NamedTuple):
    weights: Array  # of the entries
    history: Array
    later: Array  # the backward scores
    onward: Array  # those of the nodes, with their emissions
    pending: Array  # each row's counts, by entry; empty where the rows add to one sum
    by_slot: Array
    emissions: Array  # of one frame, rescaled
    # Two plain numbers for each slot and row: forward, scores and tangents, and later any others.
    logs: Array
    tangents: Array
    ends: Array  # an item: each row's total


class Lanes(NamedTuple):
    """The segments that run together, and what is known of each."""

    segments: Array
    first_counts: Array  # where each one's arcs start among the counts
    weights: Array  # what each one's counts are multiplied by
    scales: Array  # the log of the factors that were taken out so far
    totals: Array
    gains: Array  # in a wide ring, the sum of the frames' highest scores that are above 0
    trusted: Array  # False once a narrow ring has lost too much range


@borrowing_kernel
def fill_weights(
    ring: Ring, scores: Array, tangents: Array, by_arc: Array, arcs: Array, weights: Array
) -> None:
    """Write each arc's weight as an item of `ring`, and copy it to the arc's entries."""
    for pack in range(len(by_arc) // packs.size(ring)):
        packs.store(packs.from_scores(ring, scores, tangents, pack), by_arc, pack)
    size = np.uint64(packs.size(ring) // packs.items(ring))
    for entry in range(np.uint64(len(arcs))):
        for i in range(size):
            weights[entry * size + i] = by_arc[arcs[entry] * size + i]


@inlined
def _is_banded(ring: Ring, graph: Graph) -> Any:
    """For most rings the compiler knows that it is not."""
    return (packs.rows(ring) == 1) & (graph.reach > 0)


@inlined
def _live_packs(ring: Ring, graph: Graph, time: int, num_frames: int) -> tuple[int, int]:
    """The first and last packs of nodes that a complete path can enter at this time."""
    if not _is_banded(ring, graph):
        return 0, len(graph.splits)
    low = graph.final - (num_frames - time) * graph.reach
    return low // packs.items(ring), (graph.start + (time + 1) * graph.reach) // packs.items(ring)


@inlined
def read_entries(
    ring: Ring, graph: Graph, values: Array, first: int, row: int, is_aligned: bool
) -> Any:
    if not is_aligned:
        return packs.pick(ring, values, first, graph.indices, row)
    if _is_banded(ring, graph):
        return packs.load_from(ring, values, first, graph.common[np.uint64(row)])
    return packs.repeat_item(ring, values, first, graph.common[np.uint64(row)])


@inlined
def _sum_slice(ring: Ring, graph: Graph, weights: Array, values: Array, first: int, at: int) -> Any:
    total, row, end = packs.zero(ring), graph.splits[np.uint64(at)], graph.splits[np.uint64(at + 1)]
    # Each kind of slice has a loop of its own, which then holds no branch.
    while row < end and graph.is_aligned[np.uint64(at)]:
        value = read_entries(ring, graph, values, first, row, True)
        total = packs.plus(total, packs.times(value, packs.load_weight(ring, weights, row)))
        row += 1
    while row < end:
        value = read_entries(ring, graph, values, first, row, False)
        total = packs.plus(total, packs.times(value, packs.load_weight(ring, weights, row)))
        row += 1
    return total


@inlined
def _settled(ring: Ring, value: Any, time: int) -> Any:
    """A wide ring's mantissa cannot leave its range within a few frames."""
    return packs.settle(value) if packs.has_narrow_range(ring) | (time & 3 == 0) else value


@inlined
def _prefetch(ring: Ring, history: Array, pack: int, count: int) -> None:
    """The history of a shared graph is larger than the caches."""
    for line in range(count * packs.size(ring) // 8 * (packs.rows(ring) > 1)):
        packs.prefetch(history, pack * packs.size(ring) + 8 * line)


@inlined
def rescale(ring: Ring, sizes: Sizes, memory: Memory, new: int, total: Any) -> Any:
    """Fold the factor for `total` into a frame's emissions. The final label's needs none."""
    factor = packs.rescaler(total)
    for slot in range(sizes.slots + 1):
        emission = packs.load(ring, memory.history, new + sizes.forward + slot)
        scaled = packs.times(emission, factor) if slot < sizes.slots else emission
        packs.store(scaled, memory.emissions, slot)
    return factor


@inlined
def _read_row(
    ring: Ring, frames: Frames, segment: int, time: int, columns: Array, logs: Array, row: int
) -> tuple[float, float]:
    """Write one segment's scores to its row of `logs`.

    Returns what was taken out, and in a wide ring the highest real score or 0.
    """
    rows, start = packs.rows(ring), frame_start(frames, segment, time)
    is_spoken, highest = time < frames.segments[segment, 2], -np.inf
    for slot in range(len(columns)):
        score = read_score(frames, start, columns[slot]) if is_spoken else -np.inf
        logs[np.uint64(slot * rows + row)], highest = score, max(highest, score)
    shift, offset = highest if packs.has_narrow_range(ring) else 0.0, highest
    if not packs.has_narrow_range(ring) and highest > 0:
        lowest, highest = score_range(logs, row, len(columns), rows)
        offset = min(max(lowest, 0.0), highest)  # as `offsets_of` has it
    if packs.is_tropical(ring) and abs(offset) >= LARGE_OFFSET:
        shift = offset
    if packs.is_compensated(ring) and offset > RAISED:
        shift = offset
    if shift == 0.0 or shift == -np.inf:
        return 0.0, max(highest, 0.0)
    for slot in range(len(columns)):
        logs[np.uint64(slot * rows + row)] -= shift
    return shift, 0.0


@borrowing_kernel
def sweep_forward(
    stop: Array,
    ring: Ring,
    graph: Graph,
    sizes: Sizes,
    memory: Memory,
    frames: Frames,
    direction: Array,
    lanes: Lanes,
    begin: int,
    end: int,
) -> None:
    """Fill the frames of history after the first, for times `begin` to `end`."""
    width, rows, items = packs.width(ring), packs.rows(ring), packs.items(ring)
    history, logs, tangents, weights = memory.history, memory.logs, memory.tangents, memory.weights
    for i in range(len(logs)):
        logs[i], tangents[i] = -np.inf, 0.0
    last_slot, longest = sizes.slots * width, frames.segments[lanes.segments[0], 2]
    if begin == 0:
        for pack in range(sizes.frame):
            packs.store(
                packs.one(ring) if pack >= sizes.forward else packs.zero(ring), history, pack
            )
        start = packs.ones_at(ring, graph.start % items * rows, rows)
        packs.store(start, history, graph.start // items)
        packs.store(packs.zero(ring), memory.ends, 0)
    for time in range(begin, end):
        if is_set(stop):
            return
        old = (time - begin) * sizes.frame
        new = old + sizes.frame
        for row, segment in enumerate(lanes.segments):
            shift, gain = _read_row(ring, frames, segment, time, graph.columns, logs, row)
            lanes.scales[row] += shift
            lanes.gains[row] += gain
            logs[last_slot + row] = 0.0 if time == frames.segments[segment, 2] else -np.inf
            if packs.is_dual(ring) and len(direction) and time < frames.segments[segment, 2]:
                for slot in range(len(graph.columns)):
                    tangents[slot * rows + row] = direction[segment, time, slot]
        for slot in range(sizes.slots + 1):
            emission = packs.from_logs(ring, logs, tangents, slot)
            packs.store(emission, history, new + sizes.forward + slot)
        factor = rescale(ring, sizes, memory, new, packs.load(ring, history, new - 1))

        total = packs.zero(ring)
        low, high = _live_packs(ring, graph, time, longest)
        for pack in range(sizes.forward):
            if pack < low or pack > high:
                packs.store(packs.zero(ring), history, new + pack)
                continue
            _prefetch(ring, history, new + pack + _AHEAD, 1)
            value = _sum_slice(
                ring, graph, weights, history, old if pack < sizes.nodes else new, pack
            )
            if pack < sizes.nodes:
                emission = packs.pick(ring, memory.emissions, 0, graph.node_slots, pack)
                value = _settled(ring, packs.times(value, emission), time)
                if packs.has_narrow_range(ring):
                    total = packs.plus(total, value)
            packs.store(value, history, new + pack)
        packs.store(packs.across(total), history, new + sizes.frame - 1)

        for row, segment in enumerate(lanes.segments):
            if time == frames.segments[segment, 2]:
                final = packs.load(ring, history, new + graph.final // items)
                lane = graph.final % items * rows + row
                lanes.totals[row] = packs.to_log(final, lane) + lanes.scales[row]
                size = packs.size(ring) // items
                for i in range(row, size, rows):
                    memory.ends[i] = history[(new * items + graph.final) * size + i]
            elif packs.has_narrow_range(ring):
                lanes.scales[row] -= packs.to_log(factor, row)


@borrowing_kernel
def sweep_backward(
    stop: Array,
    ring: Ring,
    plain: Ring,
    graph: Graph,
    sizes: Sizes,
    memory: Memory,
    frames: Frames,
    lanes: Lanes,
    begin: int,
    end: int,
    is_last: bool,
    posteriors: Array,
) -> None:
    """Sweep back from time `end` to `begin`. It stops once no row can be trusted."""
    rows, table, longest = packs.rows(ring), sizes.slots + 1, frames.segments[lanes.segments[0], 2]
    later, by_slot, shares = memory.later, memory.by_slot, memory.logs
    # A wide ring ends on the inverse of the total, so that its products are about posteriors.
    ending = packs.one(ring)
    if not packs.has_narrow_range(ring):
        ending = packs.inverse(packs.repeat_item(ring, memory.ends, 0, 0))
    for pack in range((sizes.states + 2) * is_last):
        at = (end - begin) * sizes.step + pack
        packs.store(packs.zero(ring) if pack < sizes.states else ending, later, at)

    for time in range(end - 1, begin - 1, -1):
        new, after = (time + 1 - begin) * sizes.frame, (time + 1 - begin) * sizes.step
        rescale(ring, sizes, memory, new, packs.load(ring, later, after + sizes.states + 1))
        for slot in range(table * packs.items(ring)):
            packs.store(packs.zero(plain), by_slot, slot)
        low, high = _live_packs(ring, graph, time, longest)
        for pack in range(sizes.nodes):
            if pack < low or pack > high:
                packs.store(packs.zero(ring), memory.onward, pack)
                continue
            if _is_banded(ring, graph) and pack < graph.final // packs.items(ring):
                backward = packs.load(ring, later, after + pack)
            else:
                backward = packs.pick(ring, later, after, graph.node_states, pack)
            through = packs.times(packs.load(ring, memory.history, new + pack), backward)
            emission = packs.pick(ring, memory.emissions, 0, graph.node_slots, pack)
            packs.store(packs.times(emission, backward), memory.onward, pack)
            packs.add_to(packs.plain(through), by_slot, graph.node_sums, pack)

        overlap = packs.zero(plain)
        for slot in range(table):
            part = packs.load(plain, by_slot, slot)
            for item in range(1, packs.items(ring)):
                part = packs.plus(part, packs.load(plain, by_slot, item * table + slot))
            packs.store(part, by_slot, slot)
            overlap = packs.plus(overlap, part)
        overlap = packs.across(overlap)
        per_overlap, is_any_trusted = packs.inverse(overlap), False
        for slot in range(sizes.slots):
            share = packs.times(packs.load(plain, by_slot, slot), per_overlap)
            packs.store_share(share, shares, slot)
        for row, segment in enumerate(lanes.segments):
            if packs.has_narrow_range(ring) and time <= frames.segments[segment, 2]:
                lanes.trusted[row] &= packs.log_parts(overlap, row)[0] >= MIN_OVERLAP
            is_any_trusted |= lanes.trusted[row]
            if len(posteriors) and time < frames.segments[segment, 2]:
                for slot in range(len(graph.columns)):
                    posteriors[segment, time, slot] = shares[np.uint64(slot * rows + row)]
        if is_set(stop) or not is_any_trusted:
            return

        total, before = packs.zero(ring), after - sizes.step
        low, high = _live_packs(ring, graph, time - 1, longest)
        for pack in range(sizes.states):
            if pack < low or pack > high:
                packs.store(packs.zero(ring), later, before + pack)
                continue
            _prefetch(ring, memory.history, new - sizes.frame + 2 * pack, 2)
            value = _sum_slice(ring, graph, memory.weights, memory.onward, 0, sizes.forward + pack)
            value = _settled(ring, value, time)
            packs.store(value, later, before + pack)
            if packs.has_narrow_range(ring):
                total = packs.plus(total, value)
        packs.store(ending, later, before + sizes.states)
        packs.store(packs.across(total), later, before + sizes.states + 1)
