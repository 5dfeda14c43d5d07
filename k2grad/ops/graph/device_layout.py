"""Graphs laid out for sweeps that sum over all states at once, with no scatter and no atomics.

Every sum of a sweep runs over the members of a group. Graphs are padded to the same numbers of
states, nodes and slots.
"""

from typing import NamedTuple

import numpy as np

from k2grad.ops.graph.nodes import find_nodes
from k2grad.ops.graph.topology import Topology
from k2grad.runtime.arrays import Array, ranges_of, splits_of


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
    nodes, count, states = find_nodes(arcs, sizes), len(sizes), int(sizes[:, 0].max(initial=2))
    graphs, num_nodes = np.arange(count).repeat(sizes[:, 1]), np.bincount(nodes.graphs, None, count)
    is_node = np.arange(num_nodes.max(initial=2)) < num_nodes[:, None]
    columns = np.zeros((count, nodes.num_slots.max(initial=0)), np.int64)
    columns[np.arange(columns.shape[1]) < nodes.num_slots[:, None]] = nodes.columns
    node_states = np.tile(np.arange(is_node.shape[1]) % states, (count, 1))
    node_states[is_node] = nodes.states - starts_of(sizes[:, 0])[nodes.graphs]
    node_slots = np.full(is_node.shape, columns.shape[1])
    node_slots[is_node] = nodes.slots % (columns.shape[1] + 1)
    sources, arc_nodes = arcs[:, 0].astype(np.int64), ranges_of(num_nodes)[nodes.entered]
    has_merges = len(nodes.states) > sizes[:, 0].sum()
    return Layout(
        np.maximum(sizes[:, 0] - 1, 1),  # a graph of under two states has no path
        columns,
        nodes.num_slots,
        sizes[:, 1],
        sources,
        arc_nodes,
        node_slots[graphs, arc_nodes],
        node_states,
        node_slots,
        _group(graphs, arc_nodes, is_node.shape),
        _group(graphs, sources, (count, states)),
        _group_nodes(node_slots < columns.shape[1], node_slots, columns.shape[1]),
        _group_nodes(is_node, node_states, states) if has_merges else None,
    )


def _group_nodes(chosen: Array, keys: Array, width: int) -> Groups:
    groups = _group(chosen.nonzero()[0], keys[chosen], (len(chosen), width))
    return groups._replace(members=np.flatnonzero(chosen)[groups.members])
