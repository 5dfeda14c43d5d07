"""Graphs laid out for sweeps that sum over all states at once, with no scatter and no atomics.

A *node* is a state together with one label on the arcs that enter it, so an emission is applied
once a node. A *slot* is one of a graph's distinct labels. Every sum of a sweep runs over the
members of a group. Graphs are padded to the same numbers of states, nodes and slots.
"""

from typing import NamedTuple

import numpy as np

from k2grad.ops.graph.topology import Topology
from k2grad.runtime.arrays import Array, splits_of


class Groups(NamedTuple):
    sizes: Array  # (graphs, groups)
    members: Array  # group after group; arcs and nodes are numbered through all the graphs


class Layout(NamedTuple):
    finals: Array  # (graphs,): the final states
    columns: Array  # (graphs, slots): the labels in order, then 0. One more slot is the label -1.
    num_slots: Array
    num_arcs: Array
    sources: Array  # (arcs,): a state of the arc's own graph
    arc_nodes: Array  # (arcs,): likewise
    arc_slots: Array
    node_states: Array  # (graphs, nodes)
    node_slots: Array
    entering: Groups  # arcs by node
    leaving: Groups  # arcs by source
    by_slot: Groups  # nodes by slot
    by_state: Groups | None  # nodes by state; None where node i is state i

    @property
    def num_states(self) -> int:
        return int(self.leaving.sizes.shape[1])

    @property
    def num_nodes(self) -> int:
        return int(self.node_states.shape[1])

    @property
    def arcs_by_state(self) -> Groups:
        """The arcs that enter each state."""
        sizes = np.zeros_like(self.leaving.sizes)
        np.add.at(sizes, (np.arange(len(sizes))[:, None], self.node_states), self.entering.sizes)
        return Groups(sizes, self.entering.members)


def starts_of(sizes: Array) -> Array:
    return splits_of(sizes.ravel())[:-1].reshape(sizes.shape)


def _group(graphs: Array, keys: Array, shape: tuple[int, int]) -> Groups:
    indices, count = graphs * shape[1] + keys, shape[0] * shape[1]
    narrow = indices.astype(np.min_scalar_type(count))  # NumPy sorts 16 bits by radix
    sizes = np.bincount(indices, minlength=count).reshape(shape)
    return Groups(sizes, np.argsort(narrow, kind="stable"))


def _number(graphs: Array, keys: Array, count: int) -> tuple[Array, Array, Array]:
    """Number each graph's distinct keys: each key's number, a padded table, and their counts."""
    span = int(keys.max(initial=0)) + 1
    distinct, inverse = np.unique(graphs * span + keys, return_inverse=True)
    owners = distinct // span
    counts = np.bincount(owners, minlength=count)
    numbers = np.arange(len(distinct)) - starts_of(counts)[owners]
    table = np.zeros((count, counts.max(initial=0)), np.int64)
    table[owners, numbers] = distinct % span
    return numbers[inverse], table, counts


def _without_copies(topology: Topology) -> tuple[Array, Array]:
    """One graph in place of many that are all equal, as a denominator for each row is."""
    arcs, sizes = topology.arcs[:, :3], topology.sizes
    if len(sizes) > 1 and (sizes == sizes[0]).all():
        each = arcs.reshape(len(sizes), sizes[0, 1], 3)
        if np.array_equal(each[0], each[1]) and (each == each[0]).all():
            return each[0], sizes[:1]
    return arcs, sizes


def lay_out(topology: Topology) -> Layout:
    arcs, sizes = _without_copies(topology)
    count, states = len(sizes), int(sizes[:, 0].max(initial=2))
    graphs = np.repeat(np.arange(count), sizes[:, 1])
    sources, dests, labels = np.ascontiguousarray(arcs.T, np.int64)

    state_labels = np.full((count, states), -1)
    state_labels[graphs, dests] = labels
    if np.array_equal(state_labels[graphs, dests], labels):
        arc_nodes, node_labels, by_state = dests, state_labels, None
        node_states = np.tile(np.arange(states), (count, 1))
    else:
        span = topology.max_label + 2
        arc_nodes, keys, num_nodes = _number(graphs, dests * span + labels + 1, count)
        node_states, node_labels = keys // span, keys % span - 1
        is_node = np.arange(keys.shape[1]) < num_nodes[:, None]
        by_state = _group_nodes(is_node, node_states[is_node], states)

    emits = node_labels >= 0
    slots, columns, num_slots = _number(emits.nonzero()[0], node_labels[emits], count)
    node_slots = np.full(emits.shape, columns.shape[1])
    node_slots[emits] = slots
    return Layout(
        np.maximum(sizes[:, 0] - 1, 1),  # a graph of under two states has no path
        columns,
        num_slots,
        sizes[:, 1],
        sources,
        arc_nodes,
        node_slots[graphs, arc_nodes],
        node_states,
        node_slots,
        _group(graphs, arc_nodes, emits.shape),
        _group(graphs, sources, (count, states)),
        _group_nodes(emits, slots, columns.shape[1]),
        by_state,
    )


def _group_nodes(chosen: Array, keys: Array, width: int) -> Groups:
    groups = _group(chosen.nonzero()[0], keys, (len(chosen), width))
    return groups._replace(members=np.flatnonzero(chosen)[groups.members])
