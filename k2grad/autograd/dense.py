"""Between log-probabilities with segments and the form that a DenseFsaVec holds."""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import MAX_INT32, array_splits
from k2grad.backend.checks import has_borders
from k2grad.backend.interface import Dense
from k2grad.ops.index.functions import gather
from k2grad.runtime.arrays import ranges_of
from k2grad.runtime.checks import as_int, check_floats, segments_of, spans_of
from k2grad.runtime.devices import upload
from k2grad.runtime.k2_types import DenseFsaVec
from k2grad.runtime.versions import eager_on_old_torch


@eager_on_old_torch
def make_dense(log_probs: Tensor, supervision_segments: Tensor, allow_truncate: int) -> Dense:
    """(N, T, C) of any float dtype and (S, 3) rows of (row, start, duration), in any order."""
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    if as_int("allow_truncate", allow_truncate) < 0:
        raise ValueError(f"allow_truncate cannot be negative, but is {allow_truncate}")
    if supervision_segments is None:
        raise TypeError("supervision_segments must be a tensor of shape (S, 3), not None")
    rows, num_frames, classes = log_probs.shape
    spans = spans_of(log_probs, None, supervision_segments).cpu().numpy().astype(np.int64)
    excess = spans[:, 1] + spans[:, 2] - num_frames
    spans[:, 2] -= excess * (
        (excess > 0) & (excess <= allow_truncate) & (spans[:, 1] <= num_frames)
    )
    segments_of("supervision_segments", torch.from_numpy(spans), log_probs.shape)

    sizes = spans[:, 2] + 1
    if (count := int(sizes.sum()) * (classes + 1)) > MAX_INT32:
        raise ValueError(
            f"the DenseFsaVec would have {count} scores, and the limit is {MAX_INT32}; "
            "give it fewer segments at a time"
        )
    ends, frames = sizes.cumsum(), ranges_of(sizes, spans[:, 0] * num_frames + spans[:, 1])
    frames[ends - 1] = -1
    index = upload(frames, log_probs.device)
    values = gather(log_probs.reshape(rows * num_frames, classes).float(), index, -math.inf)
    finals = np.where(frames[:, None] < 0, np.float32(0), np.float32(-np.inf))
    scores = torch.cat([upload(finals, values.device), values], dim=1)
    return Dense(scores, torch.from_numpy(array_splits(sizes)))


def with_borders(dense: Dense) -> Dense:
    """Without history, and with the -inf that keeps the final label to each segment's last row.

    An edit of all scores, such as a clamp, removes them, and the searches rely on them.
    """
    scores = dense.scores.detach().contiguous()
    if has_borders(dense := Dense(scores, dense.row_splits)):
        return dense
    lasts = upload(dense.row_splits.numpy()[1:].astype(np.int64) - 1, scores.device)
    bordered = scores.clone()
    bordered[:, 0].fill_(-math.inf).index_copy_(0, lasts, scores[:, 0].index_select(0, lasts))
    bordered[:, 1:].index_fill_(0, lasts, -math.inf)
    return dense._replace(scores=bordered)


def as_segments(dense: Dense) -> tuple[Tensor, Tensor]:
    """A DenseFsaVec as log-probabilities (1, rows, C) and segments."""
    starts = dense.row_splits[:-1]
    spans = torch.stack([torch.zeros_like(starts), starts, dense.row_splits.diff() - 1], dim=1)
    return dense.scores[None, :, 1:], spans


def remake_arguments(dense: Dense) -> tuple[Tensor, Tensor]:
    """The arguments of a DenseFsaVec like this one, without its history."""
    log_probs, segments = as_segments(dense)
    return log_probs.detach(), segments


def shallow_copy(dense: DenseFsaVec) -> DenseFsaVec:
    """A copy that, unlike a deep one, keeps the history."""
    other = object.__new__(type(dense))
    other.__dict__.update(dense.__dict__)
    return other
