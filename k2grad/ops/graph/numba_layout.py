"""Graphs laid out for the fused sweeps, each as one run of int32.

A *node* is a state together with one label on the arcs that enter it. An emission is applied
once a node, not once an arc. In most speech graphs every state is one node.
"""

from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import helper, kernel

# Columns of the table that has a row for each graph. Equal graphs share a START.
START, STATES, NODES, SLOTS, ARCS, FIRST_ARC, MAX_LABEL = range(7)


class Graph(NamedTuple):
    """One graph's part of a layout. Slot len(columns) stands for the final label, -1."""

    columns: Array  # the distinct labels, in order
    node_splits: Array  # state -> its nodes; every state has at least one
    node_slots: Array
    in_splits: Array  # node -> its entering arcs
    in_sources: Array
    in_arcs: Array  # their numbers in the graph
    out_splits: Array  # state -> its leaving arcs, in the graph's order
    out_nodes: Array


@helper
def _stable_sort(items: Array, keys: Array, num_keys: int) -> Array:
    starts = np.zeros(num_keys + 1, np.int32)
    for item in items:
        starts[keys[item] + 1] += 1
    for key in range(num_keys):
        starts[key + 1] += starts[key]
    result = np.zeros(len(items), np.int32)
    for item in items:
        result[starts[keys[item]]] = item
        starts[keys[item]] += 1
    return result


@helper
def _append(layout: Array, end: int, values: Array) -> int:
    for i in range(len(values)):
        layout[end + i] = values[i]
    return end + len(values)


@helper
def _lay_out_graph(arcs: Array, row: Array, layout: Array) -> int:
    """Write one graph at row[START], and return where it ends."""
    num_states, num_arcs, end = row[STATES], len(arcs), row[START]
    slot_of = np.zeros(row[MAX_LABEL] + 2, np.int32)  # label -1 takes the last entry
    for arc in range(num_arcs):
        slot_of[arcs[arc, 2]] = 1
    for label in range(row[MAX_LABEL] + 1):
        if slot_of[label]:
            slot_of[label] = end - row[START]
            layout[end] = label
            end += 1
    slot_of[-1] = row[SLOTS] = end - row[START]

    order, slots = np.zeros(num_arcs, np.int32), np.zeros(num_arcs, np.int32)
    dests, out_splits = np.zeros(num_arcs, np.int32), np.zeros(num_states + 1, np.int32)
    for arc in range(num_arcs):
        order[arc], slots[arc], dests[arc] = arc, slot_of[arcs[arc, 2]], arcs[arc, 1]
        out_splits[arcs[arc, 0] + 1] += 1
    order = _stable_sort(_stable_sort(order, slots, row[SLOTS] + 1), dests, num_states)

    node_splits = np.zeros(num_states + 1, np.int32)
    node_slots = np.zeros(num_arcs + num_states, np.int32)
    in_splits = np.zeros(num_arcs + num_states + 1, np.int32)
    sources, out_nodes = np.zeros(num_arcs, np.int32), np.zeros(num_arcs, np.int32)
    nodes = i = 0
    for state in range(num_states):
        out_splits[state + 1] += out_splits[state]
        while nodes == node_splits[state] or (i < num_arcs and dests[order[i]] == state):
            entered = i < num_arcs and dests[order[i]] == state
            node_slots[nodes] = slots[order[i]] if entered else row[SLOTS]
            while (
                i < num_arcs and dests[order[i]] == state and slots[order[i]] == node_slots[nodes]
            ):
                sources[i], out_nodes[order[i]] = arcs[order[i], 0], nodes
                i += 1
            nodes += 1
            in_splits[nodes] = i
        node_splits[state + 1] = nodes
    row[NODES] = nodes
    node_slots, in_splits = node_slots[:nodes], in_splits[: nodes + 1]
    for part in (node_splits, node_slots, in_splits, sources, order, out_splits, out_nodes):
        end = _append(layout, end, part)
    return int(end)


@helper
def _same_arcs(arcs: Array, first: int, second: int, count: int) -> bool:
    for i in range(count):
        for field in range(3):
            if arcs[first + i, field] != arcs[second + i, field]:
                return False
    return True


@kernel
def _measure(arcs: Array, sizes: Array, table: Array, is_copy: Array) -> int:
    """Begin the table, mark the graphs that equal the one before, and bound the layout's size."""
    bound = 0
    for graph in range(len(table)):
        row, before = table[graph], table[graph - 1]
        row[STATES], row[ARCS] = sizes[graph, 0], sizes[graph, 1]
        row[FIRST_ARC] = before[FIRST_ARC] + before[ARCS] if graph else 0
        if graph and row[STATES] == before[STATES] and row[ARCS] == before[ARCS]:
            is_copy[graph] = _same_arcs(arcs, row[FIRST_ARC], before[FIRST_ARC], row[ARCS])
        if not is_copy[graph]:
            bound += 6 * row[ARCS] + 5 * row[STATES] + 3
    return bound


@kernel
def _fill(arcs: Array, is_copy: Array, table: Array, layout: Array) -> int:
    end = 0
    for graph in range(len(table)):
        row = table[graph]
        if is_copy[graph]:
            for column in (START, NODES, SLOTS, MAX_LABEL):
                row[column] = table[graph - 1, column]
            continue
        own = arcs[row[FIRST_ARC] : row[FIRST_ARC] + row[ARCS]]
        row[MAX_LABEL] = -1
        for arc in range(len(own)):
            row[MAX_LABEL] = max(row[MAX_LABEL], own[arc, 2])
        row[START] = end
        end = _lay_out_graph(own, row, layout)
    return end


def lay_out(arcs: Array, sizes: Array) -> tuple[Array, Array]:
    """The layout of valid graphs, and its table."""
    table, is_copy = np.zeros((len(sizes), MAX_LABEL + 1), np.int64), np.zeros(len(sizes), np.bool_)
    layout = np.zeros(_measure(arcs, sizes, table, is_copy), np.int32)
    return layout[: _fill(arcs, is_copy, table, layout)], table
