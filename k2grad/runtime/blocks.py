"""Runs a pair of sweeps over blocks of steps, so that their history stays within a budget."""

import math
from typing import Protocol

import torch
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


def block_length(count: int, steps: int, row_bytes: int, gathers: bool, directions: int) -> int:
    """The steps to keep at once. Raises if one segment would pass the limit on memory."""
    block = (HISTORY_BYTES if gathers else HISTORY_BYTES // 8) // (directions * count * row_bytes)
    if 0 < steps <= block:
        return steps
    block = max(min(steps, max(block, math.isqrt(steps) if gathers else 8)), 1)
    needed = (directions * (block + 1) + gathers * -(-steps // block)) * row_bytes
    if needed > MAX_SCRATCH_BYTES:
        raise ValueError(
            f"a graph of this size over so many frames needs {needed / 2**30:.0f} GiB a row, "
            f"and the limit is {MAX_SCRATCH_BYTES >> 30} GiB; split the audio, "
            "or use intersect_dense_pruned"
        )
    return block


def sweep_in_blocks(
    sweeps: Sweeps,
    like: Tensor,
    dtype: torch.dtype,
    count: int,
    steps: int,
    width: int,
    gathers: bool,
    log_semiring: bool,
) -> Tensor:
    """Where all steps do not fit, keep each block's first row and compute the rest again.

    Returns the history of the `count` segments, which is on the device of `like`.
    """
    directions = 2 if gathers and log_semiring else 1
    block = block_length(
        count, steps, width * (8 if dtype is torch.float64 else 4), gathers, directions
    )
    history = like.new_empty(directions, count, block + 1, width, dtype=dtype)
    if steps <= block:
        sweeps.run(history, 0, steps)
        if gathers:
            sweeps.gather(history, 0, steps)
        return history
    begins, checkpoints = range(0, steps, block), []
    for begin in begins[:-1]:
        if gathers:
            checkpoints.append(history[0, :, 0].clone())
        sweeps.run(history[:1], begin, begin + block)
        history[0, :, 0] = history[0, :, block]
    sweeps.run(history, begins[-1], steps)
    if not gathers:
        return history
    sweeps.gather(history, begins[-1], steps)
    for begin in reversed(begins[:-1]):
        history[0, :, 0] = checkpoints.pop()
        history[1:, :, block] = history[1:, :, 0]
        sweeps.run(history, begin, begin + block)
        sweeps.gather(history, begin, begin + block)
    return history
