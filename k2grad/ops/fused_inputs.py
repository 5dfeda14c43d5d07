"""Checks the values of the fused operations' arguments, and hands them to the kernels' types."""

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.interface import Array, Targets
from k2grad.kernels.transfer import to_host
from k2grad.ops.checks import check_lengths

MAX_FRAMES = MAX_CLASSES = 2**24
MAX_CTC_CELLS = 2**36


def int64_array(values: Tensor) -> Array:
    return values.numpy().astype(np.int64, order="C")


def segments_of(name: str, spans: Tensor, shape: torch.Size) -> Array:
    """(S, 3) segments, from themselves or from (N,) lengths."""
    rows, frames, _ = shape
    if spans.dim() == 1:
        segments = np.zeros((rows, 3), np.int64)
        segments[:, 0], segments[:, 2] = np.arange(rows), spans.numpy()
        check_lengths(name, segments[:, 2], frames, "log_probs has {} frames")
        return segments
    segments = int64_array(spans)
    for i, (row, start, duration) in enumerate(segments.tolist()):
        if not 0 <= row < rows:
            raise ValueError(f"segment {i} is in row {row}, but log_probs has {rows} rows")
        if start < 0 or duration < 0 or start + duration > frames:
            raise ValueError(
                f"segment {i} has start {start} and duration {duration}, "
                f"but log_probs has {frames} frames"
            )
    return segments


def unchecked_targets(targets: Tensor, target_lengths: Tensor, blank: int) -> Targets:
    """Targets, padded (N, U) or concatenated, whose lengths are checked but not their tokens."""
    lengths = int64_array(target_lengths)
    check_lengths("target_lengths", lengths, targets.shape[-1], "targets has room for {} tokens")
    if targets.dim() == 2:
        starts = np.arange(len(lengths)) * targets.shape[1]
    else:
        starts = lengths.cumsum() - lengths
        if lengths.sum() != len(targets):
            raise ValueError(
                f"target_lengths add up to {lengths.sum()}, "
                f"but the concatenated targets have {len(targets)} tokens"
            )
    return Targets(int64_array(targets).reshape(-1), starts, lengths, blank)


def _check_tokens(targets: Targets, shape: torch.Size, num_classes: int) -> None:
    tokens, starts, lengths, blank = targets
    is_bad = (tokens < 0) | (tokens >= num_classes) | (tokens == blank)
    if len(shape) == 2:
        is_bad &= (np.arange(shape[1]) < lengths[:, None]).ravel()
    if not is_bad.any():
        return
    place = is_bad.argmax()
    row, token = np.count_nonzero(starts <= place) - 1, tokens[place]
    cause = (
        "which is the blank; targets must not contain it"
        if token == blank
        else f"but log_probs has {num_classes} classes (labels 0 to {num_classes - 1})"
    )
    raise ValueError(
        f"row {row} of targets has label {token} at position {place - starts[row]}, {cause}"
    )


def checked_ctc(
    shape: torch.Size, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Array, Targets]:
    """The segments and targets for log-probabilities of this shape, from tensors on any device."""
    targets, input_lengths, target_lengths = to_host(targets, input_lengths, target_lengths)
    segments = segments_of("input_lengths", input_lengths, shape)
    if not 0 <= blank < shape[2]:
        raise ValueError(f"blank is {blank}, but log_probs has {shape[2]} classes")
    spelled = unchecked_targets(targets, target_lengths, blank)
    _check_tokens(spelled, targets.shape, shape[2])
    if shape[1] * targets.shape[-1] > MAX_CTC_CELLS:
        _check_ctc_size(segments[:, 2].tolist(), spelled.lengths.tolist())
    return segments, spelled


def _check_ctc_size(durations: list[int], lengths: list[int]) -> None:
    for row, (frames, tokens) in enumerate(zip(durations, lengths, strict=True)):
        if frames * tokens > MAX_CTC_CELLS and tokens <= frames:
            raise ValueError(
                f"row {row} has {frames} frames and {tokens} tokens, and the limit on their "
                f"product is {MAX_CTC_CELLS}; split the audio"
            )
