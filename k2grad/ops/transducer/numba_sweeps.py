"""The recursion, with its lanes along the positions.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. From one step to the
next, blank keeps the position and emit adds one. A row's arcs are first copied into *planes*, step
after step, with only the packs that the band meets. Positions count from the row's first.
An arc of several steps lies in its plane as if it took only the last, from a state that is older.

The forward sweep is in the Wide ring, which cannot underflow. It replaces each arc's score by its
share of the cell that it enters. The backward sweep hands the total down by those shares, which
needs only plain numbers, and leaves each arc's occupancy.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer import torch_sweeps
from k2grad.ops.transducer.lattice import Kind, Lattice
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import Tensors
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import array_of, flat_memory, tensors_like
from k2grad.runtime.numba.intrinsics import take
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, is_set
from k2grad.runtime.numba.rings import Ring, Scaled, Wide
from k2grad.runtime.numba.threads import dealt_rows, run_in_parts, run_jobs, scratch, stoppably
from k2grad.runtime.scores import EXTREME

_WIDTH = 4
_EXACT = 2.0**50  # past this, the Wide ring's exponents may have been rounded
_RINGS = {dual: (Wide(_WIDTH, dual), Scaled(_WIDTH, dual)) for dual in (False, True)}


_Strides = tuple[int, ...]


class _Band(NamedTuple):
    """The arcs of one kind. The direction and the occupancies share the second strides."""

    scores: Array
    strides: _Strides
    direction: Array
    occupancies: Array
    occupancy_strides: _Strides
    width: int
    rise: int
    delay: int  # the steps that an arc takes, less one
    room: int


_Bands = tuple[_Band, ...]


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
def _window(row: _Row, width: int, rise: int, time: int) -> _Strides:
    """The position at which a frame's window starts, and those that its arcs leave, low to high."""
    start = row.starts[row.begin + time] - row.first
    return start, max(start, 0), min(start + width, row.last + 1 - rise)


@borrowing
def _plan(row: _Row, width: int, late: int) -> int:
    """Fill in the row's steps. Returns the size of a plane."""
    lows, highs, size = row.lows, row.highs, 0
    for step in range(len(lows)):
        lows[step], highs[step] = row.last, 0
    # Of the frames that meet a step, the first has its highest position, and the last its lowest.
    done, undone = 0, len(lows)
    for time in range(row.frames + late):
        _, low, high = _window(row, width, 0, time)
        if low < high and not row.skew:
            lows[time], highs[time] = low, high
        elif low < high:
            for step in range(max(done, time), time + high):
                highs[step] = step - time + 1
            done = max(done, time + high)
    for time in range((row.frames + late) * row.skew - 1, -1, -1):
        _, low, high = _window(row, width, 0, time)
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
def _frame_start(row: _Row, strides: _Strides, time: int, start: int) -> int:
    return row.number * strides[0] + (row.begin + time) * strides[1] - start * strides[2]


@borrowing
def _read(
    row: _Row, band: _Band, values: Array, strides: _Strides, fill: float, plane: Array
) -> None:
    origins, skew, stride = row.origins, row.skew, strides[2]
    for i in range(len(plane)):
        plane[i] = fill
    # Where the frames lie side by side, the loop below makes too many streams for the CPU to see.
    if strides[1] == 1:
        for offset in range(min(band.width, row.first + row.last + 1)):
            for time in range(0, row.frames, 8):
                packs.prefetch(values, _frame_start(row, strides, time, -offset))
    for time in range(row.frames + 1 - band.room):
        start, low, high = _window(row, band.width, band.rise, time)
        at = _frame_start(row, strides, time, start)
        for position in range(low, high):
            index = origins[np.uint64(time + band.delay + skew * position)] + position
            plane[np.uint64(index)] = values[np.uint64(at + position * stride)]


@borrowing
def _write(row: _Row, band: _Band, plane: Array) -> None:
    origins, skew = row.origins, row.skew
    occupancies, stride = band.occupancies, band.occupancy_strides[2]
    for time in range(row.frames + 1 - band.room):
        start, low, high = _window(row, band.width, band.rise, time)
        at = _frame_start(row, band.occupancy_strides, time, start)
        for position in range(low, high):
            index = origins[np.uint64(time + band.delay + skew * position)] + position
            occupancies[np.uint64(at + position * stride)] = plane[np.uint64(index)]


@inlined
def _start_at(ring: Ring, state: Array, position: int) -> int:
    """Make the state 1 at one position, and return that position's pack."""
    pack = position // _WIDTH
    packs.store(packs.ones_at(ring, position % _WIDTH, 1), state, pack)
    return pack


@inlined
def _clear_stale(
    ring: Ring, states: Array, start: int, old: tuple[int, int], new: tuple[int, int]
) -> None:
    """Clear the `new` packs that the step before, which had the `old` ones, did not write."""
    for pack in range(new[0], min(old[0], new[1] + 1)):
        packs.store(packs.zero(ring), states, start + pack)
    for pack in range(max(old[1] + 1, new[0]), new[1] + 1):
        packs.store(packs.zero(ring), states, start + pack)


@borrowing
def _advance(
    stop: Array, ring: Ring, row: _Row, bands: _Bands, states: Array, terms: Array, planes: Array
) -> float:
    """`states` is a ring of the last steps' sums. `planes` has each kind, then any derivatives."""
    kinds, turn = len(bands), len(states) - 1
    count, gains = states.shape[1] // packs.size(ring), len(planes) - kinds
    leaving, entering = terms[0], terms[1]
    for pack in range(len(states) * count):
        packs.store(packs.zero(ring), states, pack)
    old = _start_at(ring, states, 0), 0
    for step in range(len(row.lows) - 1):
        if is_set(stop):
            break
        new, origin = (row.lows[step], row.highs[step]), row.origins[step] // _WIDTH
        _clear_stale(ring, states, (step & turn) * count, old, new)
        old, following = new, ((step + 1) & turn) * count
        # Short loops, since the CPU cannot overlap the turns of one long one.
        for kind in range(kinds):
            state = ((step - bands[kind].delay) & turn) * count
            packs.store(packs.zero(ring), leaving, new[0] * kinds + kind)
            for pack in range(new[0], new[1] + 1):
                arcs = packs.from_scores(ring, planes[kind], planes[gains + kind], origin + pack)
                here = packs.load(ring, states, state + pack)
                packs.store(packs.times(here, arcs), leaving, (pack + 1) * kinds + kind)
        for pack in range(new[0], new[1] + 1):
            arriving = packs.zero(ring)
            for kind in range(kinds):
                term = packs.load(ring, leaving, (pack + 1) * kinds + kind)
                if bands[kind].rise:
                    term = packs.previous_lanes(
                        packs.load(ring, leaving, pack * kinds + kind), term
                    )
                packs.store(term, entering, pack * kinds + kind)
                arriving = packs.plus(arriving, term) if kind else term
            packs.store(arriving, states, following + pack)
        for pack in range(new[0], new[1] + 1):
            arriving = packs.load(ring, states, following + pack)
            packs.store(packs.settle(arriving), states, following + pack)
            per_sum = packs.inverse(arriving)
            for kind in range(kinds):
                share = packs.times(packs.load(ring, entering, pack * kinds + kind), per_sum)
                packs.store_ratio(share, planes[kind], planes[gains + kind], origin + pack)
    if not old[0] <= row.last // _WIDTH <= old[1]:
        return -np.inf
    last = ((len(row.lows) - 1) & turn) * count + row.last // _WIDTH
    return packs.to_log(packs.load(ring, states, last), row.last % _WIDTH)


@borrowing
def _retreat(ring: Ring, row: _Row, bands: _Bands, states: Array, planes: Array) -> None:
    kinds, turn = len(bands), len(states) - 1
    count, gains = row.last // _WIDTH + 2, len(planes) - kinds
    for pack in range(len(states) * count):
        packs.store(packs.zero(ring), states, pack)
    _start_at(ring, states, ((len(row.lows) - 1) & turn) * count * _WIDTH + row.last)
    for step in range(len(row.lows) - 2, -1, -1):
        low, high, origin = row.lows[step], row.highs[step], row.origins[step] // _WIDTH
        following = ((step + 1) & turn) * count
        for kind in range(kinds):
            after, state = packs.zero(ring), ((step - bands[kind].delay) & turn) * count
            for pack in range(high, low - 1, -1):
                shares = packs.load_ratio(ring, planes[kind], planes[gains + kind], origin + pack)
                flow = packs.times(packs.settle(packs.load(ring, states, following + pack)), shares)
                if bands[kind].rise:
                    flow, after = packs.next_lanes(flow, after), flow
                packs.store_share(flow, planes[kind], origin + pack)
                flow = packs.plus(packs.load(ring, states, state + pack), flow)
                packs.store(flow, states, state + pack)
        for pack in range(low, high + 1):
            packs.store(packs.zero(ring), states, following + pack)


@borrowing_kernel
def _sweep_rows(
    stop: Array,
    wide: Ring,
    plain: Ring,
    rows: Array,
    starts: Array,
    boundary: Array,
    skew: int,
    bands: _Bands,
    width: int,
    depth: int,
    memory: Array,
    totals: Array,
) -> int:
    """Sets each of the `rows` to -1 when done. Returns 0, or the size that `memory` must reach."""
    kinds, is_dual = len(bands), packs.is_dual(wide)
    has_occupancies = len(bands[0].occupancies) + len(bands[-1].occupancies) > 0
    for i in range(len(rows)):
        number = rows[i]
        if number < 0 or is_set(stop):
            continue
        first, begin = boundary[number, 0], boundary[number, 1]
        last, frames = boundary[number, 2] - first, boundary[number, 3] - begin
        steps, end = take(memory, 0, np.int64, (3, frames + skew * last + 1))
        count = last // _WIDTH + 2
        states, end = take(memory, end, np.float64, (depth, count * packs.size(wide)))
        terms, end = take(memory, end, np.float64, (2, kinds * (count + 1) * packs.size(wide)))
        if end > len(memory):
            return int(end)
        row = _Row(
            number, first, begin, last, frames, skew, starts[number], steps[0], steps[1], steps[2]
        )
        size = _plan(row, width, 0 if bands[-1].room else 1)
        planes, end = take(memory, end, np.float64, (kinds * (1 + is_dual), size))
        if end > len(memory):
            return int(end)
        for kind in range(kinds):
            band = bands[kind]
            _read(row, band, band.scores, band.strides, -np.inf, planes[kind])
            if is_dual:
                _read(row, band, band.direction, band.occupancy_strides, 0.0, planes[kinds + kind])
        score = _advance(stop, wide, row, bands, states, terms, planes)
        if has_occupancies and score > -np.inf and not is_set(stop):
            _retreat(plain, row, bands, states, planes)
            for kind in range(kinds):
                for at in range(size if score > EXTREME else 0):
                    planes[kind, at] = np.nan
                _write(row, bands[kind], planes[kind])
        totals[number], rows[i] = np.nan if score > EXTREME else score, -1
    return 0


def _bands(kinds: list[Kind], *sets: Tensors) -> _Bands:
    """From the scores, directions and occupancies. The last two lie alike in memory."""
    memories, found = [[flat_memory(x) for x in bands] for bands in zip(*sets, strict=True)], []
    for rise, column, steps, room in kinds:
        (scores, direction, out), own = memories[1 - rise], sets[0][1 - rise]
        strides, others = own.stride(), sets[2][1 - rise].stride()
        if column:
            scores = scores[column * strides[3] :]
            direction, out = direction[column * others[3] :], out[column * others[3] :]
        sizes = own.shape[2], rise, steps - 1, room
        found.append(_Band(scores, strides[:3], direction, out, others[:3], *sizes))
    return tuple(found)


def _zeros_like(band: Tensor, rows: int) -> Tensor:
    """NumPy's, whose pages are made only as the threads write them."""
    (_, frames, width, *rest), dtype = band.shape, f"f{band.element_size()}"
    if not rest and band.stride(1) < band.stride(2):
        return torch.from_numpy(np.zeros((rows, width, frames), dtype).transpose(0, 2, 1))
    return torch.from_numpy(np.zeros((rows, frames, width, *rest), dtype))


def sums(lattice: Lattice, with_occupancies: bool, direction: Tensors | None) -> Tensors:
    windows, boundary = lattice.starts, lattice.boundary.numpy(force=True)
    starts = (
        np.zeros(lattice.emit.shape[:2], np.int64) if windows is None else windows.numpy(force=True)
    )
    scores, kinds, rows = (lattice.emit.cpu(), lattice.blank.cpu()), lattice.kinds(), len(boundary)
    gains = out = [_zeros_like(band, rows * with_occupancies) for band in scores]
    if direction is not None:
        gains = [_zeros_like(x, rows).copy_(y) for x, y in zip(scores, direction, strict=True)]
    (_, frames, width, *_), skew = lattice.blank.shape, int(lattice.is_regular)
    depth, totals = 1 << max([kind.steps for kind in kinds]).bit_length(), np.empty(rows)
    rings, shared = _RINGS[direction is not None], (_bands(kinds, scores, gains, out), width, depth)

    def run(job: Array) -> None:
        given, size = (*rings, job, starts, boundary, skew, *shared), 1 << 14
        while size:
            size = stoppably(_sweep_rows, *given, scratch(size), totals)

    work = 2 * len(kinds) * rows * frames * width
    run_jobs(run, dealt_rows(boundary[:, 3], boundary[:, 2], work), work)
    if any(_EXACT < abs(total) < math.inf for total in totals.tolist()):
        return torch_sweeps.sums(lattice, with_occupancies, direction)
    found = torch.from_numpy(totals), *out
    return found if lattice.blank.is_cpu else [x.to(lattice.blank.device) for x in found]


@borrowing_kernel
def _weigh(occupancies: Array, weights: Array, out: Array, begin: int, end: int) -> None:
    size = len(out) // len(weights)
    for row in range(begin, end):
        weight = weights[row]
        for i in range(np.uint64(row * size), np.uint64((row + 1) * size)):
            out[i] = 0.0 if weight == 0.0 or occupancies[i] == 0.0 else weight * occupancies[i]


def weigh(occupancies: Tensor, weights: Tensor) -> Tensor:
    """Its rows must lie one after another, as `sums` leaves them."""
    shares = occupancies.numpy(force=True)
    out, factors = np.empty_like(shares), array_of(weights, shares.dtype)
    work = partial(_weigh, shares.ravel("K"), factors, out.ravel("K"))
    run_in_parts(work, len(shares), shares.size // 4)
    return tensors_like(occupancies, out)[0]
