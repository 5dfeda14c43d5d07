"""Single passes over arcs that have been checked."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel


@borrowing_kernel
def properties(arcs: Array, state_splits: Array, arc_splits: Array, entered: Array) -> int:
    """The bits of `fsa_properties`. `entered` is False for each state, and is used up."""
    nonempty = no_lower = higher = ordered = distinct = no_epsilon = accessible = all_left = True
    for graph in range(len(state_splits) - 1):
        first, end = state_splits[graph], state_splits[graph + 1]
        splits, is_entered = arc_splits[first : end + 1], entered[first:end]
        has_arcs = splits[0] < splits[-1]
        nonempty &= has_arcs
        for state in range(end - first):
            is_left, last_label, last_dest = has_arcs and state == end - first - 1, -1, 0
            for arc in range(np.uint64(splits[state]), np.uint64(splits[state + 1])):
                dest, label = arcs[arc, 1], int(arcs[arc, 2]) & 0xFFFFFFFF
                no_lower &= dest >= state
                higher &= dest > state
                ordered &= (label > last_label) | ((label == last_label) & (dest >= last_dest))
                distinct &= label > last_label
                no_epsilon &= label != 0
                # As in k2, a state counts as accessible if any other state has an arc to it.
                is_entered[np.uint64(dest)] |= dest != state
                is_left |= dest != state
                last_label, last_dest = label, dest
            all_left &= is_left
        for state in range(1 if has_arcs else 0, end - first):
            accessible &= is_entered[state]
    bits = 1 + 2 * nonempty + 4 * no_lower + 8 * higher + 16 * ordered + 32 * distinct
    return bits + 64 * no_epsilon + 128 * accessible + 256 * all_left


@borrowing_kernel
def fit_labels(arcs: Array, state_splits: Array, arc_splits: Array, labels: Array) -> int:
    """Make `labels` -1 on exactly the final arcs, and no lower. Returns the least it had, or 0."""
    least = 0
    for graph in range(len(state_splits) - 1):
        first, end = state_splits[graph], state_splits[graph + 1]
        for arc in range(np.uint64(arc_splits[first]), np.uint64(arc_splits[end])):
            least = min(least, labels[arc])
            labels[arc] = -1 if arcs[arc, 1] == end - first - 1 else max(labels[arc], 0)
    return least


@borrowing_kernel
def group_by_source(
    columns: Array, state_splits: Array, arc_splits: Array, arcs: Array, order: Array
) -> None:
    """A counting sort of sources, destinations and labels, whose states count across graphs.

    `arc_splits` starts as zeros, with one spare entry at its end.
    """
    source, dest, labels = columns[0], columns[1], columns[2]
    for arc in range(len(order)):
        arc_splits[source[arc] + 2] += 1
    for state in range(2, len(arc_splits)):
        arc_splits[state] += arc_splits[state - 1]
    for arc in range(len(order)):
        order[arc_splits[source[arc] + 1]] = arc
        arc_splits[source[arc] + 1] += 1
    for graph in range(len(state_splits) - 1):
        first = state_splits[graph]
        for arc in range(arc_splits[first], arc_splits[state_splits[graph + 1]]):
            old = order[arc]
            arcs[arc, 0], arcs[arc, 1] = source[old] - first, dest[old] - first
            arcs[arc, 2], arcs[arc, 3] = labels[old], 0
