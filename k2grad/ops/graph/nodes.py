"""Finds graphs' nodes and slots, for every layout.

A *node* is a state together with one label on the arcs that enter it. An emission is applied once
a node, not once an arc. In most speech graphs every state is one node. A *slot* is one of a graph's
distinct labels.
"""

from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array, splits_of


class Nodes(NamedTuple):
    """States and nodes are numbered through all the graphs. Each state has at least one node."""

    sources: Array  # (arcs,): a state
    entered: Array  # (arcs,): a node
    states: Array  # (nodes,), in order
    graphs: Array  # (nodes,)
    slots: Array  # (nodes,): among the graph's own, or -1 for the final label
    columns: Array  # each graph's labels in order, graph after graph
    num_slots: Array  # (graphs,)


def find_nodes(arcs: Array, sizes: Array) -> Nodes:
    """`sizes` has each graph's numbers of states and of arcs."""
    splits = splits_of(sizes[:, 0])
    firsts, labels = splits[:-1].repeat(sizes[:, 1]), arcs[:, 2].astype(np.int64)
    sources, entered, span = firsts + arcs[:, 0], firsts + arcs[:, 1], labels.max(initial=0) + 2
    states, node_labels = np.arange(splits[-1]), np.full(splits[-1], -1)
    node_labels[entered] = labels
    if (node_labels[entered] != labels).any():
        keys = np.concatenate([entered * span + labels, states * span + node_labels]) + 1
        keys, entered = np.unique(keys, return_inverse=True)
        entered, states, node_labels = entered[: len(arcs)], keys // span, keys % span - 1

    graphs, emits = np.arange(len(sizes)).repeat(sizes[:, 0])[states], node_labels >= 0
    keys, numbers = np.unique((graphs * span + node_labels)[emits], return_inverse=True)
    num_slots, slots = np.bincount(keys // span, minlength=len(sizes)), np.full(len(states), -1)
    slots[emits] = numbers - splits_of(num_slots)[graphs[emits]]
    return Nodes(sources, entered, states, graphs, slots, keys % span, num_slots)
