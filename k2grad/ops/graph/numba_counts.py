"""How often the paths use each arc: expected counts from both sweeps, or the best path's own."""

from typing import Any

import numpy as np

from k2grad.ops.graph.numba_layout import FIRST_ARC, ONE, Graph
from k2grad.ops.graph.numba_sweeps import Lanes, Memory, Sizes, read_entries, rescale
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64, is_set
from k2grad.runtime.numba.rings import Ring

# Arcs are counted over this many frames at once, so that their counts are seldom written.
TILE = 8


@inlined
def _fill_tile(
    ring: Ring, graph: Graph, sizes: Sizes, memory: Memory, frame: int, first: int
) -> None:
    """The nodes' backward scores with their emissions, in units of the frame's total."""
    new, after, overlap = (frame + 1) * sizes.frame, (frame + 1) * sizes.step, packs.zero(ring)
    rescale(ring, sizes, memory, new, packs.load(ring, memory.history, new - 1))
    for pack in range(sizes.nodes):
        backward = packs.pick(ring, memory.later, after, graph.node_states, pack)
        through = packs.times(packs.load(ring, memory.history, new + pack), backward)
        overlap = packs.plus(overlap, through)
        emission = packs.pick(ring, memory.emissions, 0, graph.node_slots, pack)
        packs.store(packs.times(emission, backward), memory.onward, first + pack)
    per_overlap = packs.inverse(packs.across(overlap))
    for pack in range(first, first + sizes.nodes):
        onward = packs.load(ring, memory.onward, pack)
        packs.store(packs.times(onward, per_overlap), memory.onward, pack)


@inlined
def _add_shares(
    ring: Ring, graph: Graph, entry: int, shares: Array, firsts: Array, counts: Array
) -> None:
    rows, items = packs.rows(ring), packs.items(ring)
    for item in range(items):
        arc = int64(graph.arcs[np.uint64(entry * items + item)]) - FIRST_ARC
        for row in range(len(firsts) * (arc >= 0)):
            counts[np.uint64(firsts[row] + arc)] += shares[np.uint64(item * rows + row)]


@borrowing_kernel
def count_arcs(
    stop: Array,
    ring: Ring,
    graph: Graph,
    sizes: Sizes,
    memory: Memory,
    lanes: Lanes,
    num_frames: int,
    counts: Array,
) -> None:
    """Add the counts of the frames in memory. `onward` has room for TILE frames, and TILE packs."""
    rows, firsts, pending = packs.rows(ring), lanes.first_counts, memory.pending
    shares, factors, tile, sources = memory.logs, memory.tangents, memory.onward, TILE * sizes.nodes
    for lane in range(packs.width(ring)):
        factors[lane] = lanes.weights[lane % rows] if lane % rows < len(firsts) else 0.0
    low, high = graph.splits[sizes.forward], graph.splits[sizes.forward + sizes.states]
    is_one_sum = len(pending) == 0
    for entry in range(0 if is_one_sum else high - low):
        packs.store(packs.zero(ring), pending, entry)
    for begin in range(0, num_frames, TILE):
        if is_set(stop):
            return
        kept = min(TILE, num_frames - begin)
        for i in range(kept):
            _fill_tile(ring, graph, sizes, memory, begin + i, i * sizes.nodes)
        for pack in range(kept * sizes.nodes, sources):
            packs.store(packs.zero(ring), tile, pack)
        for pack in range(sizes.states):
            for i in range(TILE):
                old = (begin + min(i, kept - 1)) * sizes.frame
                forward = packs.pick(ring, memory.history, old, graph.state_indices, pack)
                packs.store(forward, tile, sources + i)
            at = sizes.forward + pack
            is_aligned = graph.is_aligned[at]
            for entry in range(np.uint64(graph.splits[at]), np.uint64(graph.splits[at + 1])):
                through = packs.zero(ring)
                for i in range(TILE):
                    onward = read_entries(ring, graph, tile, i * sizes.nodes, entry, is_aligned)
                    term = packs.times(packs.load(ring, tile, sources + i), onward)
                    through = packs.plus(through, term)
                through = packs.times(through, packs.load_weight(ring, memory.weights, entry))
                if is_one_sum:
                    packs.weigh_shares(through, factors, shares)
                    _add_shares(ring, graph, int64(entry), shares, firsts[:1], counts)
                else:  # the rows' counts lie far apart, so they are written only once
                    own = int64(entry) - low
                    packs.store(packs.plus(packs.load(ring, pending, own), through), pending, own)
    for own in range(0 if is_one_sum else high - low):
        packs.store_share(packs.load(ring, pending, own), shares, 0)
        _add_shares(ring, graph, low + own, shares, firsts, counts)


@inlined
def _entries(graph: Graph, items: int, index: int) -> Any:
    """Those of the group whose sum lies at `index` in the forward scores."""
    pack, item = index // items, index % items
    return range(graph.splits[pack] * items + item, graph.splits[pack + 1] * items, items)


@inlined
def _best_arc(
    graph: Graph, sizes: Sizes, memory: Memory, shape: tuple[int, ...], old: int, node: int
) -> tuple[float, int, int, int]:
    """The score, number and source of a node's best arc, and the node's slot."""
    items, rows, row = shape
    slot = int64(graph.node_slots[node])
    emission = memory.history[((old + sizes.frame + sizes.forward) * items + slot) * rows + row]
    best = -np.inf, int64(-1), int64(0), slot
    for entry in _entries(graph, items, node):
        source, arc = int64(graph.indices[entry]), int64(graph.arcs[entry]) - FIRST_ARC
        score = memory.history[(old * items + source) * rows + row] + memory.weights[entry]
        if arc >= 0 and (score + emission, arc) > best[:2]:
            best = score + emission, arc, source, slot
    return best


@borrowing_kernel
def trace_back(
    items: int,
    rows: int,
    graph: Graph,
    sizes: Sizes,
    memory: Memory,
    frames: Frames,
    lanes: Lanes,
    states: Array,
    span: tuple[int, int],
    posteriors: Array,
    counts: Array,
) -> None:
    """Follow each row's best path back from `states`. As in k2, the last arc wins a tie."""
    for row, segment in enumerate(lanes.segments):
        num_frames, shape = frames.segments[segment, 2], (items, rows, row)
        if lanes.totals[row] == -np.inf:
            continue
        for time in range(min(span[1] - 1, num_frames), span[0] - 1, -1):
            old, best = (time - span[0]) * sizes.frame, (-np.inf, int64(-1), int64(0), int64(0))
            if states[row] < sizes.nodes * items:
                best = _best_arc(graph, sizes, memory, shape, old, states[row])
            else:
                for entry in _entries(graph, items, states[row]):
                    if graph.arcs[entry] == ONE:
                        other = _best_arc(
                            graph, sizes, memory, shape, old, int64(graph.indices[entry])
                        )
                        best = other if other[:2] > best[:2] else best
            _, arc, states[row], slot = best
            if len(posteriors) and time < num_frames:
                posteriors[segment, time, slot] = 1.0
            if len(counts):
                counts[lanes.first_counts[row] + arc] += lanes.weights[row]
