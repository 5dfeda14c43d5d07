"""Single passes over arcs that have been checked."""

import numpy as np

from k2grad.backend.interface import HostArcs
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined

# What `copy_arcs` can change on the way: epsilon self-loops, or all that a closure needs.
NO_EDIT, ADD_LOOPS, DROP_LOOPS, CLOSE = range(4)


@inlined
def _order_bits(flat: Array) -> int:
    """The properties that one graph's flattened arcs show in pairs. It runs on vectors."""
    no_lower = higher = ordered = distinct = no_epsilon = True
    last_source, last_dest, last_label = np.int32(-1), np.int32(0), np.uint32(0)
    for arc in range(len(flat) // 4):
        source, dest, label = flat[4 * arc], flat[4 * arc + 1], np.uint32(flat[4 * arc + 2])
        rises = (source != last_source) | (label > last_label)
        no_lower &= dest >= source
        higher &= dest > source
        ordered &= rises | ((label == last_label) & (dest >= last_dest))
        distinct &= rises
        no_epsilon &= label != np.uint32(0)
        last_source, last_dest, last_label = source, dest, label
    return 4 * no_lower + 8 * higher + 16 * ordered + 32 * distinct + 64 * no_epsilon


@borrowing_kernel
def _properties(flat: Array, state_splits: Array, arc_splits: Array, marks: Array) -> int:
    bits = 511
    for graph in range(len(state_splits) - 1):
        first, end = state_splits[graph], state_splits[graph + 1]
        arcs = flat[4 * arc_splits[first] : 4 * arc_splits[end]]
        is_entered, is_left = marks[0][first:end], marks[1][first:end]
        # As in k2, a state counts as accessible if any other state has an arc to it.
        for arc in range(len(arcs) // 4):
            source, dest = np.uint32(arcs[4 * arc]), np.uint32(arcs[4 * arc + 1])
            if source != dest:
                is_entered[dest] = is_left[source] = True
        if len(arcs):
            is_entered[0] = is_left[-1] = True
        accessible = coaccessible = True
        for state in range(end - first):
            accessible &= is_entered[state]
            coaccessible &= is_left[state]
        bits &= 1 + 2 * (len(arcs) > 0) + _order_bits(arcs) + 128 * accessible + 256 * coaccessible
    return bits


def properties_of(values: Array, state_splits: Array, arc_splits: Array) -> int:
    """The bits of `fsa_properties`."""
    marks = np.zeros((2, len(arc_splits)), bool)
    return int(_properties(values.ravel(), state_splits, arc_splits, marks))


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


@inlined
def _add(
    out: Array, arc_map: Array, count: int, source: int, dest: int, label: int, old: int
) -> int:
    at = np.uint64(count)
    out[at, 0], out[at, 1], out[at, 2], out[at, 3], arc_map[at] = source, dest, label, 0, old
    return count + 1


@borrowing_kernel
def copy_arcs(
    old: HostArcs,
    states: Array,
    order: Array,
    edit: int,
    numbers: Array,
    new: HostArcs,
    arc_map: Array,
) -> int:
    """Copy the arcs of `states`, which the new state splits group. Returns how many.

    Old arc `order[i]` takes the position of arc i, unless it is -1 or its destination is left out.
    `numbers` is scratch, with an entry for each old state.
    """
    (arcs, old_states, old_splits), (out, state_splits, arc_splits) = old, new
    numbers[:], arc_splits[0], count = -1, 0, 0
    for graph in range(len(state_splits) - 1):
        own = states[state_splits[graph] : state_splits[graph + 1]]
        renumbered, final = numbers[old_states[graph] :], len(own) - 1
        for state in range(len(own)):
            numbers[own[state]] = state
        for state in range(len(own)):
            if edit == ADD_LOOPS and state < final:
                count = _add(out, arc_map, count, state, state, 0, -1)
            for i in range(
                np.uint32(old_splits[own[state]]), np.uint32(old_splits[own[state] + 1])
            ):
                if order[i] < 0:
                    continue
                arc = np.uint32(order[i])
                dest, label = renumbered[np.uint32(arcs[arc, 1])], arcs[arc, 2]
                if edit == CLOSE and label == -1:
                    dest = label = 0
                if dest >= 0 and not (edit == DROP_LOOPS and label == 0 and dest == state):
                    count = _add(out, arc_map, count, state, dest, label, order[i])
            if edit == CLOSE and state == 0 < final:
                count = _add(out, arc_map, count, 0, final, -1, -1)
            arc_splits[state_splits[graph] + state + 1] = count
    return count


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
