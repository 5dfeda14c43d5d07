"""The recursion, with its lanes along the positions.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. From one step to the
next, blank keeps the position and emit adds one. A row's arcs are first copied into *planes*, step
after step, with only the packs that the band meets. Positions count from the row's first.

The forward sweep is in the Wide ring, which cannot underflow. It replaces each arc's score by its
share of the cell that it enters. The backward sweep hands the total down by those shares, which
needs only plain numbers, and leaves each arc's occupancy.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer import torch_sweeps
from k2grad.ops.transducer.lattice import Lattice
from k2grad.runtime.arrays import Array
from k2grad.runtime.fused import Tensors
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import frames_of, tensors_like
from k2grad.runtime.numba.jit import helper, inlined, is_set, kernel
from k2grad.runtime.numba.rings import Scaled, Wide
from k2grad.runtime.numba.threads import dealt_rows, run_jobs, stoppably, thread_count
from k2grad.runtime.scores import EXTREME

_WIDTH = 4
_EXACT = 2.0**50  # past this, the Wide ring's exponents may have been rounded
_RINGS = {dual: (Wide(_WIDTH, dual), Scaled(_WIDTH, dual)) for dual in (False, True)}


class _Band(NamedTuple):
    """The emit or the blank arcs. The direction and the slopes share the second strides."""

    scores: Array
    strides: tuple[int, int, int]
    direction: Array
    slopes: Array
    slope_strides: tuple[int, int, int]
    width: int
    late: int  # 1 if its arcs can leave the end frame
    rise: int  # the positions that an arc adds


class _Row(NamedTuple):
    number: int
    first: int
    begin: int
    last: int  # the last position, from the first
    frames: int
    skew: int  # 1 if a step is a frame plus a position
    starts: Array
    lows: Array  # each step's first pack
    highs: Array  # and its last
    origins: Array  # where its position 0 would lie in a plane


@inlined
def _window(row: _Row, band: _Band, time: int) -> tuple[int, int, int]:
    """The position at which a frame's window starts, and those that its arcs leave, low to high."""
    start = row.starts[row.begin + time] - row.first
    return start, max(start, 0), min(start + band.width, row.last + 1 - band.rise)


@helper
def _plan(row: _Row, blank: _Band, late: int) -> int:
    """Fill in the row's steps. Returns the size of a plane."""
    lows, highs, size = row.lows, row.highs, 0
    for step in range(len(lows)):
        lows[step], highs[step] = row.last, 0
    # Of the frames that meet a step, the first has its highest position, and the last its lowest.
    done, undone = 0, len(lows)
    for time in range(row.frames + late):
        _, low, high = _window(row, blank, time)
        if low < high and not row.skew:
            lows[time], highs[time] = low, high
        elif low < high:
            for step in range(max(done, time), time + high):
                highs[step] = step - time + 1
            done = max(done, time + high)
    for time in range((row.frames + late) * row.skew - 1, -1, -1):
        _, low, high = _window(row, blank, time)
        if low < high:
            for step in range(time + low, undone):
                lows[step] = step - time
            undone = min(undone, time + low)
    for step in range(len(lows)):
        lows[step], highs[step] = min(lows[step], highs[step]) // _WIDTH, highs[step] // _WIDTH
        row.origins[step] = size - lows[step] * _WIDTH
        size += (highs[step] + 1 - lows[step]) * _WIDTH
    return size


@inlined
def _frame_start(row: _Row, strides: tuple[int, int, int], time: int, start: int) -> int:
    return row.number * strides[0] + (row.begin + time) * strides[1] - start * strides[2]


@helper
def _read(row: _Row, band: _Band, values: Array, strides: Any, fill: float, plane: Array) -> None:
    origins, skew, stride = row.origins, row.skew, strides[2]
    for i in range(len(plane)):
        plane[i] = fill
    # Where the frames lie side by side, the loop below makes too many streams for the CPU to see.
    if strides[1] == 1:
        for offset in range(min(band.width, row.first + row.last + 1)):
            for time in range(0, row.frames, 8):
                packs.prefetch(values, _frame_start(row, strides, time, -offset))
    for time in range(row.frames + band.late):
        start, low, high = _window(row, band, time)
        at = _frame_start(row, strides, time, start)
        for position in range(low, high):
            place = origins[np.uint64(time + skew * position)] + position
            plane[np.uint64(place)] = values[np.uint64(at + position * stride)]


@helper
def _write(row: _Row, band: _Band, plane: Array) -> None:
    origins, skew, slopes, stride = row.origins, row.skew, band.slopes, band.slope_strides[2]
    for time in range(row.frames + band.late):
        start, low, high = _window(row, band, time)
        at = _frame_start(row, band.slope_strides, time, start)
        for position in range(low, high):
            place = origins[np.uint64(time + skew * position)] + position
            slopes[np.uint64(at + position * stride)] = plane[np.uint64(place)]


@inlined
def _start_at(ring: Any, state: Array, position: int) -> int:
    """Make the state 1 at one position, and return that position's pack."""
    pack = position // _WIDTH
    packs.store(packs.ones_at(ring, position % _WIDTH, 1), state, pack)
    return pack


@inlined
def _clear_stale(ring: Any, state: Array, old: tuple[int, int], new: tuple[int, int]) -> None:
    """Clear the `new` packs that the step before, which had the `old` ones, did not write."""
    for pack in range(new[0], min(old[0], new[1] + 1)):
        packs.store(packs.zero(ring), state, pack)
    for pack in range(max(old[1] + 1, new[0]), new[1] + 1):
        packs.store(packs.zero(ring), state, pack)


@helper
def _advance(stop: Array, ring: Any, row: _Row, state: Array, planes: Array) -> float:
    emits, blanks, emit_gains, blank_gains = planes[0], planes[1], planes[-2], planes[-1]
    old, arcs = (_start_at(ring, state, 0), 0), np.empty(2 * len(state))
    for step in range(len(row.lows) - 1):
        if is_set(stop):
            break
        new, origin = (row.lows[step], row.highs[step]), row.origins[step] // _WIDTH
        _clear_stale(ring, state, old, new)
        before, old = packs.zero(ring), new
        # Three short loops, since the CPU cannot overlap the turns of one long one.
        for pack in range(new[0], new[1] + 1):
            packs.store(packs.from_scores(ring, emits, emit_gains, origin + pack), arcs, 2 * pack)
            blank = packs.from_scores(ring, blanks, blank_gains, origin + pack)
            packs.store(blank, arcs, 2 * pack + 1)
        for pack in range(new[0], new[1] + 1):
            here = packs.load(ring, state, pack)
            rising = packs.times(here, packs.load(ring, arcs, 2 * pack))
            by_blank = packs.times(here, packs.load(ring, arcs, 2 * pack + 1))
            by_emit, before = packs.previous_lanes(before, rising), rising
            packs.store(by_emit, arcs, 2 * pack)
            packs.store(by_blank, arcs, 2 * pack + 1)
            packs.store(packs.plus(by_emit, by_blank), state, pack)
        for pack in range(new[0], new[1] + 1):
            arriving, at = packs.load(ring, state, pack), origin + pack
            packs.store(packs.settle(arriving), state, pack)
            per_sum = packs.inverse(arriving)
            by_emit, by_blank = (
                packs.load(ring, arcs, 2 * pack),
                packs.load(ring, arcs, 2 * pack + 1),
            )
            packs.store_ratio(packs.times(by_emit, per_sum), emits, emit_gains, at)
            packs.store_ratio(packs.times(by_blank, per_sum), blanks, blank_gains, at)
    if not old[0] <= row.last // _WIDTH <= old[1]:
        return -np.inf
    return packs.to_log(packs.load(ring, state, row.last // _WIDTH), row.last % _WIDTH)


@helper
def _retreat(ring: Any, row: _Row, state: Array, planes: Array) -> None:
    emits, blanks, emit_gains, blank_gains = planes[0], planes[1], planes[-2], planes[-1]
    old = _start_at(ring, state, row.last), row.last // _WIDTH
    for step in range(len(row.lows) - 2, -1, -1):
        new, origin = (row.lows[step], row.highs[step]), row.origins[step] // _WIDTH
        _clear_stale(ring, state, old, new)
        after, old = packs.zero(ring), new
        for pack in range(new[1], new[0] - 1, -1):
            onward, at = packs.load(ring, state, pack), origin + pack
            entering = packs.times(onward, packs.load_ratio(ring, emits, emit_gains, at))
            by_blank = packs.times(onward, packs.load_ratio(ring, blanks, blank_gains, at))
            by_emit, after = packs.next_lanes(entering, after), entering
            packs.store(packs.settle(packs.plus(by_emit, by_blank)), state, pack)
            packs.store_share(by_emit, emits, at)
            packs.store_share(by_blank, blanks, at)


@helper
def _sweep(stop: Array, wide: Any, plain: Any, row: _Row, bands: tuple[_Band, _Band]) -> float:
    state = np.empty(((row.last + 1) // _WIDTH + 1) * packs.size(wide))
    # Emit and blank, and then in a dual ring their derivatives.
    planes = np.empty((2 + 2 * packs.is_dual(wide), _plan(row, bands[1], bands[0].late)))
    for kind, band in enumerate(bands):
        _read(row, band, band.scores, band.strides, -np.inf, planes[kind])
        if packs.is_dual(wide):
            _read(row, band, band.direction, band.slope_strides, 0.0, planes[2 + kind])
    score = _advance(stop, wide, row, state, planes)
    has_slopes = len(bands[1].slopes) + len(bands[0].slopes) > 0
    if has_slopes and score > -np.inf and not is_set(stop):
        _retreat(plain, row, state, planes)
    for kind, band in enumerate(bands):
        slopes = band.slopes[row.number * band.slope_strides[0] :][: band.slope_strides[0]]
        for i in range(len(slopes)):
            slopes[i] = 0.0
        for i in range(planes.shape[1] if score > EXTREME else 0):
            planes[kind, i] = np.nan
        if has_slopes and score > -np.inf:
            _write(row, band, planes[kind])
    return np.nan if score > EXTREME else score


@kernel
def _sweep_rows(
    stop: Array,
    wide: Any,
    plain: Any,
    rows: Array,
    starts: Array,
    boundary: Array,
    skew: int,
    emit: _Band,
    blank: _Band,
    totals: Array,
) -> None:
    for number in rows:
        first, begin = boundary[number, 0], boundary[number, 1]
        last, frames = boundary[number, 2] - first, boundary[number, 3] - begin
        steps = np.empty((3, frames + skew * last + 1), np.int64)
        row = _Row(
            number, first, begin, last, frames, skew, starts[number], steps[0], steps[1], steps[2]
        )
        if not is_set(stop):
            totals[number] = _sweep(stop, wide, plain, row, (emit, blank))


def _in_memory_order(band: Tensor) -> tuple[int, int, int]:
    """The axes, with frames and positions swapped if that is how they lie. Its own inverse."""
    return (0, 2, 1) if band.stride(1) < band.stride(2) else (0, 1, 2)


def _band(
    scores: Tensor, slopes: bool, direction: Tensor | None, late: int, rise: int
) -> tuple[_Band, Array]:
    frames, axes = frames_of(scores, np.empty(0)), _in_memory_order(scores)
    shape = len(scores) * slopes, scores.shape[axes[1]], scores.shape[axes[2]]
    out = np.empty(shape, frames.values.dtype)
    gains = out if direction is None else direction.permute(axes).contiguous().numpy(force=True)
    steps = shape[1] * shape[2], shape[2], 1
    band = _Band(
        frames.values, frames[1:4], gains.ravel(), out.ravel(),
        (steps[0], steps[axes[1]], steps[axes[2]]), scores.shape[2], late, rise,
    )  # fmt: skip
    return band, out.transpose(axes)


def sums(lattice: Lattice, slopes: bool, direction: Tensors | None) -> Tensors:
    windows, boundary = lattice.starts, lattice.boundary.numpy(force=True)
    starts = (
        np.zeros(lattice.emit.shape[:2], np.int64) if windows is None else windows.numpy(force=True)
    )
    late, skew = lattice.emit.shape[1] - lattice.blank.shape[1], int(lattice.is_regular)
    emit, emit_slopes = _band(lattice.emit, slopes, direction[0] if direction else None, late, 1)
    blank, blank_slopes = _band(lattice.blank, slopes, direction[1] if direction else None, 0, 0)
    rings, totals = _RINGS[direction is not None], np.empty(len(boundary))
    symbols, frames = (boundary[:, 2:] - boundary[:, :2]).T
    symbols = np.minimum(symbols, blank.width - 1)

    def run(rows: Array) -> None:
        stoppably(_sweep_rows, *rings, rows, starts, boundary, skew, emit, blank, totals)

    work = 4 * int(frames @ (symbols + 1))
    run_jobs(run, dealt_rows(frames, symbols, work), work)
    if (np.isfinite(totals) & (np.abs(totals) > _EXACT)).any():
        return torch_sweeps.sums(lattice, slopes, direction)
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
