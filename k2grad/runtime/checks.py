"""Argument checks that several operations share."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from k2grad.runtime.arrays import Array

Integers: TypeAlias = Tensor | Sequence[Any] | int
"""Integers in a tensor, an array, a list or a tuple, or one alone."""
MAX_FRAMES = MAX_CLASSES = 2**24
KERNEL_TYPES = (torch.float32, torch.float64)
INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: object, rank: int | None = None, shape: str = "") -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if rank is not None and value.dim() != rank:
        wanted = f"have shape {shape}" if shape else f"be {rank}-D"
        raise ValueError(f"{name} must {wanted}, but has shape {tuple(value.shape)}")


def check_floats(name: str, value: Tensor, rank: int | None = None, shape: str = "") -> None:
    check_tensor(name, value, rank, shape)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")


def check_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")


def as_int(name: str, value: Any) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def as_integers(name: str, value: Integers) -> Tensor:
    """An integer tensor, from one or from a list or an array."""
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value)  # which, unlike as_tensor, compiles for any values
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of integers: {error}") from None
    if value.dtype not in INTEGER_TYPES:
        if value.numel():
            raise TypeError(f"{name} must hold integers, not {value.dtype}")
        return value.long()
    return value


def check_lengths(name: str, lengths: list[int], limit: int, what: str) -> int:
    """Returns the longest."""
    ordered = sorted(lengths) or [0]  # quicker than min and max
    if ordered[0] < 0 or ordered[-1] > limit:
        for row, length in enumerate(lengths):
            if not 0 <= length <= limit:
                cause = "it cannot be negative" if length < 0 else what.format(limit)
                raise ValueError(f"{name}[{row}] is {length} for row {row}, but {cause}")
    return ordered[-1]


def check_limits(frames: int, classes: int) -> None:
    if frames > MAX_FRAMES or classes > MAX_CLASSES:
        raise ValueError(
            f"log_probs has {frames} frames and {classes} classes, "
            f"and the limits are {MAX_FRAMES} and {MAX_CLASSES}"
        )


def kernel_input(log_probs: Tensor, time_axis: int = 1) -> Tensor:
    """3-D floats in float32 or float64, if they are within the limits."""
    check_limits((shape := log_probs.shape)[time_axis], shape[2])
    return log_probs.resolve_neg() if log_probs.dtype in KERNEL_TYPES else log_probs.float()


def one_per_row(name: str, values: Integers, rows: int) -> Tensor:
    result = as_integers(name, values)
    if result.dim() != 1 or result.numel() != rows:
        raise ValueError(
            f"{name} must have shape ({rows},), an entry a row, but has {tuple(result.shape)}"
        )
    return result


def spans_of(log_probs: Tensor, lengths: Integers | None, segments: Integers | None) -> Tensor:
    """The frames to score: (N,) lengths or (S, 3) segments."""
    if segments is None:
        if lengths is None:
            return torch.full((log_probs.shape[0],), log_probs.shape[1])
        return one_per_row("lengths", lengths, log_probs.shape[0])
    if lengths is not None:
        raise ValueError("give lengths or segments, not both")
    spans = as_integers("segments", segments)
    if spans.dim() != 2 or spans.shape[1] != 3:
        raise ValueError(
            f"segments must have shape (S, 3), each (row, start, duration), "
            f"but has {tuple(spans.shape)}"
        )
    return spans


def check_spans(name: str, spans: Array, shape: Sequence[int]) -> int:
    """Whether (N,) lengths or (S, 3) segments lie within (N, T, C). Returns the most frames."""
    rows, frames, _ = shape
    if spans.ndim == 1:
        return check_lengths(name, spans.tolist(), frames, "log_probs has {} frames")
    for i, (row, start, duration) in enumerate(spans.tolist()):
        if not 0 <= row < rows:
            raise ValueError(f"segment {i} is in row {row}, but log_probs has {rows} rows")
        if start < 0 or duration < 0 or start + duration > frames:
            raise ValueError(
                f"segment {i} has start {start} and duration {duration}, "
                f"but log_probs has {frames} frames"
            )
    return int(spans[:, 2].max(initial=0))


def segments_from(spans: Array) -> Array:
    """(S, 3) int64 segments, from themselves or from (N,) lengths."""
    if spans.ndim == 2:
        return spans.astype(np.int64, order="C")
    segments = np.zeros((len(spans), 3), np.int64)
    segments[:, 0], segments[:, 2] = np.arange(len(spans)), spans
    return segments


def segments_of(name: str, spans: Tensor, shape: Sequence[int]) -> Array:
    check_spans(name, given := spans.numpy(), shape)
    return segments_from(given)


def check_score_count(scores: Tensor, num_arcs: int) -> None:
    """A tensor can be resized after it was assigned, and the kernels do not check bounds."""
    if scores.shape != (num_arcs,):
        raise ValueError(f"scores has shape {tuple(scores.shape)}, but there are {num_arcs} arcs")
