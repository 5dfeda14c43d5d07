"""Determinization in the tropical semiring, with a record of which arcs each new one sums.

A new state is a set of *nodes*: the ends of the best paths that spell the same labels. The paths
share a stem, up to their *base*. A new arc takes over the arcs by which the stem grows, and two
states are the same if they have the same base state and the same labels after it.
"""

import math
from typing import NamedTuple

import numpy as np

from k2grad.fallback.kernels.cpp_order import hash_map_order, pop_tied_heap
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import helper, inlined, int64, is_set, kernel

TROPICAL_PUSHING, LOG_PUSHING, NO_PUSHING = range(3)
# The columns of a node, and of a new state. A state's nodes are consecutive.
_STATE, _ARC, _PARENT = range(3)
_FIRST, _END, _BASE, _BASE_STATE, _HASH = range(5)


class Determinized(NamedTuple):
    arcs: Array  # rows of (source, destination, label, how many source arcs it sums)
    scores: Array
    sources: Array
    num_states: int  # -1 if the budget ran out


@helper
def _group_by_label(
    arcs: Array, splits: Array, nodes: Array, first: int, end: int, group_of: Array, count: int
) -> tuple[Array, Array, Array]:
    """The labels that leave some nodes, and each one's (node, arc) pairs, as they are met."""
    labels, starts = np.empty(count, np.int64), np.zeros(count + 2, np.int64)
    groups = 0
    for node in range(first, end):
        for arc in range(splits[nodes[node, _STATE]], splits[nodes[node, _STATE] + 1]):
            rank = arcs[arc, 3]
            if group_of[rank] < 0:
                group_of[rank], labels[groups], groups = groups, arcs[arc, 2], groups + 1
            starts[group_of[rank] + 2] += 1
    for group in range(groups):
        starts[group + 2] += starts[group + 1]
    pairs = np.empty((count, 2), np.int64)
    for node in range(first, end):
        for arc in range(splits[nodes[node, _STATE]], splits[nodes[node, _STATE] + 1]):
            slot = group_of[arcs[arc, 3]] + 1
            pairs[starts[slot], 0], pairs[starts[slot], 1] = node, arc
            starts[slot] += 1
    for i in range(count):
        group_of[arcs[pairs[i, 1], 3]] = -1
    return labels[:groups], starts, pairs


@inlined
def _best_arrivals(
    arcs: Array, scores: Array, pairs: Array, forward: Array, folder_of: Array, dests: Array
) -> int:
    """Keep, at the front of `pairs`, the best one into each state. Returns how many."""
    count = 0
    for i in range(len(pairs)):
        node, arc = pairs[i, 0], pairs[i, 1]
        index = folder_of[arcs[arc, 1]]
        if index < 0:
            index = folder_of[arcs[arc, 1]] = count
            dests[count], count = arcs[arc, 1], count + 1
        elif not forward[node] + scores[arc] > forward[pairs[index, 0]] + scores[pairs[index, 1]]:
            continue
        pairs[index, 0], pairs[index, 1] = node, arc
    for index in range(count):
        folder_of[dests[index]] = -1
    return count


@inlined
def _find_base(
    arcs: Array, nodes: Array, first: int, end: int, ends: Array
) -> tuple[int, int, int]:
    """The last node that the paths share, a hash of the labels after it, and the steps taken."""
    count, digest, steps = end - first, 0, 0
    for i in range(count):
        ends[i] = first + i
    while count > 1:
        label = int(arcs[nodes[ends[0], _ARC], 2])
        digest = ((digest ^ (digest >> 29)) * 0x2545F4914F6CDD1D + label + 2) & 0x7FFFFFFFFFFFFFFF
        kept, steps = 0, steps + count
        for i in range(count):
            parent = nodes[ends[i], _PARENT]
            if kept == 0 or parent != ends[kept - 1]:
                ends[kept], kept = parent, kept + 1
        count = kept
    return ends[0], digest, steps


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


@kernel
def determinize(
    stop: Array,
    arcs: Array,
    scores: Array,
    splits: Array,
    num_labels: int,
    pushing: int,
    budget: int,
) -> Determinized:
    """One graph, whose arcs' last column holds the rank of their label."""
    nodes, forward = np.zeros((64, 3), np.int32), np.zeros(64)
    states, heap, table = np.zeros((64, 5), np.int64), np.zeros(64, np.int64), np.full(128, -1)
    out, out_scores, sources = np.empty((64, 4), np.int32), np.empty(64), np.empty(64, np.int32)
    group_of, folder_of = np.full(num_labels, -1), np.full(len(splits), -1)
    work = np.empty(0, np.int64)
    states[0, _END], table[0] = 1, 0
    num_nodes = num_states = waiting = 1
    num_arcs = num_sources = steps = 0
    while waiting:
        state = pop_tied_heap(heap, waiting)
        first, end, old_base = states[state, _FIRST], states[state, _END], states[state, _BASE]
        waiting, count = waiting - 1, 0
        for node in range(first, end):
            count += splits[nodes[node, _STATE] + 1] - splits[nodes[node, _STATE]]
        if num_nodes + num_arcs + num_sources + count + steps // 8 > budget or is_set(stop):
            return Determinized(out[:0], out_scores[:0], sources[:0], int64(-1))
        labels, starts, pairs = _group_by_label(arcs, splits, nodes, first, end, group_of, count)
        nodes, forward = with_room(nodes, num_nodes + count), with_room(forward, num_nodes + count)
        states, heap = with_room(states, num_states + count), with_room(heap, waiting + count)
        out, out_scores = with_room(out, num_arcs + count), with_room(out_scores, num_arcs + count)
        while 2 * (num_states + len(labels)) > len(table):
            table = np.full(4 * len(table), -1)
            for known in range(num_states):
                table[_slot(table, states, states[known, _BASE_STATE], states[known, _HASH])] = (
                    known
                )
        work = with_room(work, 8 * count + 32)
        label_order, order, dests, scratch = (
            work,
            work[count:],
            work[2 * count :],
            work[3 * count :],
        )
        hash_map_order(labels, label_order, scratch)
        paid = _level(forward, first, end, old_base, pushing)

        for group in label_order[: len(labels)]:
            arrivals = pairs[starts[group] : starts[group + 1]]
            size = _best_arrivals(arcs, scores, arrivals, forward, folder_of, dests)
            hash_map_order(dests[:size], order, scratch)
            for i in range(size):
                parent, arc, node = arrivals[order[i], 0], arrivals[order[i], 1], num_nodes + i
                nodes[node, _STATE], nodes[node, _ARC], nodes[node, _PARENT] = (
                    arcs[arc, 1],
                    arc,
                    parent,
                )
                forward[node] = forward[parent] + scores[arc]
            base, digest, taken = _find_base(arcs, nodes, num_nodes, num_nodes + size, scratch)
            steps += taken + size
            length, node = 0, base
            while node != old_base:
                length, node = length + 1, nodes[node, _PARENT]
            if num_sources + length > len(sources):
                sources = with_room(sources, num_sources + length)
            node = base
            for i in range(length - 1, -1, -1):
                sources[num_sources + i], node = nodes[node, _ARC], nodes[node, _PARENT]
            out_scores[num_arcs] = (
                _level(forward, num_nodes, num_nodes + size, base, pushing) - paid
            )

            slot = _slot(table, states, nodes[base, _STATE], digest)
            if table[slot] < 0:
                new = states[num_states]
                new[_FIRST], new[_END], new[_BASE] = num_nodes, num_nodes + size, base
                new[_BASE_STATE], new[_HASH] = nodes[base, _STATE], digest
                table[slot] = heap[waiting] = num_states
                num_nodes, num_states, waiting = num_nodes + size, num_states + 1, waiting + 1
            out[num_arcs, 0], out[num_arcs, 1] = state, table[slot]
            out[num_arcs, 2], out[num_arcs, 3] = labels[group], length
            num_arcs, num_sources = num_arcs + 1, num_sources + length
    return Determinized(out[:num_arcs], out_scores[:num_arcs], sources[:num_sources], num_states)
