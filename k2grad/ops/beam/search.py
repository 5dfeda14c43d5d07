"""One utterance's search, which takes its frames in any number of calls."""

from typing import NamedTuple

import numpy as np

from k2grad.ops.beam import numba_kernels as kernels
from k2grad.ops.beam.layout import HYPOTHESIS, NO_WORD, STEP, Network, Workspace
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_one, stoppably

MOST_STATES = 10_000
_MOST_FRAMES = 2**31 - 1


class Path(NamedTuple):
    steps: Array  # those that are not settled
    closed: int  # the word after the last step
    score: float
    lm_score: float


class Search:
    def __init__(self, network: Network, beam: float, keep: int = 1) -> None:
        most = MOST_STATES * min(keep, 10) + keep
        self._work = Workspace.allocate(most, len(network.pieces), beam, keep)
        self._network, self._live, self._steps = network, self._work.live, np.empty(4 * most, STEP)
        self._time, self._count, self._used = 0, 1, 0
        self._live[0] = 0
        first = self._live[:1]
        first["history"], first["token"] = network.start, network.blank
        first["step"], first["closed"] = -1, NO_WORD

    def advance(self, frames: Array) -> Array:
        """(T, C) log-probabilities -> the steps on which all hypotheses have come to agree.

        Those are given once and forgotten, so a long utterance costs no more a frame than a short.
        """
        frames = np.require(frames, np.float32, ["C", "A", "W"])
        if frames.ndim != 2 or frames.shape[1] != len(self._network.pieces):
            raise ValueError(f"frames of shape {frames.shape} do not fit the tokens")
        if not np.isfinite(frames.max(1)).all():
            raise ValueError("a frame has NaN, +inf or no finite score")
        if self._time + len(frames) > _MOST_FRAMES:
            raise ValueError(f"an utterance can have at most {_MOST_FRAMES} frames")
        settled: list[Array] = []
        # The kernel returns between frames, so only a long frame is worth a thread's waking.
        run_one(self._advance, frames, settled, work=len(self._live) * frames.shape[1])
        return join_steps([np.empty(0, STEP), *settled])

    def _advance(self, frames: Array, settled: list[Array]) -> None:
        while len(frames):
            arguments = self._network, self._work, frames, self._count, self._steps, self._used
            done, count, used = stoppably(kernels.advance, *arguments)
            frames, self._time, self._count = frames[done:], self._time + done, count
            live, steps, agreed = self._live[:count], self._steps[:used], np.empty(used, STEP)
            self._used, moved = kernels.settle(live, steps, np.zeros(used, np.int32), agreed)
            if 2 * self._used > len(self._steps):
                self._steps = join_steps([self._steps, self._steps])
            settled.append(join_steps([agreed[:moved]]))

    def leader(self) -> Path:
        """The best hypothesis so far. Its last word is closed only if it can be."""
        ended = self._best_of(self._live[:1], 1) if self._count else self.best()  # which raises
        return ended[0] if ended else self._path(self._live[0])._replace(closed=NO_WORD)

    def best(self) -> list[Path]:
        """The best distinct word sequences within the beam, were the utterance to end here."""
        if paths := self._best_of(self._live[: self._count], self._work.keep):
            return paths
        raise ValueError(f"the search found no path through the words in its {self._time} frames")

    def _best_of(self, live: Array, most: int) -> list[Path]:
        ended = np.empty(len(live), HYPOTHESIS)
        while (count := kernels.finish(self._network, live, ended)) > len(ended):
            ended = np.empty(count, HYPOTHESIS)
        scores, paths = ended["score"][:count], dict[int, Path]()
        order = np.argsort(-scores, kind="stable")
        for i in order:
            if len(paths) == most or scores[i] < scores[order[0]] - self._work.beam:
                break
            if (sentence := int(ended[i]["sentence"])) not in paths:
                paths[sentence] = self._path(ended[i])
        return list(paths.values())

    def _path(self, hypothesis: Array) -> Path:
        path = np.empty(self._used, STEP)
        start = kernels.trace(self._steps, int(hypothesis["step"]), path)
        scores = float(hypothesis["score"]), float(hypothesis["lm_score"])
        return Path(join_steps([path[start:]]), int(hypothesis["closed"]), *scores)


def join_steps(parts: list[Array]) -> Array:
    """As bytes, since NumPy takes long to compare the types of records, and to copy them."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(STEP)
