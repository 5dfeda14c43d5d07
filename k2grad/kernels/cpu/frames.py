"""How the fused sweeps read log-probabilities, and how their gradient is written back."""

import math
from typing import NamedTuple

import numpy as np

from k2grad.kernels.cpu.jit import Array, inlined, kernel
from k2grad.kernels.cpu.packs import admit, prefetch
from k2grad.kernels.cpu.threads import SCRATCH_BUDGET, run_jobs, thread_count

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


class Sums(NamedTuple):
    """What a sweep fills in, for S segments. A gradient that is not wanted has no rows."""

    totals: Array  # (S,) float64
    columns: Array  # (S, K) int64: the classes that a segment uses; the rest are 0
    posteriors: Array  # (S, T, K): d total / d log-prob, by slot of `columns`; starts as 0
    counts: Array  # flat float64: d total / d arc score, segment after segment; starts as 0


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


def block_length(num_frames: int, frame_size: int) -> int:
    """The frames to keep at once: all that fit the budget, or else the square root."""
    if (num_frames + 2) * frame_size <= SCRATCH_BUDGET:
        return max(num_frames, 1)
    return math.isqrt(num_frames) + 1


@kernel
def spread(
    out: Frames, shape: tuple[int, int, int], begin: int, end: int, sums: Sums, weights: Array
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
            columns = sums.columns[segment]
            for time in range(max(low - first, 0), min(high - first, out.segments[segment, 2])):
                start, shares = frame_start(out, segment, time), sums.posteriors[segment, time]
                for slot in range(len(columns)):
                    term = weight * shares[slot] if math.isfinite(weight) or shares[slot] else 0.0
                    out.values[np.uint64(start + columns[slot])] += term


def spread_posteriors(out: Frames, shape: tuple[int, int, int], sums: Sums, weights: Array) -> None:
    """Fill `out` with each segment's posteriors, times its weight, in their classes."""
    num_frames, work = shape[1], len(out.values) // 4
    step = max(-(-num_frames // thread_count(work)), 1)  # by time, since segments may overlap
    run_jobs(
        lambda begin: spread(out, shape, begin, min(begin + step, num_frames), sums, weights),
        range(0, num_frames, step),
        work,
    )
