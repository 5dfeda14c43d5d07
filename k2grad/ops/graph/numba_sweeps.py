"""Forward and backward sweeps of one graph over frames, with one segment in each lane.

As in k2, a segment of T frames ends with one more, on which only the final label is allowed.
After that its lane emits nothing, so segments of any lengths can run side by side.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.graph.numba_layout import Graph
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, frame_start, read_score
from k2grad.runtime.numba.jit import helper, inlined, int64, kernel
from k2grad.runtime.numba.rings import MIN_OVERLAP

# Arcs are counted over this many frames at once, so that their counts are seldom written.
TILE = 8


class Row(NamedTuple):
    """Where things lie in one frame of history, in packs. The states come first."""

    nodes: int  # 0 where every state is one node
    emissions: int  # of the frame that led here
    total: int  # the sum over states
    size: int


class Sums(NamedTuple):
    """What the sweeps fill in, for S segments. A gradient that is not wanted has no rows."""

    totals: Array  # (S,) float64
    posteriors: Array  # (S, T, K); starts as 0
    counts: Array  # flat float64, segment after segment; starts as 0
    columns: Array  # (S, K) int64


class Lanes(NamedTuple):
    """The segments that run together, and what is known of each."""

    segments: Array
    first_counts: Array  # where each one's arcs start in Sums.counts
    weights: Array  # what each one's counts are multiplied by
    scales: Array  # the log of the factors that were taken out so far
    totals: Array
    trusted: Array  # False once a narrow ring has lost too much range


@kernel
def fill_weights(
    ring: Any, graph: Graph, scores: Array, lanes: Lanes, direction: Array, ins: Array, outs: Array
) -> float:
    """Write the arc weights in entering and in leaving order. Returns the score taken out."""
    width, shift = packs.width(ring), -np.inf
    if packs.has_narrow_range(ring):
        for score in scores:
            shift = max(shift, packs.admit(score))
    if shift == -np.inf:
        shift = 0.0
    logs, slopes = np.zeros(width), np.zeros(width)
    for arc in range(len(scores)):
        for lane in range(width):
            logs[lane] = packs.admit(scores[arc]) - shift
            if len(direction) and lane < len(lanes.segments):
                slopes[lane] = direction[lanes.first_counts[lane] + arc]
        packs.store(packs.from_logs(ring, logs, slopes, 0), outs, arc)
    for i in range(len(scores)):
        packs.store(packs.load(ring, outs, graph.in_arcs[i]), ins, i)
    return shift


@inlined
def _term(ring: Any, values: Array, first: int, index: Array, weights: Array, arc: int) -> Any:
    value = packs.load(ring, values, first + index[np.uint64(arc)])
    return packs.times(value, packs.load_weight(ring, weights, arc))


@inlined
def _weighted_sum(
    ring: Any, values: Array, first: int, index: Array, weights: Array, begin: int, end: int
) -> Any:
    if begin == end:
        return packs.zero(ring)
    total, arc = _term(ring, values, first, index, weights, begin), int64(begin) + 1
    if packs.has_narrow_range(ring) and arc + 2 < end:
        # Two sums, since one would wait on its own last multiply-add.
        other = _term(ring, values, first, index, weights, arc)
        arc += 1
        while arc + 1 < end:
            total = packs.plus(total, _term(ring, values, first, index, weights, arc))
            other = packs.plus(other, _term(ring, values, first, index, weights, arc + 1))
            arc += 2
        total = packs.plus(total, other)
    while arc < end:
        total = packs.plus(total, _term(ring, values, first, index, weights, arc))
        arc += 1
    return total


@inlined
def _rescale(ring: Any, source: Array, first: int, factor: Any, slots: int, out: Array) -> None:
    """Fold a frame's factor into its emissions. The final label's needs none."""
    for slot in range(slots):
        packs.store(packs.times(packs.load(ring, source, first + slot), factor), out, slot)
    packs.store(packs.load(ring, source, first + slots), out, slots)


@helper
def _read_lane(
    ring: Any, frames: Frames, segment: int, time: int, columns: Array, logs: Array
) -> float:
    """Write one segment's scores to every width-th entry of `logs`. Returns what was taken out."""
    width, num_frames, shift = packs.width(ring), frames.segments[segment, 2], -np.inf
    logs[len(columns) * width] = 0.0 if time == num_frames else -np.inf
    if time >= num_frames:
        for slot in range(len(columns)):
            logs[slot * width] = -np.inf
        return 0.0
    start = frame_start(frames, segment, time)
    for slot in range(len(columns)):
        logs[slot * width] = read_score(frames, start, columns[slot])
        shift = max(shift, logs[slot * width])
    if not packs.has_narrow_range(ring) or shift == -np.inf:
        return 0.0
    for slot in range(len(columns)):
        logs[slot * width] -= shift
    return shift


@kernel
def advance(
    ring: Any,
    graph: Graph,
    weights: Array,
    frames: Frames,
    direction: Array,
    lanes: Lanes,
    row: Row,
    history: Array,
    begin: int,
    end: int,
) -> None:
    """Fill the rows of history after the first, for frames `begin` to `end`."""
    width, slots, num_states = packs.width(ring), len(graph.columns), len(graph.node_splits) - 1
    logs, slopes = np.zeros((slots + 1) * width), np.zeros((slots + 1) * width)
    emissions = np.zeros((slots + 1) * packs.size(ring))
    if begin == 0:
        for state in range(num_states):
            packs.store(packs.zero(ring) if state else packs.one(ring), history, state)
        packs.store(packs.one(ring), history, row.total)
    for time in range(begin, end):
        old = (time - begin) * row.size
        new = old + row.size
        factor = packs.rescaler(packs.load(ring, history, old + row.total))
        for lane, segment in enumerate(lanes.segments):
            shift = _read_lane(ring, frames, segment, time, graph.columns, logs[lane:])
            if time < frames.segments[segment, 2]:
                if packs.has_narrow_range(ring):
                    lanes.scales[lane] += shift - packs.to_log(factor, lane)
                if packs.is_dual(ring) and len(direction):
                    for slot in range(slots):
                        slopes[slot * width + lane] = direction[segment, time, slot]
        for slot in range(slots + 1):
            packs.store(
                packs.from_logs(ring, logs, slopes, slot), history, new + row.emissions + slot
            )
        _rescale(ring, history, new + row.emissions, factor, slots, emissions)

        total = packs.zero(ring)
        for node in range(len(graph.node_slots)):
            first, last = graph.in_splits[node], graph.in_splits[node + 1]
            arriving = _weighted_sum(ring, history, old, graph.in_sources, weights, first, last)
            emission = packs.load(ring, emissions, graph.node_slots[node])
            value = packs.settle(packs.times(arriving, emission))
            packs.store(value, history, new + row.nodes + node)
            if packs.has_narrow_range(ring):
                total = packs.plus(total, value)
        packs.store(total, history, new + row.total)
        if row.nodes:
            for state in range(num_states):
                value = packs.load(ring, history, new + row.nodes + graph.node_splits[state])
                for node in range(graph.node_splits[state] + 1, graph.node_splits[state + 1]):
                    value = packs.plus(value, packs.load(ring, history, new + row.nodes + node))
                packs.store(value, history, new + state)

        for lane, segment in enumerate(lanes.segments):
            if time == frames.segments[segment, 2]:
                final = packs.load(ring, history, new + num_states - 1)
                lanes.totals[lane] = packs.to_log(final, lane) + lanes.scales[lane]


@inlined
def _keep_frame(
    ring: Any, graph: Graph, history: Array, old: int, later: Array, tile: Array, place: int
) -> None:
    """Put the nodes' backward scores in the tile, in units of the frame's total."""
    num_states = len(graph.node_splits) - 1
    overlap = packs.zero(ring)
    for state in range(num_states - 1):
        forward = packs.load(ring, history, old + state)
        overlap = packs.plus(overlap, packs.times(forward, packs.load(ring, later, state)))
    per_overlap = packs.inverse(overlap)
    for node in range(len(graph.node_slots)):
        onward = packs.load(ring, later, num_states + 1 + node)
        packs.store(packs.times(onward, per_overlap), tile, node * TILE + place)


@inlined
def _load_tile(ring: Any, values: Array, first: int, step: int, last: int) -> Any:
    """TILE packs, as a tuple that can stay in registers. Those past `last` repeat it."""
    return (
        packs.load(ring, values, first),
        packs.load(ring, values, first + min(1, last) * step),
        packs.load(ring, values, first + min(2, last) * step),
        packs.load(ring, values, first + min(3, last) * step),
        packs.load(ring, values, first + min(4, last) * step),
        packs.load(ring, values, first + min(5, last) * step),
        packs.load(ring, values, first + min(6, last) * step),
        packs.load(ring, values, first + min(7, last) * step),
    )


@inlined
def _over_tile(ring: Any, forward: Any, tile: Array, first: int) -> Any:
    # Two sums, as in _weighted_sum.
    even = packs.times(forward[0], packs.load(ring, tile, first))
    odd = packs.times(forward[1], packs.load(ring, tile, first + 1))
    for i in range(2, TILE, 2):
        even = packs.plus(even, packs.times(forward[i], packs.load(ring, tile, first + i)))
        odd = packs.plus(odd, packs.times(forward[i + 1], packs.load(ring, tile, first + i + 1)))
    return packs.plus(even, odd)


@helper
def _count_arcs(
    ring: Any,
    graph: Graph,
    weights: Array,
    lanes: Lanes,
    row: Row,
    history: Array,
    old: int,
    tile: Array,
    num_frames: int,
    counts: Array,
) -> None:
    """Add the counts of the tile's frames, whose history starts at `old`."""
    firsts, splits, sources = lanes.first_counts, graph.out_splits, len(graph.out_splits) - 2
    shares, factors, is_one_sum = np.zeros(packs.width(ring)), np.zeros(packs.width(ring)), True
    for lane in range(len(firsts)):
        factors[lane] = lanes.weights[lane]
        is_one_sum &= firsts[lane] == firsts[0]
    total = counts[firsts[0] :]
    for node in range(len(graph.node_slots)):
        for i in range(num_frames, TILE):
            packs.store(packs.zero(ring), tile, node * TILE + i)
    for state in range(sources):
        forward = _load_tile(ring, history, old + state, row.size, num_frames - 1)
        for arc in range(np.uint64(splits[state]), np.uint64(splits[state + 1])):
            through = _over_tile(ring, forward, tile, graph.out_nodes[arc] * TILE)
            through = packs.times(through, packs.load_weight(ring, weights, arc))
            if is_one_sum:
                total[arc] += packs.weigh_shares(through, factors)
                continue
            packs.store_share(through, shares, 0)
            for lane in range(len(firsts)):
                counts[np.uint64(firsts[lane]) + arc] += shares[lane]


@kernel
def retreat(
    ring: Any,
    graph: Graph,
    weights: Array,
    frames: Frames,
    lanes: Lanes,
    row: Row,
    history: Array,
    later: Array,
    tile: Array,
    begin: int,
    end: int,
    is_last: bool,
    sums: Sums,
) -> None:
    """Sweep back from frame `end` to `begin`, gathering posteriors and arc counts.

    `later` carries the backward scores between blocks: states, their sum, then nodes.
    `tile` has room for TILE packs a node, or is empty where no counts are wanted.
    """
    width, slots, num_states = packs.width(ring), len(graph.columns), len(graph.node_splits) - 1
    nodes = num_states + 1
    emissions = np.zeros((slots + 1) * packs.size(ring))
    by_slot, shares = np.zeros(len(emissions)), np.zeros((slots + 1) * width)
    if is_last:
        for state in range(num_states):
            packs.store(packs.zero(ring), later, state)
        packs.store(packs.one(ring), later, num_states)
    for time in range(end - 1, begin - 1, -1):
        old = (time - begin) * row.size
        new = old + row.size
        packs.store(packs.one(ring), later, num_states - 1)
        factor = packs.rescaler(packs.load(ring, later, num_states))
        _rescale(ring, history, new + row.emissions, factor, slots, emissions)
        for slot in range(slots + 1):
            packs.store(packs.zero(ring), by_slot, slot)
        for state in range(num_states):
            backward = packs.load(ring, later, state)
            for node in range(graph.node_splits[state], graph.node_splits[state + 1]):
                used = graph.node_slots[node]
                through = packs.times(packs.load(ring, history, new + row.nodes + node), backward)
                packs.store(packs.plus(packs.load(ring, by_slot, used), through), by_slot, used)
                onward = packs.times(packs.load(ring, emissions, used), backward)
                packs.store(onward, later, nodes + node)

        overlap = packs.zero(ring)
        for slot in range(slots + 1):
            overlap = packs.plus(overlap, packs.load(ring, by_slot, slot))
        per_overlap = packs.inverse(overlap)
        for slot in range(slots):
            packs.store_share(
                packs.times(packs.load(ring, by_slot, slot), per_overlap), shares, slot
            )
        for lane, segment in enumerate(lanes.segments):
            if packs.has_narrow_range(ring) and time <= frames.segments[segment, 2]:
                lanes.trusted[lane] &= packs.log_parts(overlap, lane)[0] >= MIN_OVERLAP
            if len(sums.posteriors) and time < frames.segments[segment, 2]:
                for slot in range(slots):
                    sums.posteriors[segment, time, slot] = shares[slot * width + lane]

        total = packs.zero(ring)
        for state in range(num_states - 1):
            first, last = graph.out_splits[state], graph.out_splits[state + 1]
            value = _weighted_sum(ring, later, nodes, graph.out_nodes, weights, first, last)
            value = packs.settle(value)
            packs.store(value, later, state)
            if packs.has_narrow_range(ring):
                total = packs.plus(total, value)
        packs.store(total, later, num_states)
        if len(tile):
            place = (time - begin) % TILE
            _keep_frame(ring, graph, history, old, later, tile, place)
            if place == 0:
                kept = min(end - time, TILE)
                _count_arcs(ring, graph, weights, lanes, row, history, old, tile, kept, sums.counts)


@kernel
def trace_back(
    width: int,
    graph: Graph,
    weights: Array,
    frames: Frames,
    lanes: Lanes,
    row: Row,
    history: Array,
    states: Array,
    begin: int,
    end: int,
    sums: Sums,
) -> None:
    """Follow each lane's best path back from `states`. As in k2, the last arc wins a tie."""
    for lane, segment in enumerate(lanes.segments):
        num_frames = frames.segments[segment, 2]
        if lanes.totals[lane] == -np.inf:
            continue
        for time in range(min(end - 1, num_frames), begin - 1, -1):
            old = (time - begin) * row.size
            best, chosen, slot = -np.inf, -1, 0
            for node in range(graph.node_splits[states[lane]], graph.node_splits[states[lane] + 1]):
                emission = old + row.size + row.emissions + graph.node_slots[node]
                for i in range(int64(graph.in_splits[node]), int64(graph.in_splits[node + 1])):
                    score = history[(old + graph.in_sources[i]) * width + lane] + weights[i]
                    score += history[emission * width + lane]
                    if score > best or (score == best and graph.in_arcs[i] > graph.in_arcs[chosen]):
                        best, chosen, slot = score, i, graph.node_slots[node]
            states[lane] = graph.in_sources[chosen]
            if len(sums.posteriors) and time < num_frames:
                sums.posteriors[segment, time, slot] = 1.0
            if len(sums.counts):
                sums.counts[lanes.first_counts[lane] + graph.in_arcs[chosen]] += lanes.weights[lane]
