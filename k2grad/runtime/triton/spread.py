"""Writes the segments' weighted posteriors into their classes."""

import torch
import triton.language as tl
from torch import Tensor

from k2grad.runtime.frames import spread_by_torch
from k2grad.runtime.triton.launch import Kernel, helper

_FRAME_TILE = 8
_TILE = tl.constexpr(512)


@helper
def add_tile(
    out: tl.tensor,
    posteriors: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    frames: tl.tensor,
    num_slots: tl.tensor,
    frame_stride: tl.tensor,
) -> None:
    """Add a few frames of one segment. The sums are atomic, because segments may overlap."""
    slots = num_slots.to(tl.int32)
    # A weight of 0 silences a NaN row, and a posterior of 0 silences a NaN weight.
    first, size = 0, tl.where(weight == 0.0, 0, frames) * slots
    while first < size:
        indices = first + tl.arange(0, _TILE)
        shares = tl.load(posteriors + indices, indices < size, 0.0)
        labels = tl.load(columns + indices % slots)
        terms, counts = (shares * weight).to(shares.dtype), ~(shares == 0.0)
        tl.atomic_add(out + indices // slots * frame_stride + labels, terms, counts, sem="relaxed")
        first += _TILE


@Kernel
def add_posteriors(
    grad: tl.tensor,
    posteriors: tl.tensor,
    columns: tl.tensor,
    segments: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    num_steps: tl.int64,
    num_slots: tl.int64,
    FRAMES: tl.constexpr,
) -> None:
    """Grid (segments x tiles of frames)."""
    tiles = (num_steps.to(tl.int64) + FRAMES - 1) // FRAMES
    frame_stride = frame_stride.to(tl.int64)
    segment, begin = tl.program_id(0) // tiles, tl.program_id(0) % tiles * FRAMES
    weight = tl.load(weights + segment * weight_stride).to(tl.float64)
    out = grad + tl.load(segments + 3 * segment) * row_stride
    out += (tl.load(segments + 3 * segment + 1) + begin) * frame_stride
    posteriors += (segment * num_steps + begin) * num_slots
    frames = tl.minimum(tl.load(segments + 3 * segment + 2) - begin, FRAMES)
    columns += segment * num_slots
    add_tile(out, posteriors, columns, weight, frames, num_slots, frame_stride)


def spread(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor:
    """As `spread_by_torch`, for a plain backward pass."""
    if torch.are_deterministic_algorithms_enabled():  # overlapping segments add in no fixed order
        return spread_by_torch(posteriors, weights, columns, segments, like)
    return spread_atomically(posteriors, weights, columns, segments, like)


def spread_atomically(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor:
    rows, frames, classes = shape = like.shape
    count, steps, slots = posteriors.shape
    # In the input's own order, or torch would copy it.
    time_first = like.stride(0) < like.stride(1)
    strides = (classes, rows * classes) if time_first else (frames * classes, classes)
    grad = torch.empty_strided(shape, (*strides, 1), dtype=like.dtype, device=like.device)
    add_posteriors(
        count * -(-steps // _FRAME_TILE), grad.zero_(), posteriors, columns, segments,
        weights.resolve_neg(), weights.stride(0), *strides, steps, slots, _FRAME_TILE,
    )  # fmt: skip
    return grad
