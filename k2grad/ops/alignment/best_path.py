"""The exact best path of a token graph, in memory that grows far more slowly than its table.

A pass drops the nodes whose regret is over a limit, and keeps one row of scores in `_BLOCK`.
Regrets only grow, so a path that ends better than all that was dropped is the best there is.
Otherwise the pass runs again, with a higher limit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.ops.alignment import numba_kernels as kernels
from k2grad.ops.alignment.numba_kernels import AFTER, EPSILON, ON
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_jobs, stoppably

START = 0
MOST_CELLS = 2**37
_BLOCK, _FIRST_LIMIT, _NEVER = 1024, 200.0, 2**40
_NODE = np.dtype(
    [("column", np.int32), ("rest", np.int32), ("first", np.int32), ("score", np.float32)]
)


class Graph:
    """A node emits its column for a frame or more, and then its `rest` for any number of frames.

    Columns are the classes, and two more. Between equal columns there must be a rest. A node
    with EPSILON for both takes no frame.
    """

    def __init__(self, blank: int) -> None:
        self._blank = blank
        self.nodes: list[tuple[int, int, int, float]] = [(blank, blank, 0, 0.0)]
        self.sources: list[int] = []

    def add(
        self, sources: Sequence[int], column: int, rest: int | None = None, score: float = 0.0
    ) -> int:
        """A node that follows any of the sources, at a score of 0 or less."""
        self.nodes.append((column, self._blank if rest is None else rest, len(self.sources), score))
        self.sources += sources
        return len(self.nodes) - 1


class _Row(NamedTuple):
    low: int
    scores: Array  # (width, 2), for the nodes from `low`

    def within(self, low: int, high: int, rows: int) -> Array:
        """A table for `sweep` that starts from these scores. `low` is not below this row's."""
        table = np.empty((rows, high - low, 2))
        own = self.scores[low - self.low : high - self.low]
        table[0, : len(own)], table[0, len(own) :] = own, -np.inf
        return table


class Trellis:
    """A graph with its last nodes, of which an earlier one wins a tie.

    Epsilons let a path go any distance in one frame, but at a cost. So in distances each counts as
    a frame for every `rate` of its cost, and the limit on regrets bounds a block's reach. Any
    rate gives the same path.
    """

    def __init__(self, graph: Graph, lasts: Sequence[int], rate: float = 1.0) -> None:
        self.nodes = np.array([*graph.nodes, (0, 0, len(graph.sources), 0.0)], _NODE)
        self._sources, self._lasts = np.array(graph.sources, np.int32), np.array(lasts, np.int64)
        followers = np.repeat(np.arange(len(graph.nodes)), np.diff(self.nodes["first"]))
        if ((self._sources < 0) | (self._sources >= followers)).any():
            raise ValueError("a node's sources must come before it")
        is_epsilon = self.nodes["column"] == EPSILON
        self._epsilons, self._rate = np.flatnonzero(is_epsilon), rate
        self._needs = self._count_needs(np.where(is_epsilon, -self.nodes["score"] / rate, 1))
        self.min_frames = int(self._count_needs(np.where(is_epsilon, _NEVER, 1))[START])

    def _count_needs(self, lengths: Array) -> Array:
        needs = np.full(len(self.nodes) - 1, _NEVER)
        needs[self._lasts] = 0
        kernels.count_needs(self.nodes, self._sources, lengths.astype(np.int64), needs)
        return needs

    def _reach(self, spare: Array) -> Array:
        """How far a path can go in a block, with so much score to spend."""
        return _BLOCK + 1 + (spare / self._rate if len(self._epsilons) else np.zeros_like(spare))

    def best_path(self, frames: Array, extras: Array) -> tuple[Array, Array] | None:
        """(T, C) and (T, 2) scores -> each frame's node, and whether it is at rest there.

        No extra is above its frame's best class. None means that every path has probability 0.
        """
        columns = np.r_[self.nodes["column"], self.nodes["rest"]]
        if extras.shape != (len(frames), 2) or not EPSILON <= columns.min() <= columns.max() < (
            frames.shape[1] + 2
        ):
            raise ValueError("the frames do not fit the graph")
        if len(frames) * len(self._needs) > MOST_CELLS:
            raise ValueError(
                f"{len(frames)} frames times the transcript's {len(self._needs)} tokens is over "
                f"the limit of {MOST_CELLS}; align the recording in parts"
            )
        frames = np.require(frames, np.float32, ["C", "A", "W"])
        extras = np.column_stack([extras, frames.max(1)]).astype(np.float64)
        limit = _FIRST_LIMIT
        while True:
            rows, dropped = self._forward(frames, extras, limit)
            state, score = self._best_end(rows[-1])
            is_whole = len(rows) > math.ceil(len(frames) / _BLOCK)
            if is_whole and score > -np.inf and score >= dropped:
                path = self._backward(frames, extras, rows, state, score)
                return path >> 1, path & 1 == AFTER
            if dropped == -np.inf:
                return None
            # At the rate so far, and a little more.
            expected = 1.25 * limit * len(frames) / (_BLOCK * len(rows))
            limit = max(min(expected, 16 * limit), 2 * limit, -dropped)
            if 16 * sum(len(row.scores) for row in rows) * _BLOCK > len(frames) * len(self._needs):
                limit = math.inf  # more such passes would cost as much as dropping nothing
            del rows

    def _forward(self, frames: Array, extras: Array, limit: float) -> tuple[list[_Row], float]:
        """The row before each block and after the last, and the best score that was dropped."""
        rows, dropped = [_Row(START, np.array([[-np.inf, 0.0]]))], -np.inf
        for begin in range(0, len(frames), _BLOCK):
            low, scores = rows[-1]
            needs = self._needs[low : low + len(scores)]
            can_end = (needs <= len(frames) - begin + 1) | bool(len(self._epsilons))
            best = np.where(can_end, scores.max(1), -np.inf)
            kept = np.flatnonzero((best >= -limit) & (best > -np.inf))
            dropped = max(dropped, best[best < -limit].max(initial=-np.inf))
            if not len(kept):
                break
            rows[-1] = row = _Row(low + int(kept[0]), scores[kept[0] : kept[-1] + 1].copy())
            nearest = (needs[kept] - self._reach(best[kept] + limit)).min()
            high = int(np.flatnonzero(self._needs >= nearest)[-1]) + 1
            if len(self._epsilons) and high < len(self._needs):
                dropped = max(dropped, -limit)
            table, block = row.within(row.low, high, 2), slice(begin, begin + _BLOCK)
            self._sweep(frames[block], extras[block], row.low, table)
            rows.append(_Row(row.low, table[len(frames[block]) % 2]))
        return rows, dropped

    def _sweep(self, frames: Array, extras: Array, low: int, table: Array) -> None:
        own = slice(*np.searchsorted(self._epsilons, [low, low + table.shape[1]]))
        arguments = self.nodes, self._sources, self._epsilons[own], frames, extras, low, table
        run_jobs(lambda _: stoppably(kernels.sweep, *arguments), [0], len(frames) * table[0].size)

    def _best_end(self, row: _Row) -> tuple[int, float]:
        scores = np.full((len(self._needs), 2), -np.inf)
        scores[row.low : row.low + len(row.scores)] = row.scores
        states = np.column_stack([2 * self._lasts + AFTER, 2 * self._lasts + ON]).ravel()
        state = int(states[scores.ravel()[states].argmax()])
        return state, float(scores.ravel()[state])

    def _backward(
        self, frames: Array, extras: Array, rows: list[_Row], state: int, score: float
    ) -> Array:
        path = np.empty(len(frames), np.int64)
        for index in range(len(rows) - 2, -1, -1):
            row, block, node = rows[index], slice(index * _BLOCK, (index + 1) * _BLOCK), state >> 1
            # The path began the block within reach of where it ends it, and with no lower score.
            needs = self._needs[row.low : row.low + len(row.scores)]
            spare = row.scores.max(1) - score
            could_lead = (needs <= self._needs[node] + self._reach(spare)) & (spare >= 0)
            low = row.low + int(could_lead.argmax())
            table = row.within(low, node + 1, len(path[block]) + 1)
            self._sweep(frames[block], extras[block], low, table)
            state = kernels.trace(self.nodes, self._sources, low, table, state, path[block])
            score = table[0].ravel()[state - 2 * low]
        return path
