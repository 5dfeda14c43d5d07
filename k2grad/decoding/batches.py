"""Checks a batch of log-probabilities, and shares its rows among the threads."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import Integers, check_floats, check_lengths, one_per_row
from k2grad.runtime.numba.threads import run_jobs
from k2grad.runtime.scores import LOWEST

Scores: TypeAlias = Tensor | Array
"""A tensor on any device, or a NumPy array, of log-probabilities, logits or probabilities."""
_Result = TypeVar("_Result")
_STEPS_A_FRAME = 1000  # about, in a search


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}")


def _as_tensor(scores: Any) -> Any:
    # torch takes no array that is read-only or reversed.
    is_array = isinstance(scores, np.ndarray)
    return torch.from_numpy(np.require(scores, None, ["C", "W"])) if is_array else scores


def normalized(scores: Scores, num_tokens: int) -> Array:
    """(T, C) log-probabilities, logits or probabilities -> float32 log-probabilities."""
    values = _as_tensor(scores)
    check_floats("log_probs", values, 2, "(frames, tokens)")
    if values.shape[1] != num_tokens:
        hint = "is this the right token set?"
        if values.shape[1] == num_tokens + 1:
            hint = f"if the last column is a blank with no name, give {num_tokens} as the blank"
        raise ValueError(
            f"it has shape {tuple(values.shape)}, but (frames, {num_tokens}) is needed for "
            f"{num_tokens} tokens; {hint}"
        )
    values = values.detach().to("cpu", torch.float32).contiguous()
    given = values.numpy()
    if given.min(initial=0) >= 0 and (abs(given.sum(1) - 1) < 0.02).all():
        values = values.log()
    frames: Array = values.log_softmax(1).numpy()
    for frame in np.flatnonzero(~np.isfinite(frames.max(1))):
        raise ValueError(f"frame {frame} has NaN, +inf or no finite score")
    frames[frames < LOWEST] = -np.inf
    return frames


def rows_of(log_probs: Scores | Sequence[Scores], lengths: Integers | None) -> list[Tensor]:
    """Each (T, C), without its padding."""
    batch = _as_tensor(log_probs)
    if isinstance(batch, Tensor):
        check_floats("log_probs", batch, 3, "(N, T, C), or be a list of (T, C)")
    rows = [_as_tensor(row) for row in batch]
    for row in rows:
        check_floats("each of log_probs", row, 2, "(T, C)")
    if lengths is None:
        return rows
    sizes = one_per_row("lengths", lengths, len(rows)).tolist()
    for i in (i for i, row in enumerate(rows) if not 0 <= sizes[i] <= len(row)):
        check_lengths("lengths", [0] * i + sizes[i : i + 1], len(rows[i]), "it has {} frames")
    return [row[:size] for row, size in zip(rows, sizes, strict=True)]


def in_threads(work: Callable[[int], _Result], sizes: Sequence[int]) -> list[_Result]:
    """`work(i)` for each row, of `sizes[i]` frames. The longest start first."""
    results: dict[int, _Result] = {}
    longest_first = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    run_jobs(lambda i: results.update({i: work(i)}), longest_first, _STEPS_A_FRAME * sum(sizes))
    return [results[i] for i in range(len(sizes))]


def for_each_row(work: Callable[[int], _Result], rows: Sequence[Tensor]) -> list[_Result]:
    """In threads. In a batch of several, an error names its row."""

    def attempt(i: int) -> _Result:
        try:
            return work(i)
        except ValueError as error:
            raise ValueError(f"row {i}: {error}" if len(rows) > 1 else str(error)) from None

    return in_threads(attempt, [len(row) for row in rows])
