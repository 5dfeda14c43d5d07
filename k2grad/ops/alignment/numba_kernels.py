"""Viterbi over a graph of tokens. A node has two scores: on its token, and at rest after it.

Each frame's best score is taken off its others, so that a path's score never rises.
"""

from typing import Any

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, int64, is_set

ON, AFTER = 0, 1
EPSILON = -1  # the column and rest of a node that takes no frame
# Its two source states are one where a rest must come between. Unsigned indexes need no check for
# counting from the end. Columns are 1 higher here, and 0 is an epsilon's.
_INDEXES = ("on", "after", "dest", "column", "rest")
ARC = np.dtype([*((name, np.uint32) for name in _INDEXES), ("score", np.float32)])


@inlined
def _greater(x: float, y: float) -> float:
    """One instruction, unlike `max`, which looks for NaN."""
    return x if x > y else y


@borrowing_kernel
def count_needs(nodes: Array, sources: Array, lengths: Array, needs: Array) -> None:
    """The fewest frames from each node's token to the end. Those that may end come with 0."""
    for node in range(len(needs) - 1, 0, -1):
        for at in range(nodes[node].first, nodes[node + 1].first):
            source = sources[at]
            is_repeat = nodes[source].column == nodes[node].column and nodes[node].rest != EPSILON
            needs[source] = min(needs[source], needs[node] + lengths[node] + is_repeat)


@borrowing
def _sort_arcs(nodes: Array, sources: Array, low: int, arcs: Array, row: Array) -> tuple[int, int]:
    """Fills (3, room) with an arc into each node, their other arcs, and the arcs into epsilons.

    Returns the counts of the last two. The nodes are those of the row, which start at `low`.
    """
    others = epsilons = 0
    for i in range(len(row) // 2):
        node, own = nodes[i], arcs[0, i]
        own.on, own.after, own.score = 0, 0, -np.inf
        own.column, own.rest = node.column + 1, node.rest + 1
        if node.column == EPSILON:
            row[2 * i + AFTER] = -np.inf  # since it may have come from below `low`
        for at in range(node.first, nodes[i + 1].first):
            source = sources[at] - low
            if source < 0:
                continue
            arc = own
            if node.column == EPSILON:
                arc, epsilons = arcs[2, epsilons], epsilons + 1
            elif own.score > -np.inf:
                arc, others = arcs[1, others], others + 1
            arc.after, arc.dest = 2 * source + AFTER, 2 * i + (node.column == EPSILON)
            arc.on = arc.after - (nodes[source].column != node.column)
            arc.column, arc.score = own.column, node.score
    return others, epsilons


@inlined
def _along(arc: Any, row: Array) -> float:
    return float(_greater(row[arc.on], row[arc.after]) + arc.score)


@borrowing_kernel
def sweep(
    stop: Array,
    nodes: Array,
    sources: Array,
    low: int,
    arcs: Array,
    frames: Array,
    extras: Array,
    gains: Array,
    table: Array,
) -> None:
    """Fills row t + 1 of (rows, states) from row t, round and round. `nodes` start at `low`.

    `extras` has two more columns for each frame, and then its best score. The loops are flat,
    since one over each node's few arcs would be mispredicted.
    """
    classes = frames.shape[1]
    others, epsilons = _sort_arcs(nodes, sources, low, arcs, table[0])
    for t in range(len(frames) + 1):
        old, new = table[t % len(table)], table[(t + 1) % len(table)]
        for i in range(epsilons):
            arc = arcs[2, i]
            old[arc.dest] = _greater(old[arc.dest], _along(arc, old))
        if t == len(frames) or is_set(stop):
            return
        for column in range(classes + 2):
            score = frames[t, column] if column < classes else extras[t, column - classes]
            gains[column + 1] = np.float64(score) - extras[t, 2]
        for i in range(len(old) // 2):
            arc, on, after = arcs[0, i], old[2 * i + ON], old[2 * i + AFTER]
            new[2 * i + ON] = _greater(on, _along(arc, old)) + gains[arc.column]
            new[2 * i + AFTER] = _greater(on, after) + gains[arc.rest]
        for i in range(others):
            arc = arcs[1, i]
            new[arc.dest] = _greater(new[arc.dest], _along(arc, old) + gains[arc.column])


@inlined
def _entered_from(
    nodes: Array, sources: Array, low: int, row: Array, state: int, best: float
) -> int:
    """The best state of a source, unless none beats `best`."""
    node = nodes[state >> 1]
    for at in range(node.first, nodes[(state >> 1) + 1].first):
        source = int64(sources[at])
        for side in range(AFTER, ON - 1, -1):
            is_allowed = side == AFTER or nodes[source].column != node.column
            if source >= low and is_allowed and row[source - low, side] + node.score > best:
                best, state = row[source - low, side] + node.score, 2 * source + side
    return state


@borrowing_kernel
def trace(nodes: Array, sources: Array, low: int, table: Array, state: int, path: Array) -> int:
    """From the state on the last frame, which is 2 * node + side, to that before the first.

    Ties go as in `forced_align`: to the state itself, then to a rest.
    """
    for t in range(len(path), -1, -1):
        while nodes[state >> 1].column == EPSILON:
            state = _entered_from(nodes, sources, low, table[t], state, -np.inf)
        if t:
            path[t - 1], staying = state, table[t - 1, (state >> 1) - low]
            if state & 1 == AFTER:
                state -= staying[ON] > staying[AFTER]
            else:
                state = _entered_from(nodes, sources, low, table[t - 1], state, staying[ON])
    return state
