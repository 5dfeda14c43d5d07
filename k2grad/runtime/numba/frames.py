"""How the fused sweeps read log-probabilities, and how their gradient is written back."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import widest_float
from k2grad.runtime.frames import spread_by_torch
from k2grad.runtime.numba.jit import borrowing_kernel, inlined
from k2grad.runtime.numba.packs import admit, prefetch
from k2grad.runtime.numba.threads import SCRATCH_BUDGET, run_in_parts
from k2grad.runtime.scores import EXTREME

_TILE = 1 << 15


class Frames(NamedTuple):
    """An (N, T, C) array as flat memory and strides, so one compilation serves any layout.

    Each row of `segments` is (row of the array, first frame, frames).
    """

    values: Array
    row_stride: int
    frame_stride: int
    class_stride: int
    segments: Array


def flat_memory(tensor: Tensor) -> Array:
    """All that lies between the first entry and the last of a tensor on the CPU."""
    if tensor.is_contiguous():
        return tensor.numpy(force=True).ravel()
    span = 1 + sum(map(operator.mul, tensor.shape, strides := tensor.stride())) - sum(strides)
    return tensor.as_strided((span,), (1,)).numpy(force=True)


def frames_of(log_probs: Tensor, segments: Array) -> Frames:
    """Another device's tensor is copied to the CPU."""
    values = log_probs.cpu()
    row, frame, column = values.stride()
    return Frames(flat_memory(values), row, frame, column, segments)


def array_of(tensor: Tensor, dtype: DTypeLike) -> Array:
    return np.ascontiguousarray(tensor.numpy(force=True), dtype)


def tensors_like(like: Tensor, *arrays: Array) -> list[Tensor]:
    """Results, on the device that the input came from."""
    tensors = list(map(torch.from_numpy, arrays))
    if like.is_cpu:
        return tensors
    widest = widest_float(like.device)
    return [(t.to(widest) if t.dtype == torch.float64 else t).to(like.device) for t in tensors]


@inlined
def frame_start(frames: Frames, segment: int, time: int) -> int:
    row, first = frames.segments[segment, 0], frames.segments[segment, 1]
    return int(row * frames.row_stride + (first + time) * frames.frame_stride)


@inlined
def read_score(frames: Frames, start: int, column: int) -> float:
    return admit(float(frames.values[np.uint64(start + column * frames.class_stride)]))


@inlined
def prefetch_score(frames: Frames, start: int, column: int) -> None:
    prefetch(frames.values, start + column * frames.class_stride)


@inlined
def score_range(logs: Array, first: int, count: int, step: int) -> tuple[float, float]:
    """The lowest and the highest of some scores, but for -inf and the poison."""
    lowest, highest = np.inf, -np.inf
    for i in range(count):
        score = logs[first + i * step]
        if -np.inf < score < EXTREME:
            lowest, highest = min(lowest, score), max(highest, score)
    return lowest, highest


def block_length(num_frames: int, frame_size: int) -> int:
    """The frames to keep at once: all that fit the budget, or else the square root."""
    if (num_frames + 2) * frame_size <= SCRATCH_BUDGET:
        return max(num_frames, 1)
    return math.isqrt(num_frames) + 1


@borrowing_kernel
def _spread(
    out: Frames,
    shape: tuple[int, int, int],
    begin: int,
    end: int,
    posteriors: Array,
    classes_of: Array,
    weights: Array,
) -> None:
    """Write frames `begin` to `end` of the gradient, whose classes must be contiguous."""
    rows, _, classes = shape
    tile = max(_TILE // (rows * classes + 1), 16)  # cleared, then added to while it is in the cache
    for low in range(begin, end, tile):
        high = min(low + tile, end)
        for row in range(rows):
            for time in range(low, high):
                frame = out.values[row * out.row_stride + time * out.frame_stride :]
                for column in range(classes):
                    frame[column] = 0.0
        for segment in range(len(out.segments)):
            weight, first = weights[segment], out.segments[segment, 1]
            if weight == 0.0:  # also silences a NaN row
                continue
            columns = classes_of[segment]
            for time in range(max(low - first, 0), min(high - first, out.segments[segment, 2])):
                start, shares = frame_start(out, segment, time), posteriors[segment, time]
                for slot in range(len(columns)):
                    term = weight * shares[slot] if math.isfinite(weight) or shares[slot] else 0.0
                    out.values[np.uint64(start + columns[slot])] += term


def spread(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor:
    """As `spread_by_torch`, for a plain backward pass."""
    if not like.is_cpu:
        return spread_by_torch(posteriors, weights, columns, segments, like)
    arrays = (x.contiguous().numpy(force=True) for x in (posteriors, weights, columns, segments))
    row_stride, frame_stride, _ = like.stride()
    return torch.from_numpy(spread_arrays(like.shape, row_stride < frame_stride, *arrays))


def spread_arrays(sizes: Sequence[int], time_first: bool, *arrays: Array) -> Array:
    """The (N, T, C) gradient. It lies in the input's own order, or torch would copy it."""
    (rows, frames, classes), (posteriors, weights, columns, segments) = sizes, arrays
    grad = np.empty((frames, rows, classes) if time_first else sizes, posteriors.dtype)
    strides = (classes, rows * classes) if time_first else (frames * classes, classes)
    out, work = Frames(grad.ravel(), *strides, 1, segments), grad.size // 4

    def run(begin: int, end: int) -> None:  # by time, since segments may overlap
        _spread(out, (rows, frames, classes), begin, end, posteriors, columns, weights)

    run_in_parts(run, frames, work)
    return grad.transpose(1, 0, 2) if time_first else grad
