"""From the history of `triton_sweeps.py` to the posteriors, the loss and its gradient."""

import triton.language as tl

from k2grad.ops.ctc.triton_large import redo_row
from k2grad.ops.ctc.triton_tables import lengths_in, read_plan, tables_of, totals_in
from k2grad.runtime.triton import pairs
from k2grad.runtime.triton.launch import EXTREME, ZERO, Kernel, helper
from k2grad.runtime.triton.packed import admit, split_exp, unpack
from k2grad.runtime.triton.spread import add_tile

FRAME_TILE = tl.constexpr(8)
_SLOT_TILE = tl.constexpr(32)
_ROW_TILE = tl.constexpr(128)
_CLASS_TILE = tl.constexpr(128)
# A kernel takes a reduction as its index here, and 0 for no loss at all.
REDUCTIONS = ("", "none", "sum", "mean")
NONE = REDUCTIONS.index("none")
_NONE, _MEAN = tl.constexpr(NONE), tl.constexpr(REDUCTIONS.index("mean"))


@helper
def _shares(
    forward: tl.tensor, backward: tl.tensor, is_state: tl.tensor, exponent: tl.tensor
) -> tl.tensor:
    """forward * backward / 2 ** exponent"""
    first, second = tl.load(forward, is_state, ZERO), tl.load(backward, is_state, 0.0)
    first_top, second_top = tl.floor(first), tl.floor(second)
    top = first_top + second_top - exponent
    product = (first - first_top + 1.0) * (second - second_top + 1.0)
    return tl.where(is_state & (top > -1000.0), product * unpack(tl.minimum(top, 4.0)), 0.0)


@helper
def _collect_tile(
    out: tl.tensor,
    rows: tl.tensor,
    gap: tl.tensor,
    total: tl.tensor,
    columns: tl.tensor,
    runs: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    frame_stride: tl.tensor,
    class_stride: tl.tensor,
    blank: tl.tensor,
    num_slots: tl.tensor,
    span: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    tile: tl.tensor,
) -> None:
    """One thread adds up a slot's positions, in their order.

    Both sweeps hold a frame's emission, so it is divided out once.
    """
    has_path = tl.abs(total) < EXTREME
    total_value, total_exponent = split_exp(tl.where(has_path, total, 0.0))

    times = begin + tile * FRAME_TILE + tl.arange(0, FRAME_TILE)[:, None]
    is_frame = times < tl.minimum(end, frames)
    is_open = times < tl.where(has_path, tl.minimum(end, frames), 0)
    frame, forward = scores + times * frame_stride, rows + (times - begin + 1) * 2 * span
    backward = forward + gap - 2 * span + length

    _, blank_exponent = split_exp(
        admit(tl.load(frame + blank.to(tl.int64) * class_stride, is_open, 0.0))
    )
    blank_sums, first = tl.zeros((FRAME_TILE, _SLOT_TILE), tl.float64), 0
    while first <= length:
        positions = first + tl.arange(0, _SLOT_TILE)[None, :]
        is_state, exponent = is_open & (positions <= length), blank_exponent + total_exponent
        blank_sums += _shares(forward + positions, backward - positions, is_state, exponent)
        first += _SLOT_TILE
    blank_sum = tl.sum(blank_sums, 1)[:, None]

    first = 0
    while first < num_slots:
        slots = first + tl.arange(0, _SLOT_TILE)[None, :]
        is_slot = slots < num_slots
        labels = tl.load(columns + slots, is_slot, 0)
        ranks, ends = (
            tl.load(runs + slots, is_slot, 0),
            tl.load(runs + num_slots + slots, is_slot, 0),
        )
        is_used = is_frame & (ranks < ends)
        values, exponents = split_exp(admit(tl.load(frame + labels * class_stride, is_used, 0.0)))
        sums, left = tl.zeros((FRAME_TILE, _SLOT_TILE), tl.float64), tl.max(ends - ranks)
        while left > 0:
            positions = tl.load(runs + 2 * num_slots + ranks, ranks < ends, length)
            sums += _shares(
                forward + span + positions, backward + span - 1 - positions,
                is_open & (positions < length), exponents + total_exponent,
            )  # fmt: skip
            ranks, left = ranks + 1, left - 1
        sums = tl.where(labels == blank, blank_sum, sums) / (values * total_value)
        sums = tl.where(is_used, sums + tl.where(total != total, total, 0.0), 0.0)
        tl.store(out + times * num_slots + slots, sums, is_slot & (times < end))
        first += _SLOT_TILE


@helper
def _divisors(reduction: tl.tensor, lengths: tl.tensor, count: tl.tensor) -> tl.tensor:
    """What turns totals into their terms of the loss, as `ctc_reduction` has it."""
    return -tl.where(reduction == _MEAN, tl.maximum(lengths, 1) * count, 1).to(tl.float64)


@helper
def _write_loss(
    loss: tl.tensor,
    totals: tl.tensor,
    lengths: tl.tensor,
    count: tl.tensor,
    reduction: tl.tensor,
    zero_infinity: tl.tensor,
) -> None:
    sums, first = tl.zeros((_ROW_TILE,), tl.float64), 0
    while first < count:
        rows = first + tl.arange(0, _ROW_TILE)
        terms = tl.load(totals + rows, rows < count, 0.0)
        terms /= _divisors(reduction, tl.load(lengths + rows, rows < count, 0), count)
        terms = tl.where(terms == float("inf"), tl.where(zero_infinity != 0, 0.0, terms), terms)
        tl.store(loss + rows, terms, rows < tl.where(reduction == _NONE, count, 0))
        sums += terms
        first += _ROW_TILE
    tl.store(loss, tl.sum(sums, 0), reduction > _NONE)


@Kernel
def collect(
    posteriors: tl.tensor,
    loss: tl.tensor,
    history: tl.tensor,
    tables: tl.tensor,
    log_probs: tl.tensor,
    plan: tl.tensor,
    room: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    class_stride: tl.int64,
    blank: tl.int64,
    num_slots: tl.int64,
    num_rows: tl.int64,
    span: tl.int64,
    begin: tl.int64,
    end: tl.int64,
    count: tl.int64,
    num_frames: tl.int64,
    reduction: tl.int64,
    zero_infinity: tl.int64,
) -> None:
    """Grid (1 + segments x tiles of frames): the loss, and then the posteriors of a block.

    A large row is left to its first program of the first block, which comes last.
    """
    count = count.to(tl.int64)
    totals, tops = totals_in(tables, count)
    if tl.program_id(0) == 0:
        _write_loss(loss, totals, lengths_in(plan, room, count), count, reduction, zero_infinity)
    else:
        tiles = (tl.num_programs(0) - 1) // count
        segment, tile = (tl.program_id(0) - 1) // tiles, (tl.program_id(0) - 1) % tiles
        row, start, frames, spelled, length = read_plan(plan, room, count, segment)
        scores = log_probs + row * row_stride + start * frame_stride
        columns, runs, scratch = tables_of(tables, count, segment, num_slots, span)
        rows, gap = history + segment * num_rows * 2 * span, count * num_rows * 2 * span
        out, total = posteriors + segment * num_frames * num_slots, tl.load(totals + segment)
        is_large = pairs.is_large(total, frames * tl.load(tops + segment, begin < frames, 0.0))
        if is_large & (begin == 0):
            if tile == 0:
                redo_row(
                    out, rows, gap, scratch, columns, runs, scores, spelled, length, frames,
                    frame_stride, class_stride, blank, num_slots, num_rows, num_frames, span,
                )  # fmt: skip
        else:
            _collect_tile(
                out, rows, gap, total, columns, runs, scores, length, frames,
                frame_stride, class_stride, blank, num_slots, span, begin, end, tile,
            )  # fmt: skip


@Kernel
def loss_gradient(
    grad: tl.tensor,
    to_loss: tl.tensor,
    posteriors: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    room: tl.int64,
    frame_stride: tl.int64,
    row_stride: tl.int64,
    num_frames: tl.int64,
    num_classes: tl.int64,
    count: tl.int64,
    num_steps: tl.int64,
    num_slots: tl.int64,
    weight_stride: tl.int64,
    reduction: tl.int64,
) -> None:
    """Grid (rows x tiles of frames). Each row is one segment, so a program owns its frames."""
    count, frame_stride = count.to(tl.int64), frame_stride.to(tl.int64)
    tiles = tl.num_programs(0) // count
    row, begin = tl.program_id(0) // tiles, tl.program_id(0) % tiles * FRAME_TILE
    _, _, frames, _, length = read_plan(plan, room, count, row)
    out = grad + row * row_stride + begin * frame_stride
    times, first = tl.arange(0, FRAME_TILE)[:, None], 0
    while first < num_classes:
        classes = first + tl.arange(0, _CLASS_TILE)[None, :]
        is_entry = (begin + times < num_frames) & (classes < num_classes)
        tl.store(out + times * frame_stride + classes, 0.0, is_entry)
        first += _CLASS_TILE
    tl.debug_barrier()  # each thread now adds to entries that others cleared
    weight = tl.load(to_loss + row * weight_stride) / _divisors(reduction, length, count)
    add_tile(
        out, posteriors + (row * num_steps + begin) * num_slots,
        tables_of(tables, count, row, num_slots, 0)[0], weight,
        tl.minimum(frames - begin, FRAME_TILE), num_slots, frame_stride,
    )  # fmt: skip
