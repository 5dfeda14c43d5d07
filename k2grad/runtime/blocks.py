"""Runs a pair of sweeps over blocks of steps, so that their history stays within a budget."""

import math
from typing import Protocol

from torch import Tensor

from k2grad.runtime.frames import MAX_SCRATCH_BYTES

HISTORY_BYTES = 1 << 30


class Sweeps(Protocol):
    """A history is (directions, segments, steps + 1, width). Row i lies before step begin + i."""

    def run(self, history: Tensor, begin: int, end: int) -> None:
        """Fill history[0] onward from its first row, and any history[1] back from row end - begin.

        Each sweep sets its own starting row where a segment begins or ends.
        """

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        """Take the gradients or the path from a block. The blocks come last to first."""


def sweep_in_blocks(
    sweeps: Sweeps, totals: Tensor, steps: int, width: int, *, gathers: bool, log_semiring: bool
) -> None:
    """Where all steps do not fit, keep each block's first row and compute the rest again.

    The history takes its dtype, its device and its number of segments from `totals`.
    """
    directions = 2 if gathers and log_semiring else 1
    row_bytes = width * totals.element_size()
    budget = HISTORY_BYTES if gathers else HISTORY_BYTES // 8
    block = budget // (directions * totals.shape[0] * row_bytes)
    block = max(min(steps, max(block, math.isqrt(steps) if gathers else 8)), 1)
    begins = range(0, max(steps, 1), block)
    needed = (directions * (block + 1) + gathers * len(begins)) * row_bytes
    if needed > MAX_SCRATCH_BYTES:
        raise ValueError(
            f"a graph of this size over so many frames needs {needed / 2**30:.0f} GiB a row, "
            f"and the limit is {MAX_SCRATCH_BYTES >> 30} GiB; split the audio, "
            "or use intersect_dense_pruned"
        )
    shape = (directions, totals.shape[0], block + 1, width)
    history, checkpoints = totals.new_empty(shape), []
    for begin in begins[:-1]:
        if gathers:
            checkpoints.append(history[0, :, 0].clone())
        sweeps.run(history[:1], begin, begin + block)
        history[0, :, 0] = history[0, :, block]
    sweeps.run(history, begins[-1], steps)
    if not gathers:
        return
    sweeps.gather(history, begins[-1], steps)
    for begin in reversed(begins[:-1]):
        history[0, :, 0] = checkpoints.pop()
        history[1:, :, block] = history[1:, :, 0]
        sweeps.run(history, begin, begin + block)
        sweeps.gather(history, begin, begin + block)
