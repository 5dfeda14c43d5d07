"""The recursion in the Wide ring, which cannot underflow, with its lanes along the positions.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. From one step to the
next, blank keeps the position and emit adds one. A step holds only the packs that its band meets.
Frames and positions count from the row's first.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer.lattice import Lattice
from k2grad.runtime.arrays import Array
from k2grad.runtime.fused import Tensors
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import frames_of, tensors_like
from k2grad.runtime.numba.jit import helper, inlined, is_set, kernel
from k2grad.runtime.numba.rings import Wide
from k2grad.runtime.numba.threads import run_jobs, scratch, stoppably, thread_count
from k2grad.runtime.scores import EXTREME

_WIDTH = 4
_RINGS = {dual: Wide(_WIDTH, dual) for dual in (False, True)}


class _Band(NamedTuple):
    """The emit or the blank arcs. The direction and the slopes share the second strides."""

    scores: Array
    strides: tuple[int, int, int]
    direction: Array
    slopes: Array
    slope_strides: tuple[int, int, int]
    width: int
    late: int  # 1 if its arcs can leave the end frame


class _Row(NamedTuple):
    index: int
    first: int
    begin: int
    positions: int  # the last one
    frames: int
    skew: int  # 1 if a step is a frame plus a position
    starts: Array


@inlined
def _row(index: int, starts: Array, boundary: Array, skew: int) -> _Row:
    first, begin = boundary[index, 0], boundary[index, 1]
    sizes = boundary[index, 2] - first, boundary[index, 3] - begin
    return _Row(index, first, begin, sizes[0], sizes[1], skew, starts[index])


@kernel
def _plan(
    index: int, starts: Array, boundary: Array, skew: int, width: int, late: int, spans: Array
) -> int:
    """Give each step the positions that its arcs leave, low to high. Returns the packs in all."""
    row = _row(index, starts, boundary, skew)
    for step in range(len(spans)):
        spans[step, 0], spans[step, 1] = row.positions + 1, 0
    for time in range(row.frames + late):
        start = row.starts[row.begin + time] - row.first
        low, high = max(start, 0), min(start + width, row.positions + 1)
        if not skew:
            spans[time, 0], spans[time, 1] = low, high
        for position in range(low, high * skew):
            step = np.uint64(time + position)
            spans[step, 0] = min(spans[step, 0], position)
            spans[step, 1] = max(spans[step, 1], position + 1)
    count = 0
    for step in range(len(spans)):
        if spans[step, 0] >= spans[step, 1]:
            spans[step, 0] = spans[step, 1] = 0
        count += spans[step, 1] // _WIDTH + 1 - spans[step, 0] // _WIDTH
    return count


@inlined
def _arcs(row: _Row, band: _Band, rise: int, step: int, low: int, high: int) -> Any:
    """Those positions from `low` to `high` that have a frame for this band's arcs at this step."""
    if row.skew:
        low, high = max(low, step + 1 - row.frames - band.late), min(high, step + 1)
    return range(low, min(high, row.positions + 1 - rise))


@inlined
def _cell(row: _Row, step: int, position: int) -> tuple[int, int]:
    time = row.begin + step - row.skew * position
    return time, row.first + position - row.starts[np.uint64(time)]


@inlined
def _place(row: _Row, strides: tuple[int, int, int], time: int, offset: int) -> Any:
    return np.uint64(row.index * strides[0] + time * strides[1] + offset * strides[2])


@helper
def _read(
    ring: Any, row: _Row, band: _Band, rise: int, step: int, low: int, high: int, out: Array
) -> None:
    """One step's scores by position, and then their direction."""
    half = len(out) // 2
    for position in range(low // _WIDTH * _WIDTH, (high // _WIDTH + 1) * _WIDTH):
        out[np.uint64(position)] = -np.inf
    for position in _arcs(row, band, rise, step, low, high):
        time, offset = _cell(row, step, position)
        if np.uint64(offset) < np.uint64(band.width):
            score = band.scores[_place(row, band.strides, time, offset)]
            out[np.uint64(position)] = packs.admit(float(score))
            if packs.is_dual(ring):
                out[half + position] = band.direction[_place(row, band.slope_strides, time, offset)]


@helper
def _write(
    row: _Row, band: _Band, rise: int, step: int, low: int, high: int, shares: Array
) -> None:
    for position in _arcs(row, band, rise, step, low, high):
        time, offset = _cell(row, step, position)
        if np.uint64(offset) < np.uint64(band.width):
            band.slopes[_place(row, band.slope_strides, time, offset)] = shares[np.uint64(position)]


@inlined
def _start_at(ring: Any, memory: Array, position: int, mask: Array) -> int:
    """Make the state 1 at one position, and return that position's pack."""
    for lane in range(_WIDTH):
        mask[lane] = lane == position % _WIDTH
    packs.store(
        packs.choose(packs.one(ring), packs.zero(ring), mask, 0), memory, position // _WIDTH
    )
    return position // _WIDTH


@inlined
def _state(ring: Any, memory: Array, pack: int, low: int, high: int) -> Any:
    """The last step wrote packs `low` to `high`, and the others are stale."""
    return packs.load(ring, memory, pack) if low <= pack <= high else packs.zero(ring)


@kernel
def _sweep(
    stop: Array,
    ring: Any,
    index: int,
    starts: Array,
    boundary: Array,
    skew: int,
    emit: _Band,
    blank: _Band,
    spans: Array,
    memory: Array,
) -> float:
    """`memory` holds the state by position, and then for each pack its state and its two arcs."""
    row = _row(index, starts, boundary, skew)
    count, steps = (row.positions + 1) // _WIDTH + 1, row.frames + skew * row.positions
    half, keeps = count * _WIDTH, len(blank.slopes) > 0
    emits, blanks = np.zeros(2 * half), np.zeros(2 * half)
    emit_gains, blank_gains, at = emits[half:], blanks[half:], count
    old_low = old_high = _start_at(ring, memory, 0, emits)
    for step in range(steps):
        if is_set(stop):
            return 0.0
        _read(ring, row, emit, 1, step, spans[step, 0], spans[step, 1], emits)
        _read(ring, row, blank, 0, step, spans[step, 0], spans[step, 1], blanks)
        low, high, before = spans[step, 0] // _WIDTH, spans[step, 1] // _WIDTH, packs.zero(ring)
        for pack in range(low, high + 1):
            here = _state(ring, memory, pack, old_low, old_high)
            by_emit = packs.from_logs(ring, emits, emit_gains, pack)
            by_blank = packs.from_logs(ring, blanks, blank_gains, pack)
            if keeps:
                packs.store(here, memory, at)
                packs.store(by_emit, memory, at + 1)
                packs.store(by_blank, memory, at + 2)
                at += 3
            rising = packs.times(here, by_emit)
            arriving = packs.plus(packs.times(here, by_blank), packs.previous_lanes(before, rising))
            packs.store(packs.settle(arriving), memory, pack)
            before = rising
        old_low, old_high = low, high
    final = _state(ring, memory, row.positions // _WIDTH, old_low, old_high)
    total = packs.repeat_lane(final, row.positions % _WIDTH)
    score = packs.to_log(total, 0)
    if not keeps or score == -np.inf:
        return np.nan if score > EXTREME else score

    per_total = packs.inverse(total)
    old_low = old_high = _start_at(ring, memory, row.positions, emits)
    for step in range(steps - 1, -1, -1):
        if is_set(stop):
            return 0.0
        low, high, after = spans[step, 0] // _WIDTH, spans[step, 1] // _WIDTH, packs.zero(ring)
        for pack in range(high, low - 1, -1):
            at -= 3
            onward = _state(ring, memory, pack, old_low, old_high)
            by_emit = packs.times(packs.load(ring, memory, at + 1), packs.next_lanes(onward, after))
            by_blank = packs.times(packs.load(ring, memory, at + 2), onward)
            here = packs.times(packs.load(ring, memory, at), per_total)
            packs.store_share(packs.times(here, by_emit), emits, pack)
            packs.store_share(packs.times(here, by_blank), blanks, pack)
            packs.store(packs.settle(packs.plus(by_emit, by_blank)), memory, pack)
            after = onward
        if score > EXTREME:
            for position in range(spans[step, 0], spans[step, 1]):
                emits[position] = blanks[position] = np.nan
        _write(row, emit, 1, step, spans[step, 0], spans[step, 1], emits)
        _write(row, blank, 0, step, spans[step, 0], spans[step, 1], blanks)
        old_low, old_high = low, high
    return np.nan if score > EXTREME else score


def _in_memory_order(band: Tensor) -> tuple[int, int, int]:
    """The axes, with frames and positions swapped if that is how they lie. Its own inverse."""
    return (0, 2, 1) if band.stride(1) < band.stride(2) else (0, 1, 2)


def _band(scores: Tensor, slopes: bool, direction: Tensor | None, late: int) -> tuple[_Band, Array]:
    values, *strides, _ = frames_of(scores, np.empty(0))
    axes, shape = _in_memory_order(scores), (len(scores) * slopes, *scores.shape[1:])
    sizes = [shape[axis] for axis in axes]
    out = np.zeros(sizes, values.dtype)
    gains = out if direction is None else direction.permute(axes).contiguous().numpy(force=True)
    steps = sizes[1] * sizes[2], sizes[2], 1
    band = _Band(
        values, (strides[0], strides[1], strides[2]), gains.ravel(), out.ravel(),
        (steps[0], steps[axes[1]], steps[axes[2]]), shape[2], late,
    )  # fmt: skip
    return band, out.transpose(axes)


def sums(lattice: Lattice, slopes: bool, direction: Tensors | None) -> Tensors:
    starts, boundary = lattice.starts.numpy(force=True), lattice.boundary.numpy(force=True)
    late, skew = lattice.emit.shape[1] - lattice.blank.shape[1], int(lattice.is_regular)
    emit, emit_slopes = _band(lattice.emit, slopes, direction[0] if direction else None, late)
    blank, blank_slopes = _band(lattice.blank, slopes, direction[1] if direction else None, 0)
    ring, totals = _RINGS[direction is not None], np.empty(len(boundary))
    positions, frames = (boundary[:, 2:] - boundary[:, :2]).T
    cells = (frames + late) * np.minimum(positions + 1, blank.width)

    def run(row: int) -> None:
        spans = np.empty((frames[row] + skew * positions[row] + 1, 2), np.int64)
        count = _plan(row, starts, boundary, skew, blank.width, late, spans)
        size = (positions[row] + 1) // _WIDTH + 1 + 3 * count * slopes
        arguments = ring, row, starts, boundary, skew, emit, blank, spans
        totals[row] = stoppably(_sweep, *arguments, scratch(size * ring.size))

    run_jobs(run, np.argsort(-cells).tolist(), 4 * int(cells.sum()))
    return tensors_like(lattice.blank, totals, emit_slopes, blank_slopes)


@kernel
def _weigh(slopes: Array, weights: Array, begin: int, end: int, out: Array) -> None:
    for row in range(begin, end):
        weight, shares, grads = weights[row], slopes[row], out[row]
        for i in range(len(shares)):
            grads[i] = 0.0 if weight == 0.0 or shares[i] == 0.0 else weight * shares[i]


def weigh(slopes: Tensor, weights: Tensor) -> Tensor:
    axes = _in_memory_order(slopes)
    shares = slopes.permute(axes).contiguous().numpy(force=True)
    factors = weights.to(slopes.dtype).contiguous().numpy(force=True)
    out, rows, work = np.empty_like(shares), len(shares), shares.size // 4
    flat, step = (rows, slopes.shape[1] * slopes.shape[2]), -(-rows // thread_count(work))

    def run(begin: int) -> None:
        _weigh(shares.reshape(flat), factors, begin, min(begin + step, rows), out.reshape(flat))

    run_jobs(run, range(0, rows, max(step, 1)), work)
    return torch.from_numpy(out.transpose(axes)).to(slopes.device)
