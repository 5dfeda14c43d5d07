"""Viterbi over a graph of tokens. A node has two scores: on its token, and at rest after it.

The scores are regrets: each frame's best is taken off, so they never rise.
"""

from typing import Any

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import inlined, int64, is_set, kernel

ON, AFTER = 0, 1
EPSILON = -1  # the column and rest of a node that takes no frame
uint64: Any = np.uint64


@inlined
def _greater(x: float, y: float) -> float:
    """One instruction, unlike `max`, which looks for NaN."""
    return x if x > y else y


@kernel
def count_needs(nodes: Array, sources: Array, lengths: Array, needs: Array) -> None:
    """The fewest frames from each node's token to the end. Those that may end come with 0."""
    for node in range(len(needs) - 1, 0, -1):
        for at in range(nodes[node].first, nodes[node + 1].first):
            source = sources[at]
            is_repeat = nodes[source].column == nodes[node].column and nodes[node].rest != EPSILON
            needs[source] = min(needs[source], needs[node] + lengths[node] + is_repeat)


@inlined
def _follow_epsilons(nodes: Array, sources: Array, epsilons: Array, low: int, row: Array) -> None:
    for node in epsilons:
        best = -np.inf
        for at in range(uint64(nodes[node].first), uint64(nodes[node + 1].first)):
            source = uint64(sources[at] - low)
            if source < uint64(len(row)):
                best = _greater(best, _greater(row[source, ON], row[source, AFTER]))
        row[node - low, AFTER] = best + nodes[node].score


@kernel
def sweep(
    stop: Array,
    nodes: Array,
    sources: Array,
    epsilons: Array,
    frames: Array,
    extras: Array,
    low: int,
    table: Array,
) -> None:
    """Fills row t + 1 of (rows, width, 2) from row t, round and round, for nodes from `low`.

    `extras` has two more columns for each frame, and then its best score. `epsilons` are the
    nodes in the table that take no frame.
    """
    classes = frames.shape[1]
    gains, own = np.empty(classes + 2), nodes[low:]
    _follow_epsilons(nodes, sources, epsilons, low, table[0])
    for t in range(len(frames)):
        if is_set(stop):
            return
        for column in range(classes + 2):
            score = frames[t, column] if column < classes else extras[t, column - classes]
            gains[column] = np.float64(score) - extras[t, 2]
        old, new = table[t % len(table)], table[(t + 1) % len(table)]
        # Unsigned indexes need no check for counting from the end.
        for i in range(uint64(len(old))):
            node, entering = own[i], -np.inf
            if node.column == EPSILON:
                new[i, ON] = -np.inf
                continue
            for at in range(uint64(node.first), uint64(own[i + uint64(1)].first)):
                source = uint64(sources[at] - low)
                if source < i:
                    may_skip_rest = own[source].column != node.column
                    on = old[source, ON] if may_skip_rest else -np.inf
                    entering = _greater(entering, _greater(on, old[source, AFTER]))
            on, after = old[i, ON], old[i, AFTER]
            new[i, ON] = _greater(on, entering + node.score) + gains[uint64(node.column)]
            new[i, AFTER] = _greater(on, after) + gains[uint64(node.rest)]
        _follow_epsilons(nodes, sources, epsilons, low, new)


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


@kernel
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
