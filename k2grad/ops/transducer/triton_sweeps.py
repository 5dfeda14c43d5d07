"""The recursion on log scores. One program has one row and one direction.

It goes by *steps*: a frame, or in a regular lattice a frame plus a position. The cells of a step
depend only on the step before, which they read from the history, so a row can have any size.
A history is a contiguous band like `blank`, with the frames of `emit`.
"""

import triton.language as tl

from k2grad.runtime.triton.launch import EXTREME, LOWEST, POISON, ZERO, Kernel, helper

TILE = tl.constexpr(128)


@helper
def _read_row(boundary: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    at = boundary + 4 * row
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@helper
def _locate(
    starts: tl.tensor, time: tl.tensor, position: tl.tensor, is_asked: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A cell's offset in its frame's window, and whether the window holds it."""
    offset = position - tl.load(starts + time, is_asked, 0)
    return offset, is_asked & (offset >= 0) & (offset < width)


@helper
def _score(address: tl.tensor, is_arc: tl.tensor) -> tl.tensor:
    score = tl.load(address, is_arc, float("-inf")).to(tl.float64)
    is_mask = score < tl.full((), LOWEST, tl.float64)
    return tl.where(is_mask, ZERO, tl.where(score < EXTREME, score, POISON))


@helper
def _log_add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(x, y) + tl.log(1.0 + tl.exp(-tl.abs(x - y))), ZERO)


@helper
def _onward(
    history: tl.tensor,
    starts: tl.tensor,
    time: tl.tensor,
    position: tl.tensor,
    is_arc: tl.tensor,
    last: tl.tensor,
    end: tl.tensor,
    late: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The backward score of the cell that an arc reaches. The last cell need not be in the band."""
    offset, is_held = _locate(starts, time, position, is_arc & (time < end + late), width)
    score = tl.load(history + time * width + offset, is_held, 0.0)
    return tl.where((time == end) & (position == last), 0.0, tl.where(is_held, score, ZERO))


@Kernel
def sweep(
    history: tl.tensor,
    totals: tl.tensor,
    emit: tl.tensor,
    blank: tl.tensor,
    starts: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    late: tl.int64,
    width: tl.int64,
    emit_width: tl.int64,
    skew: tl.int64,
) -> None:
    """Grid (rows, directions): backward, which gives the total, and then forward."""
    row, is_forward = tl.program_id(0).to(tl.int64), tl.program_id(1) == 1
    first, begin, last, end = _read_row(boundary, row)
    starts += row * (frames + late)
    emit += row * (frames + late) * emit_width
    blank += row * frames * width
    history += (row + tl.program_id(1) * tl.num_programs(0)) * (frames + late) * width
    steps, done = end - begin + skew * (last - first) + 1, 0 * row
    while done < steps:
        step, low = tl.where(is_forward, done, steps - 1 - done), first
        while low <= last:
            s = low + tl.arange(0, TILE)
            t = begin + step - skew * (s - first)
            is_cell = (s <= last) & (t >= begin) & (t < end + late)
            offset, is_cell = _locate(starts, t, s, is_cell, width)
            if is_forward:
                t_emit = t - 1 + skew
                at, is_arc = _locate(starts, t - 1, s, is_cell & (t > begin), width)
                by_blank = tl.load(history + (t - 1) * width + at, is_arc, 0.0)
                by_blank += _score(blank + (t - 1) * width + at, is_arc)
                is_arc = is_cell & (s > first) & (t_emit >= begin)
                at, is_arc = _locate(starts, t_emit, s - 1, is_arc, emit_width)
                by_emit = tl.load(history + t_emit * width + at, is_arc, 0.0)
                by_emit += _score(emit + t_emit * emit_width + at, is_arc)
                score = tl.where((t == begin) & (s == first), 0.0, _log_add(by_blank, by_emit))
            else:
                is_arc = is_cell & (t < end)
                by_blank = _onward(history, starts, t + 1, s, is_arc, last, end, late, width)
                by_blank += _score(blank + t * width + offset, is_arc)
                is_arc = is_cell & (s < last) & (offset < emit_width)
                t_emit = t + 1 - skew
                by_emit = _onward(history, starts, t_emit, s + 1, is_arc, last, end, late, width)
                by_emit += _score(emit + t * emit_width + offset, is_arc)
                score = _log_add(by_blank, by_emit)
            tl.store(history + t * width + offset, score, is_cell)
            low += TILE
        tl.debug_barrier()  # the next step reads what other threads wrote
        done += 1
    if tl.program_id(1) == 0:
        total = _onward(history, starts, begin, first, begin <= end, last, end, late, width)
        total = tl.where(total < -EXTREME, float("-inf"), total)
        tl.store(totals + row, tl.where(total > EXTREME, float("nan"), total))


@helper
def _share(through: tl.tensor, total: tl.tensor, is_arc: tl.tensor) -> tl.tensor:
    share = tl.where(total == total, tl.exp(tl.minimum(through - total, 0.0)), total)
    return tl.where(total == float("-inf"), 0.0, tl.where(is_arc, share, 0.0))


@Kernel
def occupancies(
    emit_shares: tl.tensor,
    blank_shares: tl.tensor,
    history: tl.tensor,
    totals: tl.tensor,
    emit: tl.tensor,
    blank: tl.tensor,
    starts: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    late: tl.int64,
    width: tl.int64,
    emit_width: tl.int64,
    skew: tl.int64,
    rows: tl.int64,
) -> None:
    """Grid (rows x tiles of cells)."""
    size = (frames.to(tl.int64) + late) * width
    tiles = (size + TILE - 1) // TILE
    row, cell = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    first, begin, last, end = _read_row(boundary, row)
    starts += row * (frames + late)
    history += row * size
    t, offset, total = cell // width, cell % width, tl.load(totals + row)
    is_cell = (t >= begin) & (t < end + late)
    s = tl.load(starts + t, is_cell, 0) + offset
    is_cell = is_cell & (s >= first) & (s <= last)
    before = tl.load(history + rows * size + cell, is_cell, 0.0)

    is_arc, at = is_cell & (t < end), row * frames * width + cell
    after = _onward(history, starts, t + 1, s, is_arc, last, end, late, width)
    share = _share(before + _score(blank + at, is_arc) + after, total, is_arc)
    tl.store(blank_shares + at, share, t < frames)

    is_arc = is_cell & (s < last) & (offset < emit_width)
    at = (row * (frames + late) + t) * emit_width + offset
    after = _onward(history, starts, t + 1 - skew, s + 1, is_arc, last, end, late, width)
    share = _share(before + _score(emit + at, is_arc) + after, total, is_arc)
    tl.store(emit_shares + at, share, (cell < size) & (offset < emit_width))
