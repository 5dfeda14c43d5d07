"""Graphs laid out for the CPU's sweeps.

Each step of a sweep is a weighted sum over a *group*: the arcs into a node, the nodes of a state
that has several, or the arcs out of a state. A few groups, one for each item of a ring, form a
*slice*. That is summed in one loop over rows of entries, with the smaller groups padded. Where a
little more padding lets one load serve a whole row, the slice is *aligned*:

- In most graphs, groups are sorted by size, and an aligned row reads a single score. A language
  model has many groups that read much the same scores.
- In a *banded* graph, such as a numerator, arcs join states that are near each other. Its groups
  stay in order, and an aligned row is a diagonal: it reads consecutive scores.
"""

from typing import NamedTuple

import numpy as np

from k2grad.ops.graph.nodes import Nodes, find_nodes
from k2grad.runtime.arrays import Array, ranges_of, splits_of
from k2grad.runtime.numba.jit import borrowing_kernel

_CLASSES_AN_OCTAVE = 2
# A slice is aligned if that makes it at most this many times as long.
_MAX_PADDING, _MAX_BANDED_PADDING = 2, 3
# A banded graph has at most this many arcs a node, and nine in ten span at most _NEAR nodes.
_MAX_BANDED_DEGREE, _NEAR = 5, 16
# An entry has a weight of zero or of one, or else that of an arc, numbered from FIRST_ARC on.
PADDING, ONE, FIRST_ARC = range(3)


class Graph(NamedTuple):
    """Nodes and states are numbered by their indices in the slices.

    A frame's forward scores are those of the nodes, and then of the states with several. Its
    backward scores are those of the states, and then a pack for the final state.
    """

    columns: Array  # the distinct labels, in order; the final label's slot is in the pack after
    node_slots: Array
    node_sums: Array  # its slot in a table for each item, so that no addition waits for another
    node_states: Array  # in the backward scores
    state_indices: Array  # in the forward scores
    splits: Array  # slice -> rows of entries; first the slices of nodes, and last those of states
    is_aligned: Array
    indices: Array  # the score that an entry reads
    common: Array  # the same for the first entry of an aligned row
    arcs: Array  # an entry's weight
    start: int  # in the forward scores
    final: int
    reach: int  # the most nodes that an arc of a banded graph goes forward; else 0


def lay_out(arcs: list[Array], states: list[int], items: int, may_band: bool) -> list[Graph]:
    """Of valid graphs with at least two states. All go through each NumPy call together."""
    sizes = np.array([states, list(map(len, arcs))]).T
    nodes, numbers = find_nodes(np.concatenate(arcs), sizes), ranges_of(sizes[:, 1], FIRST_ARC)
    if may_band and (sizes[:, 1] <= _MAX_BANDED_DEGREE * sizes[:, 0]).any():
        split, origins, reach = _as_banded(nodes, sizes[:, 1])
        if reach.all():
            return _slice_up(split, numbers[origins], items, reach)
        if reach.any():  # each kind by itself
            banded, others = (
                lay_out([arcs[i] for i in chosen], [states[i] for i in chosen], items, may_band)
                for chosen in (np.flatnonzero(reach), np.flatnonzero(reach == 0))
            )
            return [(banded if each else others).pop(0) for each in reach]
    return _slice_up(nodes, numbers, items, np.zeros(len(sizes), np.int64))


def _as_banded(nodes: Nodes, num_arcs: Array) -> tuple[Nodes, Array | slice, Array]:
    """The graphs with a state for each node, the arcs that theirs copy, and each one's reach."""
    sources, count = nodes.sources, len(num_arcs)
    graphs, most = np.arange(count).repeat(num_arcs), _MAX_BANDED_DEGREE * np.bincount(nodes.graphs)
    origins: Array | slice = slice(None)
    if len(nodes.states) > nodes.states[-1] + 1:
        per_state = np.bincount(nodes.states)
        num_arcs = np.bincount(graphs, per_state[sources], count)
        copies = per_state[sources] * (num_arcs <= most)[graphs]
        origins = np.arange(len(sources)).repeat(copies)
        sources, graphs = ranges_of(copies, splits_of(per_state)[sources]), graphs[origins]
    entered, reach = nodes.entered[origins], np.ones(count, np.int64)
    np.maximum.at(reach, graphs, spans := entered - sources)
    far = np.bincount(graphs[abs(spans) > _NEAR], minlength=count)
    split = nodes._replace(sources=sources, entered=entered, states=np.arange(len(nodes.states)))
    return split, origins, reach * ((num_arcs <= most) & (10 * far <= num_arcs))


def _slice_up(nodes: Nodes, arcs: Array, items: int, reach: Array) -> list[Graph]:
    """`arcs` has what stands for each arc in an entry. Either all graphs are banded, or none is."""
    # Groups are numbered kind by kind: nodes, states with several nodes, and all states.
    is_banded, per_state = bool(reach[0]), np.bincount(nodes.states)
    forward, merged = splits_of(per_state)[:-1], np.flatnonzero(per_state > 1)
    owners, members = nodes.graphs[forward], np.flatnonzero(per_state[nodes.states] > 1)
    num_nodes, first_state = len(nodes.states), len(nodes.states) + len(merged)
    forward[merged] = np.arange(num_nodes, first_state)  # the group that gives a state its score
    merges = forward[nodes.states[members]]
    groups = np.concatenate([nodes.entered, merges, first_state + nodes.sources])
    reads = np.concatenate([forward[nodes.sources], members, nodes.entered])
    weights = np.concatenate([arcs, np.full(len(members), ONE), arcs])

    # Each graph has a section of whole slices for each kind, in which a group gets an index.
    sections = np.concatenate([3 * nodes.graphs, 3 * owners[merged] + 1, 3 * owners + 2])
    counts, sizes = np.bincount(sections), np.bincount(groups, minlength=len(sections))
    if is_banded:
        order = sections.argsort(kind="stable")
    else:  # among groups of about one size, those that start alike tend to go on alike
        np.minimum.at(least := np.full(len(sizes), len(sizes)), groups, reads)
        classes = (_CLASSES_AN_OCTAVE * (32 - np.log2(sizes + 1))).astype(np.uint8)
        order = np.lexsort([least, classes, sections.astype(np.min_scalar_type(len(counts)))])
    margins = items * is_banded * (counts > 0)  # where a diagonal may run off either end
    starts, index = splits_of(counts + -counts % items + 2 * margins), np.empty_like(order)
    index[order] = ranges_of(counts, starts[:-1] + margins)
    frames = starts[:-1].copy()  # the scores of the first two kinds share a frame
    frames[1::3] = frames[::3]
    own, padded = index - frames[sections], np.zeros(starts[-1], np.int64)
    padded[index] = sizes
    splits, is_aligned, indices, common, entries = _fill_slices(
        index[groups], own[reads], weights, padded.reshape(-1, items), is_banded
    )

    # A node gets its slot and its state's backward score, and a state its forward score.
    last_slots = (nodes.num_slots + -nodes.num_slots % items).astype(np.uint32)
    slots, emits = last_slots.repeat(starts[3::3] - frames[::3]), nodes.slots >= 0
    tables = (slots.reshape(-1, items) + items) * np.arange(items, dtype=np.uint32)
    slots[index[:num_nodes][emits]] = nodes.slots[emits]
    sums, links = tables.ravel() + slots, np.zeros(starts[-1], np.uint32)
    state_splits, backward = splits_of(counts[2::3]), own[first_state:].copy()
    backward[state_splits[1:] - 1] = starts[3::3] - frames[2::3]
    links[index[:num_nodes]], links[index[first_state:]] = backward[nodes.states], own[forward]

    ends = own[forward[state_splits[:-1]]], own[forward[state_splits[1:] - 1]]
    columns, bounds, graphs = splits_of(nodes.num_slots).tolist(), starts.tolist(), []
    for graph, numbers in enumerate(np.array([*ends, reach]).T.tolist()):
        begin, stop, states, end = bounds[3 * graph : 3 * graph + 4]
        rows = splits[begin // items : end // items + 1]
        low, high = int(rows[0]), int(rows[-1])
        graphs.append(Graph(
            nodes.columns[columns[graph] : columns[graph + 1]],
            slots[begin:stop], sums[begin:stop], links[begin:stop], links[states:end],
            rows - low, is_aligned[begin // items :], indices[low * items :], common[low:],
            entries[low * items : high * items], *numbers,
        ))  # fmt: skip
    return graphs


def _fill_slices(
    groups: Array, reads: Array, weights: Array, sizes: Array, is_banded: bool
) -> tuple[Array, ...]:
    """The arrays of entries, from those of the groups' members. `sizes` is (slices, items)."""
    (slices, items), padding = sizes.shape, _MAX_BANDED_PADDING if is_banded else _MAX_PADDING
    keys = reads - (groups & (items - 1)) if is_banded else reads
    splits, is_aligned = np.zeros(slices + 1, np.int64), np.empty(slices, bool)
    longest = np.ascontiguousarray(sizes.T).max(0)
    rows = padding * int(longest.sum())  # at most; pages that are not written cost nothing
    tables = [np.zeros(size, np.uint32) for size in (rows * items, rows, rows * items)]
    order, rows_of = np.empty(len(keys), np.uint32), np.empty(len(keys), np.int32)
    _fill_rows(
        splits_of(np.bincount(keys)), order, groups.view(np.uint64), keys, reads, weights, longest,
        padding, np.uint64(items.bit_length() - 1), np.zeros((3, sizes.size), np.int64), rows_of,
        splits, is_aligned, *tables,
    )  # fmt: skip
    return splits, is_aligned, *tables


@borrowing_kernel
def _fill_rows(
    key_starts: Array,
    order: Array,
    groups: Array,
    keys: Array,
    reads: Array,
    weights: Array,
    longest: Array,
    padding: int,
    item_bits: np.uint64,
    zeros: Array,
    rows: Array,
    splits: Array,
    is_aligned: Array,
    indices: Array,
    common: Array,
    entries: Array,
) -> None:
    """Aligned, a slice needs a new row for each new key, and for a group's second use of one."""
    last_keys, last_rows, filled, lengths = zeros[0], zeros[1], zeros[2], splits[1:]
    for i in range(len(keys)):  # a counting sort, as NumPy's is that quick only for 16 bits
        order[key_starts[keys[i]]] = i
        key_starts[keys[i]] += 1
    for member in order:
        group, key = groups[member], keys[member]
        at = group >> item_bits
        lengths[at] += (last_keys[at] != key) | (last_rows[group] == lengths[at])
        last_keys[at] = key
        rows[member] = last_rows[group] = lengths[at]
    for at in range(len(longest)):
        is_aligned[at] = lengths[at] <= padding * longest[at]
        splits[at + 1] = splits[at] + (lengths[at] if is_aligned[at] else longest[at])
    for member in range(len(groups)):
        group = groups[member]
        at = group >> item_bits
        row = splits[at] + (rows[member] - 1 if is_aligned[at] else filled[group])
        entry = ((np.uint64(row) - at) << item_bits) + group
        indices[entry], entries[entry], common[row] = reads[member], weights[member], keys[member]
        filled[group] += 1
