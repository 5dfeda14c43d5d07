"""Graphs laid out for the fused sweeps.

A *node* is a state together with one label on the arcs that enter it. An emission is applied
once a node, not once an arc. In most speech graphs every state is one node.

Each step of a sweep is a weighted sum over a *group*: the arcs into a node, the nodes of a state
that has several, or the arcs out of a state. Groups are sorted by size, and a few of them, one for
each item of a ring, form a *slice*. That is summed in one loop, with the smaller groups padded.
Where a slice's groups read much the same scores, as in a language model, they are padded further so
that each row of entries reads a single one. Such a slice is *aligned*.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, helper, int64, kernel

_CLASSES_AN_OCTAVE = 2
# A slice is aligned if that makes it at most this many times as long.
_MAX_PADDING = 2


class Graph(NamedTuple):
    """All arrays are uint32. Nodes and states are numbered by their indices in the slices.

    A frame's forward scores are those of the nodes, and then of the states with several. Its
    backward scores are those of the states, and then a pack for the final state.
    """

    columns: Array  # the distinct labels, in order; the final label's slot is in the pack after
    node_slots: Array
    node_states: Array  # in the backward scores
    state_indices: Array  # in the forward scores
    splits: Array  # slice -> rows of entries; first the slices of nodes, and last those of states
    is_aligned: Array
    indices: Array  # the score that an entry reads
    common: Array  # the same for a whole row of entries, in an aligned slice
    arcs: Array  # its weight; one past the last arc is padding, and two past it a weight of one
    start: int  # in the forward scores
    final: int


@helper
def _zeros(size: int) -> Array:
    return np.zeros(size, np.uint32)


@helper
def _order(keys: Array) -> Array:
    """A stable argsort."""
    highest = 0
    for key in keys:
        highest = max(highest, key)
    starts, order = _zeros(highest + 2), _zeros(len(keys))
    for key in keys:
        starts[key + 1] += 1
    for key in range(highest):
        starts[key + 1] += starts[key]
    for i, key in enumerate(keys):
        order[starts[key]] = i
        starts[key] += 1
    return order


@helper
def _place_groups(groups: Array, read: Array, count: int) -> tuple[Array, Array]:
    """Each group's index and size. `groups` and `read` have an entry for each member."""
    sizes, least_read = _zeros(count), _zeros(count)
    for member, group in enumerate(groups):
        if not sizes[group] or read[member] < least_read[group]:
            least_read[group] = read[member]
        sizes[group] += 1
    # Among groups of about one size, those that start alike tend to go on alike.
    alike, classes, indices = _order(least_read), _zeros(count), _zeros(count)
    for i, group in enumerate(alike):
        classes[i] = int(_CLASSES_AN_OCTAVE * (32 - np.log2(sizes[group] + 1.0)))
    for index, i in enumerate(_order(classes)):
        indices[alike[i]] = index
    return indices, sizes


@helper
def _slice_up(
    groups: Array, read: Array, count: int, items: int, splits: Array, is_aligned: Array
) -> tuple[Array, Array]:
    """Go on from splits[0]. Returns each group's index, and the entry of each of its members."""
    (indices, sizes), slices = _place_groups(groups, read, count), -(-count // items)
    slice_of, longest = _zeros(count), _zeros(slices)
    for group in range(count):
        slice_of[group] = at = indices[group] // items
        longest[at] = max(longest[at], sizes[group])

    # Aligned, a slice needs a new row for each new score, and for a group's second read of one.
    lengths, last_read, last_row = _zeros(slices), _zeros(slices), _zeros(count)
    aligned_rows = _zeros(len(groups))
    for member in _order(read):
        group = groups[member]
        at = slice_of[group]
        lengths[at] += (last_read[at] != read[member]) | (last_row[group] == lengths[at])
        last_read[at], last_row[group] = read[member], lengths[at]
        aligned_rows[member] = lengths[at] - 1
    for at in range(slices):
        is_aligned[at] = lengths[at] <= _MAX_PADDING * longest[at]
        end = int64(splits[at]) + (lengths[at] if is_aligned[at] else longest[at])
        if end * items >= 2**32:
            raise ValueError("a graph has too many arcs for the fused kernels")
        splits[at + 1] = end

    entries, so_far = _zeros(len(groups)), _zeros(count)
    for member, group in enumerate(groups):
        at = slice_of[group]
        row = aligned_rows[member] if is_aligned[at] else so_far[group]
        entries[member] = (int64(splits[at]) + int64(row) - int64(at)) * items + indices[group]
        so_far[group] += 1
    return indices, entries


@helper
def _find_slots(arcs: Array, items: int) -> tuple[Array, Array, int]:
    """The distinct labels, each arc's slot, and the final label's."""
    highest, count = -1, 0
    for arc in range(len(arcs)):
        highest = max(highest, arcs[arc, 2])
    slot_of, columns, slots = _zeros(highest + 2), _zeros(highest + 1), _zeros(len(arcs))
    for arc in range(len(arcs)):
        slot_of[arcs[arc, 2] + 1] = 1
    for label in range(highest + 1):
        if slot_of[label + 1]:
            slot_of[label + 1], columns[count] = count, label
            count += 1
    slot_of[0] = last = -(-count // items) * items
    for arc in range(len(arcs)):
        slots[arc] = slot_of[arcs[arc, 2] + 1]
    return columns[:count], slots, last


@helper
def _find_nodes(arcs: Array, slots: Array, last_slot: int, states: int) -> tuple[Array, ...]:
    """The node that each arc enters, and the nodes' slots and states. Node i is of state i."""
    nodes, latest = _zeros(len(arcs)), _zeros(states)
    node_slots, owners, is_plain = _zeros(states + len(arcs)), _zeros(states + len(arcs)), True
    for state in range(states):
        node_slots[state], owners[state], latest[state] = last_slot, state, state
    for arc in range(len(arcs)):
        nodes[arc] = arcs[arc, 1]
        node_slots[nodes[arc]] = slots[arc]
    for arc in range(len(arcs)):
        is_plain &= node_slots[nodes[arc]] == slots[arc]
    count = states
    if not is_plain:  # in order of slot, a state's latest node is the only one to look at
        for arc in _order(slots):
            state = nodes[arc]
            if node_slots[state] != slots[arc]:
                if node_slots[latest[state]] != slots[arc]:
                    node_slots[count], owners[count], latest[state] = slots[arc], state, count
                    count += 1
                nodes[arc] = latest[state]
    return nodes, node_slots[:count], owners[:count]


@helper
def _find_merges(owners: Array, states: int) -> tuple[Array, ...]:
    """The states with several nodes, those nodes, and the index of each one's state among them."""
    merged, count, numbers = _zeros(states), 0, _zeros(states)
    for state in owners[states:]:
        if not numbers[state]:
            merged[count], numbers[state] = state, count + 1
            count += 1
    members, groups, size = _zeros(len(owners)), _zeros(len(owners)), 0
    for node, state in enumerate(owners):
        if numbers[state]:
            members[size], groups[size] = node, numbers[state] - 1
            size += 1
    return merged[:count], members[:size], groups[:size]


@kernel
def lay_out(arcs: Array, states: int, items: int) -> tuple[Any, ...]:
    """The fields of a Graph, for a valid graph of at least two states."""
    columns, slots, last_slot = _find_slots(arcs, items)
    nodes, slot_of, owners = _find_nodes(arcs, slots, last_slot, states)
    merged, members, groups = _find_merges(owners, states)
    sources = slots  # whose memory is free again
    for arc in range(len(arcs)):
        sources[arc] = arcs[arc, 0]
    first_merge, state_packs = -(-len(owners) // items), -(-states // items)
    first_state = first_merge - (-len(merged) // items)
    splits, is_aligned = _zeros(first_state + state_packs + 1), _zeros(first_state + state_packs)
    of_nodes, entering = _slice_up(nodes, sources, int64(len(owners)), items, splits, is_aligned)
    of_merged, merging = _slice_up(
        groups, members, int64(len(merged)), items, splits[first_merge:], is_aligned[first_merge:]
    )
    of_states, leaving = _slice_up(
        sources, nodes, states, items, splits[first_state:], is_aligned[first_state:]
    )

    forward, state_indices = _zeros(states), _zeros(state_packs * items)
    for state in range(states):
        forward[state] = of_nodes[state]
    for i, state in enumerate(merged):
        forward[state] = first_merge * items + of_merged[i]
    for state in range(states):
        state_indices[of_states[state]] = forward[state]
    of_states[states - 1] = state_packs * items
    node_slots, node_states = _zeros(first_merge * items), _zeros(first_merge * items)
    for node in range(len(node_slots)):
        node_slots[node] = last_slot
    for node, index in enumerate(of_nodes):
        node_slots[index], node_states[index] = slot_of[node], of_states[owners[node]]

    indices, weights = _zeros(splits[-1] * items), _zeros(splits[-1] * items)
    for entry in range(len(weights)):
        weights[entry] = len(arcs)
    for arc in range(len(arcs)):
        indices[entering[arc]], indices[leaving[arc]] = forward[sources[arc]], of_nodes[nodes[arc]]
        weights[entering[arc]] = weights[leaving[arc]] = arc
    for i, node in enumerate(members):
        indices[merging[i]], weights[merging[i]] = of_nodes[node], len(arcs) + 1
    common = _zeros(int64(splits[-1]))
    for row in range(len(common)):
        for entry in range(row * items, (row + 1) * items):
            common[row] = max(common[row], indices[entry])  # padding reads index 0
    start, final = int64(forward[0]), int64(forward[states - 1])
    states_and_nodes = columns, node_slots, node_states, state_indices
    return (*states_and_nodes, splits, is_aligned, indices, common, weights, start, final)


@borrowing_kernel
def have_same_arcs(first: Array, second: Array) -> bool:
    """Of two graphs with equally many."""
    for arc in range(len(first)):
        for field in range(3):
            if first[arc, field] != second[arc, field]:
                return False
    return True
