"""Cuts segments out of log-probabilities, in the form that a DenseFsaVec holds."""

import math

import torch
from torch import Tensor

from k2grad.backend.arcs import row_ids, splits_from_sizes
from k2grad.backend.interface import Dense
from k2grad.ops.checks import as_int, check_floats
from k2grad.ops.fused import spans_of
from k2grad.ops.fused_inputs import segments_of
from k2grad.ops.index import gather


def make_dense(log_probs: Tensor, supervision_segments: Tensor, allow_truncate: int) -> Dense:
    """(N, T, C) of any float dtype and (S, 3) rows of (row, start, duration), in any order."""
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    if as_int("allow_truncate", allow_truncate) < 0:
        raise ValueError(f"allow_truncate cannot be negative, but is {allow_truncate}")
    if supervision_segments is None:
        raise TypeError("supervision_segments must be a tensor of shape (S, 3), not None")
    rows, num_frames, classes = log_probs.shape
    spans = spans_of(log_probs, None, supervision_segments).to(torch.int64, copy=True)
    excess = spans[:, 1] + spans[:, 2] - num_frames
    fits = (excess <= allow_truncate) & (spans[:, 1] <= num_frames)
    spans[:, 2] -= excess.clamp(min=0) * fits
    segments_of("supervision_segments", spans, log_probs.shape)

    row_splits = splits_from_sizes(spans[:, 2] + 1)
    shifts = spans[:, 0] * num_frames + spans[:, 1] - row_splits[:-1]
    frames = shifts[row_ids(row_splits)] + torch.arange(int(row_splits[-1]))
    frames[row_splits[1:].long() - 1] = -1
    frames = frames.to(log_probs.device)
    values = gather(log_probs.reshape(rows * num_frames, classes).float(), frames, -math.inf)
    finals = values.new_zeros((len(frames), 1)).masked_fill_(frames[:, None] >= 0, -math.inf)
    return Dense(torch.cat([finals, values], dim=1), row_splits)
