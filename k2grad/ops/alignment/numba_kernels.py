"""Viterbi over a graph of tokens. A node has two scores: on its token, and at rest after it.

The scores are regrets: each frame's best is taken off, so they never rise.
"""

from typing import Any

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import inlined, int64, is_set, kernel

ON, AFTER = 0, 1
uint64: Any = np.uint64


@inlined
def _greater(x: float, y: float) -> float:
    """One instruction, unlike `max`, which looks for NaN."""
    return x if x > y else y


@kernel
def count_needs(nodes: Array, sources: Array, needs: Array) -> None:
    """The fewest frames from each node's token to the end. Those that may end come with 0."""
    for node in range(len(needs) - 1, 0, -1):
        for at in range(nodes[node].first, nodes[node + 1].first):
            source = sources[at]
            frames = 1 + (nodes[source].column == nodes[node].column)
            needs[source] = min(needs[source], needs[node] + frames)


@kernel
def sweep(
    stop: Array, nodes: Array, sources: Array, frames: Array, extras: Array, low: int, table: Array
) -> None:
    """Fills row t + 1 of (rows, width, 2) from row t, round and round, for nodes from `low`.

    `extras` has two more columns for each frame, and then its best score.
    """
    classes = frames.shape[1]
    gains, own = np.empty(classes + 2), nodes[low:]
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
            for at in range(uint64(node.first), uint64(own[i + uint64(1)].first)):
                source = uint64(sources[at] - low)
                if source < i:
                    may_skip_rest = own[source].column != node.column
                    on = old[source, ON] if may_skip_rest else -np.inf
                    entering = _greater(entering, _greater(on, old[source, AFTER]))
            on, after = old[i, ON], old[i, AFTER]
            new[i, ON] = _greater(on, entering + node.score) + gains[uint64(node.column)]
            new[i, AFTER] = _greater(on, after) + gains[uint64(node.rest)]


@kernel
def trace(nodes: Array, sources: Array, low: int, table: Array, state: int, path: Array) -> int:
    """From the state on the last frame, which is 2 * node + side, to that before the first.

    Ties go as in `forced_align`: to the state itself, then to a rest.
    """
    for t in range(len(path) - 1, -1, -1):
        path[t] = state
        node, old = state >> 1, table[t]
        best = old[node - low, state & 1]
        if state & 1 == AFTER:
            state -= old[node - low, ON] > best
            continue
        for at in range(nodes[node].first, nodes[node + 1].first):
            source = int64(sources[at])
            for side in range(AFTER, ON - 1, -1):
                is_allowed = side == AFTER or nodes[source].column != nodes[node].column
                if (
                    source >= low
                    and is_allowed
                    and old[source - low, side] + nodes[node].score > best
                ):
                    best, state = old[source - low, side] + nodes[node].score, 2 * source + side
    return state
