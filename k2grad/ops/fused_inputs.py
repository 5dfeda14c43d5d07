"""Checks the values of the fused operations' arguments, and hands them to the kernels' types."""

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cpu.ctc import find_bad_token
from k2grad.kernels.cpu.ctc_stencil import Targets
from k2grad.kernels.cpu.frames import Frames
from k2grad.kernels.cpu.jit import Array
from k2grad.ops.checks import check_lengths

MAX_FRAMES = MAX_CLASSES = 2**24
MAX_CTC_CELLS = 2**36


def int64_array(values: Tensor) -> Array:
    return values.numpy().astype(np.int64, order="C")


def frames_of(log_probs: Tensor, segments: Array) -> Frames:
    rows, frames, classes = log_probs.shape
    row, frame, column = log_probs.stride()
    span = (rows - 1) * row + (frames - 1) * frame + (classes - 1) * column + 1
    flat = log_probs.detach().as_strided((span if log_probs.numel() else 0,), (1,))
    return Frames(flat.numpy(), row, frame, column, segments)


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


def targets_of(
    targets: Tensor, target_lengths: Tensor, blank: int, segments: Array, num_classes: int
) -> Targets:
    if not 0 <= blank < num_classes:
        raise ValueError(f"blank is {blank}, but log_probs has {num_classes} classes")
    result = unchecked_targets(targets, target_lengths, blank)
    row, position = find_bad_token(result, num_classes)
    if row >= 0:
        token = result.tokens[result.starts[row] + position]
        cause = (
            "which is the blank; targets must not contain it"
            if token == blank
            else f"but log_probs has {num_classes} classes (labels 0 to {num_classes - 1})"
        )
        raise ValueError(f"row {row} of targets has label {token} at position {position}, {cause}")
    check_ctc_size(segments[:, 2].tolist(), result.lengths.tolist())
    return result


def check_ctc_size(durations: list[int], lengths: list[int]) -> None:
    for row, (frames, tokens) in enumerate(zip(durations, lengths, strict=True)):
        if frames * tokens > MAX_CTC_CELLS and tokens <= frames:
            raise ValueError(
                f"row {row} has {frames} frames and {tokens} tokens, and the limit on their "
                f"product is {MAX_CTC_CELLS}; split the audio"
            )
