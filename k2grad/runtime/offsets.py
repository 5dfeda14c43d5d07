"""A frame's *offset* is a huge score that all its classes share, as under a mask.

Every path takes one class of each frame. So taking offsets out moves a total by their sum, and
keeps them from rounding away the differences between the paths.
"""

import math

import torch
from torch import Tensor

from k2grad.runtime.devices import widest_float
from k2grad.runtime.scores import EXTREME, LARGE_OFFSET, LOWEST


def offsets_of(scores: Tensor, is_left_out: Tensor | None = None) -> Tensor:
    """(..., C) -> (..., 1): the score nearest to 0 where all are huge and of one sign, else 0."""
    high = low = scores.detach()
    if not scores.shape[-1]:
        return high.sum(-1, keepdim=True)
    if is_left_out is not None:
        high, low = (high.masked_fill(is_left_out, limit) for limit in (-math.inf, math.inf))
    offsets = torch.minimum(low.amin(-1, True).clamp(min=0.0), high.amax(-1, True))
    is_real = (offsets >= LOWEST) & (offsets < min(EXTREME, torch.finfo(scores.dtype).max))
    return offsets.masked_fill(~is_real | (offsets.abs() < LARGE_OFFSET), 0.0)


def without(scores: Tensor, offsets: Tensor) -> Tensor:
    """A score that counts as -inf still does."""
    return scores - torch.where(scores.detach() < LOWEST, offsets.new_zeros(()), offsets)


def sum_over(offsets: Tensor, spans: Tensor) -> Tensor:
    """(N, T, 1) offsets and (N,) lengths or (S, 3) segments, on one device -> a sum for each."""
    frames, times = offsets[:, :, 0], torch.arange(offsets.shape[1], device=offsets.device)
    if spans.dim() == 2:
        rows, times, spans = spans[:, 0].long(), times - spans[:, 1:2], spans[:, 2]
        frames = frames.index_select(0, rows)
    is_scored = (times >= 0) & (times < spans[:, None])
    return (frames * is_scored).sum(1, dtype=widest_float(offsets.device))
