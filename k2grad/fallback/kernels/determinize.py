"""Determinization in the tropical semiring, with a record of which arcs each new one sums.

A new state is a set of *nodes*: the ends of the best paths that spell the same labels. The paths
share a stem, up to their *base*. A new arc takes over the arcs by which the stem grows, and two
states are the same if they have the same base state and the same labels after it.
"""

import math

import numpy as np

from k2grad.fallback.kernels.cpp_order import hash_map_order, pop_tied_heap
from k2grad.fallback.kernels.growing import FIRST_ROWS, STEPS_AT_ONCE
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64

TROPICAL_PUSHING, LOG_PUSHING, NO_PUSHING = range(3)
# The columns of a node, and of a new state. A state's nodes are consecutive.
_STATE, _ARC, _PARENT = range(3)
_FIRST, _END, _BASE, _DEPTH, _BASE_STATE, _HASH = range(6)
# The counters.
NODES, STATES, WAITING, ARCS, SOURCES, STEPS, _TABLE_SIZE = range(7)
# The arcs, the ranks of their labels, one graph's arc splits, and a -1 for each rank.
Graph = tuple[Array, Array, Array, Array]


def first_buffers() -> tuple[list[Array], Array]:
    """The buffers and the counters of a search that is at its start state.

    The first three buffers get the result: rows of (source, destination, label, how many old arcs
    it sums), their scores, and those old arcs.
    """
    rows = (4,), (), (), (3,), (), (6,), (), (), ()
    dtypes = "i4 f4 i4 i4 f8 i8 i4 i4 i4".split()
    buffers = [np.empty((FIRST_ROWS, *x), y) for x, y in zip(rows, dtypes, strict=True)]
    nodes, forward, states, heap = buffers[3:7]
    nodes[0] = forward[0] = states[0] = heap[0] = 0
    states[0, _END] = 1
    return buffers, np.array([1, 1, 1, 0, 0, 0, 0])


@inlined
def _group_by_label(
    graph: Graph,
    nodes: Array,
    first: int,
    end: int,
    labels: Array,
    starts: Array,
    pairs: Array,
) -> int:
    """The labels that leave some nodes, and each one's (node, arc) pairs, as they are met."""
    (arcs, ranks, splits, group_of), groups = graph, 0
    starts[0] = starts[1] = 0
    for node in range(first, end):
        for arc in range(splits[nodes[node, _STATE]], splits[nodes[node, _STATE] + 1]):
            if group_of[ranks[arc]] < 0:
                group_of[ranks[arc]], labels[groups], starts[groups + 2] = groups, arcs[arc, 2], 0
                groups += 1
            starts[group_of[ranks[arc]] + 2] += 1
    for group in range(groups):
        starts[group + 2] += starts[group + 1]
    for node in range(first, end):
        for arc in range(splits[nodes[node, _STATE]], splits[nodes[node, _STATE] + 1]):
            slot = group_of[ranks[arc]] + 1
            pairs[2 * starts[slot]], pairs[2 * starts[slot] + 1] = node, arc
            starts[slot] += 1
    for group in range(groups):
        group_of[ranks[pairs[2 * starts[group] + 1]]] = -1
    return groups


@inlined
def _best_arrivals(
    arcs: Array, scores: Array, pairs: Array, forward: Array, index_of: Array, dests: Array
) -> int:
    """Keep, at the front of `pairs`, the best one into each state. Returns how many."""
    count = 0
    for i in range(0, len(pairs), 2):
        node, arc = pairs[i], pairs[i + 1]
        index = index_of[arcs[arc, 1]]
        if index < 0:
            index = index_of[arcs[arc, 1]] = count
            dests[count], count = arcs[arc, 1], count + 1
        else:
            best = forward[pairs[2 * index]] + scores[pairs[2 * index + 1]]
            if not forward[node] + scores[arc] > best:
                continue
        pairs[2 * index], pairs[2 * index + 1] = node, arc
    for index in range(count):
        index_of[dests[index]] = -1
    return count


@inlined
def _find_base(
    arcs: Array, nodes: Array, first: int, end: int, ends: Array
) -> tuple[int, int, int, int]:
    """The paths' last shared node, the hash and count of the labels after it, and the work."""
    count, digest, depth, steps = end - first, 0, 0, end - first
    for i in range(count):
        ends[i] = first + i
    while count > 1:
        label = int(arcs[nodes[ends[0], _ARC], 2])
        digest = ((digest ^ (digest >> 29)) * 0x2545F4914F6CDD1D + label + 2) & 0x7FFFFFFFFFFFFFFF
        kept, depth, steps = 0, depth + 1, steps + count
        for i in range(count):
            parent = nodes[ends[i], _PARENT]
            if kept == 0 or parent != ends[kept - 1]:
                ends[kept], kept = parent, kept + 1
        count = kept
    return ends[0], digest, depth, steps


@inlined
def _slot(table: Array, states: Array, base_state: int, digest: int) -> int:
    slot = ((int(digest) + int(base_state)) * 0x2545F4914F6CDD1D >> 32) & (len(table) - 1)
    while table[slot] >= 0 and (
        states[table[slot], _BASE_STATE] != base_state or states[table[slot], _HASH] != digest
    ):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@inlined
def _level(forward: Array, first: int, end: int, base: int, pushing: int) -> float:
    """How much of a state's score the arcs into it have paid."""
    if pushing == NO_PUSHING:
        return float(forward[base])
    top, mass = -np.inf, 0.0
    for node in range(first, end):
        top = max(top, forward[node])
    if pushing == TROPICAL_PUSHING or top == -np.inf:
        return top
    for node in range(first, end):
        mass += math.exp(forward[node] - top)
    return top + math.log(mass)


@borrowing_kernel
def determinize(
    graph: Graph,
    scores: Array,
    index_of: Array,
    pushing: int,
    counters: Array,
    buffers: tuple[Array, ...],
    wanted: Array,
) -> bool:
    """For `run_growing`. `index_of` has a -1 for each state."""
    arcs, _, splits, group_of = graph
    out, out_scores, sources, nodes, forward, states, heap, whole_table, work = buffers
    pause = counters[STEPS] + STEPS_AT_ONCE
    while counters[WAITING]:
        state, count = heap[0], int64(0)
        first, end, old_base = states[state, _FIRST], states[state, _END], states[state, _BASE]
        for node in range(first, end):
            count += splits[nodes[node, _STATE] + 1] - splits[nodes[node, _STATE]]
        most_groups, size = min(count, len(group_of)), max(counters[_TABLE_SIZE], 64)
        while size < 2 * (counters[STATES] + most_groups):
            size *= 4
        wanted[0] = wanted[1] = counters[ARCS] + most_groups
        wanted[2] = counters[SOURCES] + most_groups * (states[state, _DEPTH] + 1)
        wanted[3] = wanted[4] = counters[NODES] + count
        wanted[5], wanted[6] = counters[STATES] + most_groups, counters[WAITING] + most_groups
        wanted[7], wanted[8] = size, 12 * count + 34
        is_full = wanted[0] > len(out) or wanted[2] > len(sources) or wanted[3] > len(nodes)
        is_full |= wanted[5] > len(states) or wanted[6] > len(heap) or size > len(whole_table)
        if is_full or wanted[8] > len(work) or counters[STEPS] > pause:
            return False
        table = whole_table[:size]
        if size > counters[_TABLE_SIZE]:
            table[:], counters[_TABLE_SIZE] = -1, size
            for known in range(counters[STATES]):
                base_state, digest = states[known, _BASE_STATE], states[known, _HASH]
                table[_slot(table, states, base_state, digest)] = known
        pop_tied_heap(heap, counters[WAITING])
        counters[WAITING] -= 1
        labels, label_order, order, dests = work, work[count:], work[2 * count :], work[3 * count :]
        pairs, starts, scratch = work[4 * count :], work[6 * count :], work[7 * count + 2 :]
        groups = _group_by_label(graph, nodes, first, end, labels, starts, pairs)
        hash_map_order(labels[:groups], label_order, scratch)
        paid = _level(forward, first, end, old_base, pushing)

        for group in label_order[:groups]:
            arrivals, begin = pairs[2 * starts[group] : 2 * starts[group + 1]], counters[NODES]
            size = _best_arrivals(arcs, scores, arrivals, forward, index_of, dests)
            hash_map_order(dests[:size], order, scratch)
            for i in range(size):
                parent, arc = arrivals[2 * order[i]], arrivals[2 * order[i] + 1]
                new = nodes[begin + i]
                new[_STATE], new[_ARC], new[_PARENT] = arcs[arc, 1], arc, parent
                forward[begin + i] = forward[parent] + scores[arc]
            base, digest, depth, steps = _find_base(arcs, nodes, begin, begin + size, scratch)
            counters[STEPS] += steps
            length, node = states[state, _DEPTH] + 1 - depth, base
            for i in range(length - 1, -1, -1):
                sources[counters[SOURCES] + i], node = nodes[node, _ARC], nodes[node, _PARENT]

            slot = _slot(table, states, nodes[base, _STATE], digest)
            if table[slot] < 0:
                row = states[counters[STATES]]
                row[_FIRST], row[_END], row[_BASE], row[_DEPTH] = begin, begin + size, base, depth
                row[_BASE_STATE], row[_HASH] = nodes[base, _STATE], digest
                table[slot] = heap[counters[WAITING]] = counters[STATES]
                counters[NODES] += size
                counters[STATES] += 1
                counters[WAITING] += 1
            arc = counters[ARCS]
            out[arc, 0], out[arc, 1] = state, table[slot]
            out[arc, 2], out[arc, 3] = labels[group], length
            out_scores[arc] = _level(forward, begin, begin + size, base, pushing) - paid
            counters[ARCS] += 1
            counters[SOURCES] += length
    return True
