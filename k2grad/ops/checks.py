"""Argument checks that several operations share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def as_integers(name: str, value: Tensor | Sequence[Any] | int) -> Tensor:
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


def check_lengths(name: str, lengths: Any, limit: int, what: str) -> None:
    values = lengths.tolist()
    if not values or (min(values) >= 0 and max(values) <= limit):
        return
    for row, length in enumerate(values):
        if not 0 <= length <= limit:
            cause = "it cannot be negative" if length < 0 else what.format(limit)
            raise ValueError(f"{name}[{row}] is {length} for row {row}, but {cause}")
