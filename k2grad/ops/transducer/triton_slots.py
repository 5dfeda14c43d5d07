"""Moves arcs from their bands into the slots of `triton_sweeps.py`, and occupancies back."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.lattice import Lattice, Options
from k2grad.ops.transducer.triton_sweeps import duration_of, read_row, slot_of, transducer_sweep
from k2grad.runtime.triton.launch import LOWEST, Kernel, bits_of, from_bits, helper, power_of_2
from k2grad.runtime.triton.softmax import times

_TILE = tl.constexpr(512)
# In fewer steps than this, log-probabilities that are no masks cannot add up to 2 ** 53.
_EXACT_STEPS = 8192


@helper
def _window(
    starts: tl.tensor, floors: tl.tensor, at: tl.tensor, is_frame: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a frame's window starts, and the lowest position that a path can have in it."""
    start, floor = 0, 0
    if starts is not None:
        start = tl.load(starts + at, is_frame, 0).to(tl.int32)
        floor = tl.load(floors + at, is_frame, 0).to(tl.int32)
    return start, floor


@helper
def _score(address: tl.tensor, is_arc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An arc's score, and whether it is there and not masked."""
    score = tl.load(address, is_arc, float("-inf")).to(tl.float64)
    return score, ~(score < tl.full((), LOWEST, tl.float64))


@helper
def _put(
    wholes: tl.tensor, fractions: tl.tensor, at: tl.tensor, score: tl.tensor, is_arc: tl.tensor
) -> None:
    """NaN and +inf become a fraction of NaN, which only a whole of -inf absorbs."""
    whole = tl.floor(score.to(wholes.dtype.element_ty) + 0.5)
    fraction = (score - whole.to(tl.float64)).to(wholes.dtype.element_ty)
    is_finite = tl.abs(fraction) < float("inf")
    tl.store(wholes + at, tl.where(is_finite, whole, 0.0), is_arc)
    tl.store(fractions + at, tl.where(is_finite, fraction, float("nan")), is_arc)


@Kernel
def arrange_arcs(
    wholes: tl.tensor,
    fractions: tl.tensor,
    emit: tl.tensor,
    blank: tl.tensor,
    starts: tl.tensor,
    floors: tl.tensor,
    boundary: tl.tensor,
    emit_row_stride: tl.int64,
    emit_frame_stride: tl.int64,
    emit_stride: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    stride: tl.int64,
    penalty_bits: tl.int64,
    sigma_bits: tl.int64,
    frames: tl.int64,
    late: tl.int64,
    width: tl.int64,
    skew: tl.int64,
    is_constrained: tl.int64,
    pitch: tl.int64,
    slots: tl.int64,
    DURATIONS: tl.constexpr,
    KINDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INSTANT: tl.constexpr,
) -> None:
    """Grid (rows x tiles of cells): puts each arc that is not masked in its cell's slot.

    The bands have COLUMNS durations, or none. The column INSTANT, if there is one, is that of 0.
    """
    length, across, rises = (frames + late).to(tl.int32), width.to(tl.int32), skew.to(tl.int32)
    tiles = (length * across + _TILE - 1) // _TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    cell = tl.program_id(0) % tiles * _TILE + tl.arange(0, _TILE)
    first, begin, last, end = read_row(boundary, row)
    # Threads go along the anti-diagonals, so that their slots lie side by side.
    offset = cell % across
    t = cell // across - tl.where(across <= length, rises, 0) * offset
    t = tl.where(t < 0, t + length, t)
    is_cell = (cell < length * across) & (t >= begin) & (t < end + late.to(tl.int32))
    start, floor = _window(starts, floors, row * length + t, is_cell)
    s = start + offset
    is_cell = is_cell & (s >= first) & (s >= floor) & (s <= last)
    at = (KINDS + 1) * row * slots + slot_of(t - begin, s - first, pitch, skew)
    blank += row * row_stride + t.to(tl.int64) * frame_stride + offset.to(tl.int64) * stride
    emit += row * emit_row_stride + t.to(tl.int64) * emit_frame_stride
    emit += offset.to(tl.int64) * emit_stride
    gain = tl.zeros((_TILE,), tl.float64) - from_bits(sigma_bits)
    if penalty_bits != 0:
        gain += 0.5 * from_bits(penalty_bits) * (end - 1 - 2 * t).to(tl.float64)

    if COLUMNS:
        for column in tl.static_range(COLUMNS):
            if column == INSTANT:
                score, is_arc = _score(emit + column, is_cell & (s < last))
                _put(wholes, fractions, at + KINDS * slots, score + gain, is_arc)
            else:
                index = column - (column > INSTANT)
                arrival = t + duration_of(DURATIONS, column - (column > INSTANT), frames)
                lands = (arrival < end) | ((arrival == end) & (s == last))
                score, is_arc = _score(blank + column, is_cell & lands)
                _put(
                    wholes, fractions, at + 2 * index * slots, score - from_bits(sigma_bits), is_arc
                )
                score, is_arc = _score(emit + column, is_cell & (s < last) & (arrival < end))
                _put(wholes, fractions, at + (2 * index + 1) * slots, score + gain, is_arc)
    else:
        # An arc that leaves the band would reach some other cell's slot.
        goes_on = is_cell & (t + 1 < end + late.to(tl.int32))
        low, _ = _window(starts, floors, row * length + t + 1, goes_on)
        low, high = tl.where(goes_on, low, last), tl.where(goes_on, low + across, last + 1)
        score, is_arc = _score(blank, is_cell & (t < end) & (s >= low) & (s < high))
        _put(wholes, fractions, at, score, is_arc)
        lands = tl.where(
            rises == 1, offset + 1 < across, (t < end) & (s + 1 >= low) & (s + 1 < high)
        )
        score, is_arc = _score(emit, is_cell & (s < last) & lands)
        if is_constrained != 0:
            following, is_arc = _score(blank + stride, is_arc & (offset + 1 < across))
            score += following
        _put(wholes, fractions, at + slots, score + gain, is_arc)


@helper
def _occupancy(address: tl.tensor, is_arc: tl.tensor, total: tl.tensor) -> tl.tensor:
    total = tl.where(is_arc, total, float("-inf"))
    found = tl.load(address, total > float("-inf"), 0.0)
    return tl.where(total != total, float("nan"), found)


@helper
def _write_loss(loss: tl.tensor, totals: tl.tensor, rows: tl.tensor, divisor: tl.tensor) -> None:
    """With a divisor of 0, each row's own."""
    sums, low = tl.zeros((128,), tl.float64), 0
    while low < rows:
        at = low + tl.arange(0, 128)
        losses = 0.0 - tl.load(totals + at, at < rows, 0.0)
        tl.store(loss + at, losses, at < tl.where(divisor == 0, rows, 0))
        sums += losses
        low += 128
    if divisor != 0:
        tl.store(loss, tl.sum(sums, 0) / divisor.to(tl.float64))


@Kernel
def collect_occupancies(
    totals: tl.tensor,
    wholes: tl.tensor,
    loss: tl.tensor,
    emit_grads: tl.tensor,
    blank_grads: tl.tensor,
    px: tl.tensor,
    py: tl.tensor,
    starts: tl.tensor,
    floors: tl.tensor,
    boundary: tl.tensor,
    rows: tl.int64,
    divisor: tl.int64,
    emit_width: tl.int64,
    frames: tl.int64,
    late: tl.int64,
    width: tl.int64,
    skew: tl.int64,
    is_constrained: tl.int64,
    pitch: tl.int64,
    slots: tl.int64,
    KINDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INSTANT: tl.constexpr,
    FRAMES: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """Grid (1 + rows x tiles of frames x tiles of positions). The first program writes the loss.

    The others write the totals' gradients as bands, and the occupancies as k2's px and py.
    """
    if tl.program_id(0) == 0:
        if loss is not None:
            _write_loss(loss, totals, rows, divisor)
    else:
        length, count, program = frames.to(tl.int32), width.to(tl.int32), tl.program_id(0) - 1
        down, across = length // FRAMES + 1, (count + POSITIONS - 1) // POSITIONS
        row = (program // (across * down)).to(tl.int64)
        t = (program // across % down * FRAMES + tl.arange(0, FRAMES))[:, None]
        offset = (program % across * POSITIONS + tl.arange(0, POSITIONS))[None, :]
        first, begin, last, end = read_row(boundary, row)
        total = tl.load(totals + row).to(tl.float32)
        is_frame = (t >= begin) & (t < end + late.to(tl.int32))
        start, floor = _window(starts, floors, row * (frames + late) + t, is_frame)
        s = start + offset
        is_cell = is_frame & (offset < count) & (s >= first) & (s >= floor) & (s <= last)
        at = wholes + (KINDS + 1) * row * slots + slot_of(t - begin, s - first, pitch, skew)
        emit_cell = row * (frames + late) * emit_width + (t * emit_width.to(tl.int32) + offset)
        cell, columns = row * frames * width + (t * count + offset), COLUMNS if COLUMNS else 1
        for column in tl.static_range(COLUMNS if COLUMNS else 1):
            plane = at + 2 * (column - (column > INSTANT)) * slots
            if COLUMNS == 0:
                stay = _occupancy(at, is_cell & (t < end), total)
                emit = _occupancy(at + slots, is_cell & (s < last), total)
            elif column == INSTANT:
                emit = _occupancy(at + KINDS * slots, is_cell & (s < last), total)
                stay = tl.zeros_like(emit)
            else:
                stay = _occupancy(plane, is_cell, total)
                emit = _occupancy(plane + slots, is_cell & (s < last), total)
            if px is not None:
                steps = length + skew.to(tl.int32)
                is_entry = (t < steps) & (offset < count - 1)
                tl.store(px + row * (count - 1) * steps + (offset * steps + t), emit, is_entry)
                is_entry = (t < length) & (offset < count)
                tl.store(py + row * count * length + (offset * length + t), stay, is_entry)
            if is_constrained != 0:  # the emit arc before it paid for this blank too
                is_next = is_cell & (offset > 0) & (s > first) & (s > floor)
                stay += _occupancy(at + slots - 1, is_next, total)
            is_entry = (t < length + late) & (offset < emit_width)
            tl.store(emit_grads + (emit_cell * columns + column), emit, is_entry)
            tl.store(blank_grads + (cell * columns + column), stay, (t < length) & (offset < count))


@Kernel
def weigh_rows(
    out: tl.tensor, values: tl.tensor, weights: tl.tensor, stride: tl.int64, size: tl.int64
) -> None:
    """Grid (rows x tiles)."""
    tiles = (size.to(tl.int32) + _TILE - 1) // _TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    at = tl.program_id(0) % tiles * _TILE + tl.arange(0, _TILE)
    given = tl.load(values + row * size + at, at < size, 0.0)
    weight = tl.load(weights + row * stride).to(given.dtype)
    tl.store(out + row * size + at, times(given, weight), at < size)


class Swept(NamedTuple):
    totals: Tensor
    occupancies: Tensor  # by slot
    band: tuple[Tensor | None, ...]  # the starts, their running maximum, and the boundary
    sizes: tuple[int, ...]  # as the kernels' last arguments
    arcs: tuple[int, int, int]  # KINDS, COLUMNS and INSTANT

    def collect(self, loss: Tensor | None, divisor: int, *outputs: Tensor | None) -> None:
        """Fill the loss, and the two bands of gradients and px and py, where they are given."""
        rows, (frames, _, width, *_), emit = len(self.totals), self.sizes, outputs[0]
        down, across = (32, 32) if self.band[0] is None else (128, 8)
        tiles = 0 if emit is None else (frames // down + 1) * -(-width // across)
        if emit is None:
            outputs = self.occupancies, self.occupancies, None, None  # never written
        collect_occupancies(
            1 + rows * tiles, self.totals, self.occupancies, loss, *outputs, *self.band,
            rows, divisor, 0 if emit is None else emit.shape[2], *self.sizes, *self.arcs,
            down, across,
        )  # fmt: skip


def sweep(lattice: Lattice, hands_down: bool, options: Options | None = None) -> Swept:
    """It applies the `options` that change arcs."""
    emit, blank, starts, boundary, symbols, is_regular, is_double, durations = lattice
    rnnt_type, delay_penalty, _, _, sigma = options or ("", 0.0, "", False, 0.0)
    (rows, frames, width), skew = blank.shape[:3], int(is_regular)
    late, kind = emit.shape[1] - frames, torch.float64 if is_double else torch.float32
    digits, arcs = 0, (1, 0, 0)
    if durations:
        emit, blank, lasting = emit.contiguous(), blank.contiguous(), [d for d in durations if d]
        digits = sum(each << 32 * i for i, each in enumerate(lasting))
        arcs = power_of_2(2 * len(lasting)), len(durations), [*durations, 0].index(0)
    # Cells that would share a slot are `pitch` positions and more than `pitch` frames apart.
    pitch = min(width, frames + 1) if is_regular else width
    slots = (frames + skew * symbols) * pitch + symbols + 1
    wholes = blank.new_full((rows, arcs[0] + 1, slots), -torch.inf, dtype=kind)
    fractions, lanes = torch.empty_like(wholes), 32 if pitch <= 32 else 128
    band = starts, None if starts is None else starts.cummax(1)[0], boundary
    sizes = frames, late, width, skew, int(rnnt_type == "constrained"), pitch, slots
    arrange_arcs(
        rows * -(-(frames + late) * width // _TILE.value), wholes, fractions,
        emit.resolve_neg(), blank.resolve_neg(), *band, *emit.stride()[:3], *blank.stride()[:3],
        bits_of(delay_penalty), bits_of(sigma), *sizes, digits, *arcs,
    )  # fmt: skip
    span = power_of_2((min(max(durations, default=0), frames + 1) + 2) * pitch + 2)
    totals = blank.new_empty(rows, dtype=torch.float64)
    betas = totals.new_empty(rows * span), wholes.new_empty(rows * span)
    # A caller's own scores, which are not float64 unless the sums are, may be huge in any number.
    is_compensated = frames + symbols > _EXACT_STEPS or blank.dtype == kind
    transducer_sweep(
        rows, totals, wholes, fractions, *betas, boundary, frames, skew, pitch, slots, span,
        int(hands_down), digits, arcs[0], lanes, is_compensated, warps=lanes // 32,
    )  # fmt: skip
    return Swept(totals, wholes, band, sizes, arcs)


def weigh(occupancies: Tensor, weights: Tensor) -> Tensor:
    out, size = occupancies.new_empty(occupancies.shape), math.prod(occupancies.shape[1:])
    weigh_rows(
        len(out) * -(-size // _TILE.value), out, occupancies.contiguous(), weights.resolve_neg(),
        weights.stride(0), size,
    )  # fmt: skip
    return out
