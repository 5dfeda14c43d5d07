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
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64, is_set
from k2grad.runtime.numba.rings import MIN_OVERLAP, Ring
from k2grad.runtime.scores import LARGE_OFFSET, RAISED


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
    by_arc: Array  # the weights of the arcs, of padding and of one
    weights: Array  # of the entries; until they are made, the arcs' scores and tangents
    history: Array
    later: Array  # the backward scores
    onward: Array  # those of the nodes, with their emissions
    emissions: Array  # of one frame, rescaled
    pending: Array  # each row's counts, by entry; empty where the rows add to one sum
    by_slot: Array
    # Two plain numbers for each slot and row: forward, scores and tangents, and later any others.
    logs: Array
    tangents: Array
    checkpoints: Array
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
    ring: Ring, arcs: Array, scores: Array, first_counts: Array, direction: Array, memory: Memory
) -> float:
    """Write each entry's weight, as an item of `ring`. Returns the score taken out of them all."""
    rows, shift, count = packs.rows(ring), -np.inf, len(memory.by_arc) // packs.size(ring)
    if packs.has_narrow_range(ring):
        for score in scores:
            shift = max(shift, packs.admit(score))
    if shift == -np.inf:
        shift = 0.0
    logs, tangents = memory.weights, memory.weights[count * packs.width(ring) :]
    for arc in range(len(scores)):
        for row in range(rows):
            logs[arc * rows + row] = packs.admit(scores[arc]) - shift
    for i in range(len(scores) * rows, count * packs.width(ring)):
        logs[i] = 0.0 if i // rows == len(scores) + 1 else -np.inf
    if packs.is_dual(ring):
        for i in range(count * packs.width(ring)):
            is_given = len(direction) and i % rows < len(first_counts) and i // rows < len(scores)
            tangents[i] = direction[first_counts[i % rows] + i // rows] if is_given else 0.0
    for pack in range(count):
        packs.store(packs.from_logs(ring, logs, tangents, pack), memory.by_arc, pack)
    size = np.uint64(packs.size(ring) // packs.items(ring))
    for entry in range(np.uint64(len(arcs))):
        for i in range(size):
            memory.weights[entry * size + i] = memory.by_arc[arcs[entry] * size + i]
    return shift


@inlined
def read_entries(
    ring: Ring, graph: Graph, values: Array, first: int, row: int, is_aligned: bool
) -> Any:
    if is_aligned:
        return packs.repeat_item(ring, values, first, graph.common[row])
    return packs.pick(ring, values, first, graph.indices, row)


@inlined
def _sum_slice(ring: Ring, graph: Graph, weights: Array, values: Array, first: int, at: int) -> Any:
    total, is_aligned = packs.zero(ring), graph.is_aligned[np.uint64(at)] > 0
    for row in range(
        np.uint64(graph.splits[np.uint64(at)]), np.uint64(graph.splits[np.uint64(at + 1)])
    ):
        value = read_entries(ring, graph, values, first, row, is_aligned)
        total = packs.plus(total, packs.times(value, packs.load_weight(ring, weights, row)))
    return total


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
def advance(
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
    last_slot = sizes.slots * width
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
        for pack in range(sizes.forward):
            value = _sum_slice(
                ring, graph, weights, history, old if pack < sizes.nodes else new, pack
            )
            if pack < sizes.nodes:
                emission = packs.pick(ring, memory.emissions, 0, graph.node_slots, pack)
                value = packs.settle(packs.times(value, emission))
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
def retreat(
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
    rows, table = packs.rows(ring), sizes.slots + 1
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
        for pack in range(sizes.nodes):
            backward = packs.pick(ring, later, after, graph.node_states, pack)
            through = packs.times(packs.load(ring, memory.history, new + pack), backward)
            packs.add_to(packs.plain(through), by_slot, table, graph.node_slots, pack)
            emission = packs.pick(ring, memory.emissions, 0, graph.node_slots, pack)
            packs.store(packs.times(emission, backward), memory.onward, pack)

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
        for pack in range(sizes.states):
            value = _sum_slice(
                ring, graph, memory.weights, memory.onward, int64(0), sizes.forward + pack
            )
            value = packs.settle(value)
            packs.store(value, later, before + pack)
            if packs.has_narrow_range(ring):
                total = packs.plus(total, value)
        packs.store(ending, later, before + sizes.states)
        packs.store(packs.across(total), later, before + sizes.states + 1)
