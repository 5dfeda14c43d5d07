"""The exact best path of a graph of tokens, by the checkpointed search of `runtime/viterbi.py`."""

from collections.abc import Sequence

import numpy as np

from k2grad.ops.alignment import numba_kernels as kernels
from k2grad.ops.alignment.numba_kernels import AFTER, EPSILON, ON
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_one, stoppably
from k2grad.runtime.viterbi import Viterbi

START = 0
MOST_CELLS = 2**37
_FIRST_LIMIT, _NEVER = 200.0, 2**40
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


class Trellis(Viterbi):
    """A graph with its last nodes, of which an earlier one wins a tie.

    In distances, an epsilon counts as a frame for every `rate` of its cost, so that the limit on
    scores bounds a block's reach. Any rate gives the same path.
    """

    def __init__(self, graph: Graph, lasts: Sequence[int], rate: float = 1.0) -> None:
        self.nodes = np.array([*graph.nodes, (0, 0, len(graph.sources), 0.0)], _NODE)
        self._sources, self._lasts = np.array(graph.sources, np.int32), np.array(lasts, np.int64)
        followers = np.repeat(np.arange(len(graph.nodes)), np.diff(self.nodes["first"]))
        if ((self._sources < 0) | (self._sources >= followers)).any():
            raise ValueError("a node's sources must come before it")
        is_epsilon = self.nodes["column"] == EPSILON
        needs = self._count_needs(np.where(is_epsilon, -self.nodes["score"] / rate, 1))
        super().__init__(needs, rate if is_epsilon.any() else None)
        self.min_frames = int(self._count_needs(np.where(is_epsilon, _NEVER, 1))[START])

    def _count_needs(self, lengths: Array) -> Array:
        needs = np.full(len(self.nodes) - 1, _NEVER)
        needs[self._lasts] = 0
        kernels.count_needs(self.nodes, self._sources, lengths.astype(np.int64), needs)
        return needs

    def best_path(self, frames: Array, extras: Array) -> tuple[Array, Array] | None:
        """(T, C) and (T, 2) scores -> each frame's node, and whether it is at rest there.

        No extra is above its frame's best class. None means that every path has probability 0.
        """
        columns = np.r_[self.nodes["column"], self.nodes["rest"]]
        fits = EPSILON <= columns.min() <= columns.max() < frames.shape[1] + 2
        if extras.shape != (len(frames), 2) or not fits:
            raise ValueError("the frames do not fit the graph")
        if len(frames) * len(self._needs) > MOST_CELLS:
            raise ValueError(
                f"{len(frames)} frames times the transcript's {len(self._needs)} tokens is over "
                f"the limit of {MOST_CELLS}; align the recording in parts"
            )
        self._frames = np.require(frames, np.float32, ["C", "A", "W"])
        self._extras = np.column_stack([extras, self._frames.max(1)]).astype(np.float64)
        self._path = np.empty(len(frames), np.int64)
        ends = (2 * self._lasts[:, None] + [AFTER, ON]).ravel()
        if self.search(len(frames), 2 * START + AFTER, ends, _FIRST_LIMIT) == -np.inf:
            return None
        return self._path >> 1, self._path & 1 == AFTER

    def advance(self, block: slice, low: int, scores: Array) -> Array:
        after: Array = self._sweep(block, low, scores, 2)[(block.stop - block.start) % 2]
        return after

    def retrace(self, block: slice, low: int, scores: Array, state: int) -> int:
        table = self._sweep(block, low, scores, block.stop - block.start + 1)
        return kernels.trace(self.nodes, self._sources, low, table, state, self._path[block])

    def _sweep(self, block: slice, low: int, scores: Array, rows: int) -> Array:
        table, frames = np.empty((rows, *scores.shape)), self._frames[block]
        table[0], (first, end) = scores, self.nodes["first"][[low, low + len(scores)]]
        arcs = np.empty((3, len(scores) + end - first), kernels.ARC)
        gains = np.full(frames.shape[1] + 3, -np.inf)
        graph = self.nodes[low:], self._sources, low, arcs
        arguments = *graph, frames, self._extras[block], gains, table.reshape(rows, -1)
        run_one(stoppably, kernels.sweep, *arguments, work=len(frames) * scores.size)
        return table
