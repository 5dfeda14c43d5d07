"""What an operation asks of a sweep over frames, and how the sweep's result becomes a gradient.

A sweep keeps its gradient compactly, as *posteriors* (S, T, K): d total / d log-prob, for only
the K classes that a segment uses. `columns` (S, K) names those classes, and is 0 past them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.function import times

MAX_SCRATCH_BYTES = 8 << 30


class Request(NamedTuple):
    """Checked frames, and whether to compute posteriors over them."""

    log_probs: Tensor  # (N, T, C), float32 or float64, with any strides
    segments: Array  # (S, 3) int64: row, first frame, frames
    num_frames: int = 0  # of the posteriors, and at least that of the longest segment
    slots: int = 0  # the posteriors' least width
    posteriors: bool = False  # without them, their tensor has no rows
    # Shaped like the posteriors, which then come as their derivative along it.
    direction: Tensor | None = None


def spread_by_torch(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor:
    """Each segment's posteriors times its weight, in a tensor `like` the log-probs.

    Unlike the kernels that do the same, it can be traced and differentiated.
    """
    rows, num_frames, classes = like.shape
    terms = times(posteriors, weights.to(posteriors.dtype)[:, None, None])
    time = segments[:, 1, None] + torch.arange(terms.shape[1], device=terms.device)
    frame = segments[:, 0, None] * num_frames + time.clamp(max=num_frames - 1)  # padding adds 0
    indices = frame[:, :, None] * classes + columns[:, None, :]
    flat = terms.new_zeros(rows * num_frames * classes)
    return flat.scatter_add(0, indices.flatten(), terms.flatten()).view(like.shape)
