"""Targets and lengths: their checks, and the form in which the kernels take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from k2grad.runtime.arrays import Array, row_of, splits_of
from k2grad.runtime.checks import (
    KERNEL_TYPES,
    Integers,
    as_int,
    as_integers,
    check_lengths,
    check_spans,
    kernel_input,
    one_per_row,
    segments_from,
)
from k2grad.runtime.devices import to_host
from k2grad.runtime.versions import is_compiling, is_transformed

MAX_CTC_CELLS = 2**36


class Targets(NamedTuple):
    """Segment i spells tokens[starts[i] : starts[i] + lengths[i]]. All arrays are int64."""

    tokens: Array
    starts: Array
    lengths: Array
    blank: int


class CtcSums(NamedTuple):
    totals: Tensor  # (S,), in the device's widest float
    posteriors: Tensor
    columns: Tensor
    segments: Tensor


class Call(NamedTuple):
    """A loss's checked arguments. The first five are from `fetch_ctc`, and may be the caller's."""

    tokens: Array
    durations: Array
    sizes: Array
    steps: int
    longest: int
    blank: int
    kind: str
    zero_infinity: bool


def checked_targets(targets: Integers, rows: int) -> Tensor:
    tokens = as_integers("targets", targets)
    if len(shape := tokens.shape) != 1 and (len(shape) != 2 or shape[0] != rows):
        raise ValueError(
            f"targets must have shape ({rows}, U) or be concatenated in 1-D, "
            f"but has shape {tuple(tokens.shape)}"
        )
    return tokens


def ctc_arguments(
    rows: int, targets: Integers, input_lengths: Integers, target_lengths: Integers, blank: int
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The same four, with their types and shapes checked but not yet their values."""
    return (
        checked_targets(targets, rows),
        one_per_row("input_lengths", input_lengths, rows),
        one_per_row("target_lengths", target_lengths, rows),
        as_int("blank", blank),
    )


def check_sizes(tokens: Array, sizes: Array) -> int:
    """Whether the lengths fit targets that are padded (N, U) or concatenated. Returns the most."""
    room, lengths = tokens.shape[-1], sizes.tolist()
    longest = check_lengths("target_lengths", lengths, room, "targets has room for {} tokens")
    if tokens.ndim == 1 and sum(lengths) != room:
        raise ValueError(
            f"target_lengths add up to {sum(lengths)}, "
            f"but the concatenated targets have {room} tokens"
        )
    return longest


def targets_from(tokens: Array, sizes: Array, blank: int) -> Targets:
    sizes, room = sizes.astype(np.int64), tokens.shape[-1]
    starts = np.arange(len(sizes)) * room if tokens.ndim == 2 else splits_of(sizes)[:-1]
    return Targets(tokens.astype(np.int64, order="C").ravel(), starts, sizes, blank)


def _check_tokens(tokens: Array, sizes: Array, blank: int, num_classes: int) -> None:
    low, high = tokens.item(tokens.argmin()), tokens.item(tokens.argmax())
    if low < 0 or high >= num_classes:
        is_bad = (tokens < 0) | (tokens >= num_classes) | (tokens == blank)
    elif low <= blank <= high:
        is_bad = tokens == blank
    else:
        return
    firsts = is_bad.argmax(-1)
    if tokens.ndim == 2:  # padding may hold anything
        is_faulty = np.logical_or(firsts, is_bad[:, 0]) & (firsts < sizes)
        if not is_faulty[row := is_faulty.argmax()]:
            return
        position, token = firsts[row], tokens[row, firsts[row]]
    else:
        if not is_bad[firsts]:
            return
        row = row_of(firsts, sizes)
        position, token = firsts - splits_of(sizes)[row], tokens[firsts]
    cause = (
        "which is the blank; targets must not contain it"
        if token == blank
        else f"but log_probs has {num_classes} classes (labels 0 to {num_classes - 1})"
    )
    raise ValueError(f"row {row} of targets has label {token} at position {position}, {cause}")


def fetch_ctc(
    shape: Sequence[int], arguments: Sequence[Any], name: str = "input_lengths"
) -> tuple[Array, Array, Array, int, int]:
    """Checks what `ctc_arguments` returns against (N, T, C) log-probs, after one wait.

    Returns its three tensors as arrays, and then the most frames and the most tokens of a row.
    """
    (tokens, spans, sizes), blank = map(Tensor.numpy, to_host(*arguments[:3])), arguments[3]
    frames, classes = check_spans(name, spans, shape), shape[2]
    if not 0 <= blank < classes:
        raise ValueError(f"blank is {blank}, but log_probs has {classes} classes")
    if longest := check_sizes(tokens, sizes):
        _check_tokens(tokens, sizes, blank, classes)
    if frames * longest > MAX_CTC_CELLS:
        _check_ctc_size(segments_from(spans)[:, 2].tolist(), sizes.tolist())
    return tokens, spans, sizes, frames, longest


def ctc_input(log_probs: Tensor, time_axis: int, arguments: tuple[Any, ...]) -> Tensor:
    """`kernel_input`, which must not widen a half type for a row that is past the limit."""
    if log_probs.dtype not in KERNEL_TYPES and not (is_compiling() or is_transformed()):
        shape = log_probs.transpose(1, time_axis).shape
        if shape[1] * arguments[0].shape[-1] > MAX_CTC_CELLS:
            fetch_ctc(shape, arguments)
    return kernel_input(log_probs, time_axis)


def _check_ctc_size(durations: list[int], lengths: list[int]) -> None:
    for row, (frames, tokens) in enumerate(zip(durations, lengths, strict=True)):
        if frames * tokens > MAX_CTC_CELLS and tokens <= frames:
            raise ValueError(
                f"row {row} has {frames} frames and {tokens} tokens, and the limit on their "
                f"product is {MAX_CTC_CELLS}; split the audio"
            )
