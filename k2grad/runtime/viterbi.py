"""An exact best path, in memory that grows far more slowly than frames times nodes.

The forward pass keeps one row of scores in `BLOCK` frames. A path moves only so far in a block, so
tracing back through one recomputes only the nodes within that reach. See Grice, Hughey and Speck,
1997, "Reduced Space Sequence Alignment".

Where scores never rise, a pass can also drop the nodes that fall below a limit. A path that ends
better than all that was dropped is the best there is. If not, the limit is raised.
"""

import abc
import math
from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array

BLOCK = 1024


class Checkpoint(NamedTuple):
    low: int
    scores: Array  # (width, 2), for the nodes from `low`

    def window(self, low: int, high: int) -> Array:
        """A copy of those nodes' scores. `low` is not below this row's."""
        scores, own = np.full((high - low, 2), -np.inf), self.scores[low - self.low :][: high - low]
        scores[: len(own)] = own
        return scores


class Viterbi(abc.ABC):
    """A search of nodes in topological order. Each has two states, 2 * node and 2 * node + 1.

    `needs` is each node's distance from the end, in frames. With a `rate`, a path can also go any
    distance in no time, at that cost for each frame of it.
    """

    def __init__(self, needs: Array, rate: float | None = None) -> None:
        self._needs, self._rate = needs, rate

    @abc.abstractmethod
    def advance(self, block: slice, low: int, scores: Array) -> Array:
        """The (width, 2) scores of the nodes from `low`, before those frames -> after them."""

    @abc.abstractmethod
    def retrace(self, block: slice, low: int, scores: Array, state: int) -> int:
        """Writes down the block's path, given its last state. Returns the one before its first."""

    def search(self, num_frames: int, start: int, ends: Array, limit: float | None = None) -> float:
        """Retraces the best path from a state of node 0 to one of `ends`, and returns its score.

        Of ends that tie, the first wins. Give a first `limit` only if scores never rise.
        """
        can_rise, limit = limit is None, limit or math.inf
        while True:
            rows, (low, last), dropped = self._forward(num_frames, start, limit)
            finals = np.append(last, -np.inf)[np.clip(ends - 2 * low, -1, last.size)]
            if (best := float(finals.max())) > -np.inf and best >= dropped:
                break
            if dropped == -np.inf:
                return -np.inf
            # At the rate so far, and a little more.
            expected = 1.25 * limit * num_frames / (BLOCK * max(len(rows), 1))
            limit = max(min(expected, 16 * limit), 2 * limit, -dropped)
            cells = BLOCK * sum(len(row.scores) for row in rows)
            if 16 * cells > num_frames * len(self._needs):
                limit = math.inf  # more such passes would cost as much as dropping nothing
            del rows

        state, score = int(ends[finals.argmax()]), best
        for index in reversed(range(len(rows))):
            row, node = rows[index], state >> 1
            # The path began the block within reach of where it ends it, and with no lower score.
            needs, spare = (
                self._needs[row.low :][: len(row.scores)],
                np.maximum(*row.scores.T) - score,
            )
            is_near = needs <= self._needs[node] + self._reach(BLOCK, spare)
            low = row.low + int((is_near & (can_rise | (spare >= 0))).argmax())
            block = slice(index * BLOCK, min((index + 1) * BLOCK, num_frames))
            state = self.retrace(block, low, row.window(low, node + 1), state)
            score = row.scores.ravel()[state - 2 * row.low]
        return best

    def _forward(
        self, num_frames: int, start: int, limit: float
    ) -> tuple[list[Checkpoint], Checkpoint, float]:
        """The row before each block, the last row, and the best score that was dropped."""
        row = Checkpoint(0, np.where(np.array([[0, 1]]) == start, 0.0, -np.inf))
        rows, dropped = list[Checkpoint](), -np.inf
        # A window holds all that its frames can reach, so dropping more often keeps it narrow.
        step = BLOCK if limit == math.inf else BLOCK // math.gcd(BLOCK, 4)
        for begin in range(0, num_frames, step):
            needs = self._needs[row.low :][: len(row.scores)]
            can_end = (needs <= num_frames - begin + 1) | bool(self._rate)
            best = np.where(can_end, np.maximum(*row.scores.T), -np.inf)
            kept = np.flatnonzero((best >= -limit) & (best > -np.inf))
            dropped = max(dropped, best[best < -limit].max(initial=-np.inf))
            if not len(kept):
                return rows, Checkpoint(0, np.empty((0, 2))), dropped
            row = Checkpoint(row.low + int(kept[0]), row.scores[kept[0] : kept[-1] + 1].copy())
            rows += [row] * (begin % BLOCK == 0)
            nearest = (needs[kept] - self._reach(step, best[kept] + limit)).min()
            high = int(np.flatnonzero(self._needs >= nearest)[-1]) + 1
            if self._rate and high < len(self._needs):
                dropped = max(dropped, -limit)
            block = slice(begin, min(begin + step, num_frames))
            row = Checkpoint(row.low, self.advance(block, row.low, row.window(row.low, high)))
        return rows, row, dropped

    def _reach(self, frames: int, spare: Array) -> Array | int:
        """How far a path can go in so many frames, with so much score to spend."""
        return frames + 1 + (spare / self._rate if self._rate else 0)
