"""The recursion, as one linear recurrence over each row's *slots*.

Counted from the row's first cell, cell (t, s) has slot t * pitch + s * (skew * pitch + 1), where
skew is 1 in a regular lattice. No two cells of a band share a slot, and an arc of kind k always
leads offset[k] >= pitch slots on. So `pitch` slots in a row do not depend on each other:

    beta[i] = logsumexp over k of (score[k, i] + beta[i + offset[k]])
    share[k, i] = exp(score[k, i] + beta[i + offset[k]] - beta[i])
    occupancy[k, i] = share[k, i] * sum over j of occupancy[j, i - offset[j]]

Only `_offsets` and the two kernels that go between bands and slots know what the kinds are.

A score is kept as a *whole* number plus a small *fraction*. Sums of wholes are exact in float64,
and everything else is done on differences, in float32 unless the input is float64. So a total may
be huge, and a card that is slow at float64 does little of it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.lattice import Lattice
from k2grad.runtime.triton.launch import LOWEST, Kernel, bits_of, from_bits, helper, power_of_2
from k2grad.runtime.triton.softmax import exp, log1p, times

_KINDS = 2  # blank, then emit
_TILE = tl.constexpr(512)
_AHEAD = tl.constexpr(4)  # the steps by which a sweep's loads run ahead
# In fewer steps than this, log-probabilities that are no masks cannot add up to 2 ** 53.
_EXACT_STEPS = 8192


@helper
def read_row(boundary: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first position and frame, then the last position and the end frame."""
    at = boundary + 4 * row.to(tl.int64)
    return (
        tl.load(at).to(tl.int32),
        tl.load(at + 1).to(tl.int32),
        tl.load(at + 2).to(tl.int32),
        tl.load(at + 3).to(tl.int32),
    )


@helper
def _slot(t: tl.tensor, s: tl.tensor, pitch: tl.tensor, skew: tl.tensor) -> tl.tensor:
    return (t + skew.to(tl.int32) * s) * pitch.to(tl.int32) + s


@helper
def _offsets(pitch: tl.tensor, KINDS: tl.constexpr) -> tl.tensor:
    return (pitch.to(tl.int32) + tl.arange(0, KINDS))[:, None]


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
    frames: tl.int64,
    late: tl.int64,
    width: tl.int64,
    skew: tl.int64,
    is_constrained: tl.int64,
    pitch: tl.int64,
    slots: tl.int64,
) -> None:
    """Grid (rows x tiles of cells): puts each arc that is not masked in its cell's slot."""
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
    # An arc that leaves the band would reach some other cell's slot.
    goes_on = is_cell & (t + 1 < end + late.to(tl.int32))
    low, _ = _window(starts, floors, row * length + t + 1, goes_on)
    low, high = tl.where(goes_on, low, last), tl.where(goes_on, low + across, last + 1)
    at = 2 * row * slots + _slot(t - begin, s - first, pitch, skew)

    blank += row * row_stride + t.to(tl.int64) * frame_stride + offset.to(tl.int64) * stride
    score, is_arc = _score(blank, is_cell & (t < end) & (s >= low) & (s < high))
    _put(wholes, fractions, at, score, is_arc)

    is_held = tl.where(rises == 1, offset + 1 < across, (t < end) & (s + 1 >= low) & (s + 1 < high))
    emit += row * emit_row_stride + t.to(tl.int64) * emit_frame_stride
    score, is_arc = _score(emit + offset.to(tl.int64) * emit_stride, is_cell & (s < last) & is_held)
    if is_constrained != 0:
        following, is_arc = _score(blank + stride, is_arc & (offset + 1 < across))
        score += following
    if penalty_bits != 0:
        score += 0.5 * from_bits(penalty_bits) * (end - 1 - 2 * t).to(tl.float64)
    _put(wholes, fractions, at + slots, score, is_arc)


@helper
def _arcs(plane: tl.tensor, slot: tl.tensor, is_lane: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(plane + slot, is_lane & (slot >= 0) & (slot < size), float("-inf"))


@Kernel
def transducer_sweep(
    totals: tl.tensor,
    wholes: tl.tensor,
    fractions: tl.tensor,
    beta_wholes: tl.tensor,
    beta_fractions: tl.tensor,
    boundary: tl.tensor,
    skew: tl.int64,
    pitch: tl.int64,
    slots: tl.int64,
    span: tl.int64,
    hands_down: tl.int64,
    KINDS: tl.constexpr,
    LANES: tl.constexpr,
    IS_COMPENSATED: tl.constexpr,
) -> None:
    """Grid (rows). `wholes` become the shares, and with `hands_down` then the occupancies.

    Each row keeps its last `span` betas, in a ring. If it IS_COMPENSATED, what a sum of wholes
    loses past 2 ** 53 goes to the fraction.
    """
    kind: tl.constexpr = fractions.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    first, begin, last, end = read_row(boundary, row)
    size, offsets = _slot(end - begin, last - first, pitch, skew), _offsets(pitch, KINDS)
    plane = ((row * KINDS + tl.arange(0, KINDS)) * slots)[:, None]
    wholes, fractions, ring = wholes + plane, fractions + plane, span.to(tl.int32) - 1
    beta_wholes, beta_fractions = beta_wholes + row * span, beta_fractions + row * span
    step, lanes = tl.minimum(pitch.to(tl.int32), LANES), tl.arange(0, LANES)[None, :]
    is_lane = lanes < step
    tl.store(beta_wholes + (size & ring), 0.0)
    tl.store(beta_fractions + (size & ring), 0.0)
    tl.debug_barrier()  # the last cell's beta is for all to read

    top = size - step
    w0, f0 = _arcs(wholes, top + lanes, is_lane, size), _arcs(fractions, top + lanes, is_lane, size)
    ahead = top - step + lanes
    w1, f1 = _arcs(wholes, ahead, is_lane, size), _arcs(fractions, ahead, is_lane, size)
    while top + step > 0:
        for _ in tl.static_range(2):
            slot, arc_whole, arc_fraction, w0, f0 = top + lanes, w0, f0, w1, f1
            w1 = _arcs(wholes, slot - 2 * step, is_lane, size)
            f1 = _arcs(fractions, slot - 2 * step, is_lane, size)
            is_arc, onward = arc_whole > float("-inf"), (slot + offsets) & ring
            before = tl.load(beta_wholes + onward, is_arc, 0.0)
            small = tl.load(beta_fractions + onward, is_arc, 0.0) + arc_fraction
            large = before + arc_whole.to(tl.float64)
            if IS_COMPENSATED:
                part = large - before
                small += ((before - (large - part)) + (arc_whole.to(tl.float64) - part)).to(kind)
            whole = tl.max(large, 0)[None, :]
            gap = (large - whole).to(kind)
            is_live = gap > float("-inf")
            terms = tl.where(is_live, gap + small, float("-inf"))
            largest = tl.max(terms, 0)[None, :]
            is_top = terms == largest
            terms = exp(terms - largest)
            rest = tl.sum(tl.where(is_top, 0.0, terms), 0) + (tl.sum(is_top.to(kind), 0) - 1.0)
            fraction = largest + log1p(rest)[None, :]
            carry = tl.where(tl.abs(fraction) < float("inf"), tl.floor(fraction + 0.5), 0.0)
            carried = whole + carry.to(tl.float64)
            if IS_COMPENSATED:
                carry = (carried - whole).to(kind)
            is_slot = is_lane & (slot >= 0)
            tl.store(beta_wholes + (slot & ring), carried, is_slot)
            tl.store(beta_fractions + (slot & ring), fraction - carry, is_slot)
            tl.debug_barrier()  # the next step reads what other threads wrote
            # The largest share is 1 less the others, so that no bias adds up over the frames.
            shares = terms * (1.0 - rest / (1.0 + rest))[None, :]
            tl.store(wholes + slot, tl.where(is_live, shares, 0.0), is_slot)
            top -= step
    total = tl.load(beta_wholes)
    total += tl.where(total == float("-inf"), 0.0, tl.load(beta_fractions).to(tl.float64))
    tl.store(totals + row, total)

    tl.debug_barrier()  # the shares are now read by other threads than wrote them
    size, low = size * hands_down.to(tl.int32), 0
    s0, s1 = _arcs(wholes, lanes, is_lane, size), _arcs(wholes, lanes + step, is_lane, size)
    s2 = _arcs(wholes, lanes + 2 * step, is_lane, size)
    s3 = _arcs(wholes, lanes + 3 * step, is_lane, size)
    while low < size:
        for _ in tl.static_range(_AHEAD):
            slot, share, s0, s1, s2 = low + lanes, s0, s1, s2, s3
            s3 = _arcs(wholes, slot + _AHEAD * step, is_lane, size)
            is_slot = is_lane & (slot < size)
            entering = tl.load(wholes + (slot - offsets), is_slot & (slot >= offsets), 0.0)
            mass = tl.sum(entering, 0)[None, :] + tl.where(slot == 0, 1.0, 0.0)
            tl.store(wholes + slot, tl.where(mass == 0.0, 0.0, share * mass), is_slot)
            tl.debug_barrier()  # the next step reads what other threads wrote
            low += step


@helper
def _occupancy(address: tl.tensor, is_arc: tl.tensor, total: tl.tensor) -> tl.tensor:
    found = tl.load(address, is_arc & (total > float("-inf")), 0.0)
    return tl.where(is_arc & (total != total), float("nan"), found)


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
        at = wholes + 2 * row * slots + _slot(t - begin, s - first, pitch, skew)
        stay = _occupancy(at, is_cell & (t < end), total)
        emit = _occupancy(at + slots, is_cell & (s < last), total)
        if px is not None:
            steps = length + skew.to(tl.int32)
            is_entry = (t < steps) & (offset < count - 1)
            tl.store(px + row * (count - 1) * steps + (offset * steps + t), emit, is_entry)
            is_entry = (t < length) & (offset < count)
            tl.store(py + row * count * length + (offset * length + t), stay, is_entry)
        if is_constrained != 0:  # the emit arc before it paid for this blank too
            is_next = is_cell & (offset > 0) & (s > first) & (s > floor)
            stay += _occupancy(at + slots - 1, is_next, total)
        cell = row * (frames + late) * emit_width + (t * emit_width.to(tl.int32) + offset)
        tl.store(emit_grads + cell, emit, (t < length + late) & (offset < emit_width))
        cell = row * frames * width + (t * count + offset)
        tl.store(blank_grads + cell, stay, (t < length) & (offset < count))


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

    def collect(self, loss: Tensor | None, divisor: int, *outputs: Tensor | None) -> None:
        """Fill the loss, and the two bands of gradients and px and py, where they are given."""
        rows, (frames, _, width, *_), emit = len(self.totals), self.sizes, outputs[0]
        down, across = (32, 32) if self.band[0] is None else (128, 8)
        tiles = 0 if emit is None else (frames // down + 1) * -(-width // across)
        if emit is None:
            outputs = self.occupancies, self.occupancies, None, None  # never written
        collect_occupancies(
            1 + rows * tiles, self.totals, self.occupancies, loss, *outputs, *self.band,
            rows, divisor, 0 if emit is None else emit.shape[2], *self.sizes, down, across,
        )  # fmt: skip


def sweep(
    lattice: Lattice, hands_down: bool, is_constrained: bool = False, delay_penalty: float = 0.0
) -> Swept:
    emit, blank, starts, boundary, symbols, is_regular, is_double = lattice
    (rows, frames, width), skew = blank.shape, int(is_regular)
    late, kind = emit.shape[1] - frames, torch.float64 if is_double else torch.float32
    # Cells that would share a slot are `pitch` positions and more than `pitch` frames apart.
    pitch = min(width, frames + 1) if is_regular else width
    slots = (frames + skew * symbols) * pitch + symbols + 1
    wholes = blank.new_full((rows, _KINDS, slots), -torch.inf, dtype=kind)
    fractions, lanes = torch.empty_like(wholes), 32 if pitch <= 32 else 128
    band = starts, None if starts is None else starts.cummax(1)[0], boundary
    sizes = frames, late, width, skew, int(is_constrained), pitch, slots
    arrange_arcs(
        rows * -(-(frames + late) * width // _TILE.value), wholes, fractions,
        emit.resolve_neg(), blank.resolve_neg(), *band, *emit.stride(), *blank.stride(),
        bits_of(delay_penalty), *sizes,
    )  # fmt: skip
    span = power_of_2(2 * pitch + 2)
    totals = blank.new_empty(rows, dtype=torch.float64)
    betas = totals.new_empty(rows * span), wholes.new_empty(rows * span)
    # A caller's own scores, which are not float64 unless the sums are, may be huge in any number.
    is_compensated = frames + symbols > _EXACT_STEPS or blank.dtype == kind
    transducer_sweep(
        rows, totals, wholes, fractions, *betas, boundary, skew, pitch, slots, span,
        int(hands_down), _KINDS, lanes, is_compensated, warps=lanes // 32,
    )  # fmt: skip
    return Swept(totals, wholes, band, sizes)


def weigh(slopes: Tensor, weights: Tensor) -> Tensor:
    out, (rows, frames, width) = slopes.new_empty(slopes.shape), slopes.shape
    weigh_rows(
        rows * -(-frames * width // _TILE.value), out, slopes.contiguous(), weights.resolve_neg(),
        weights.stride(0), frames * width,
    )  # fmt: skip
    return out
