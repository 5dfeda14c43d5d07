"""The CTC stencil. One program has one segment and one direction, with its states in registers.

Position u of a target of U tokens has two states: the blank before token u, and token u. The
backward sweep is the forward one, on the target and the frames reversed. A row of history holds
the blanks, then the tokens: packed in the log semiring, and as scores in the tropical one.

`triton_tables.py` describes the `plan` and the `tables`.
"""

import triton.language as tl

from k2grad.ops.ctc.triton_large import redo_row
from k2grad.ops.ctc.triton_tables import lengths_in, read_plan, tables_of, totals_in
from k2grad.runtime.triton import pairs
from k2grad.runtime.triton.launch import EXTREME, HAS_GATHER, ZERO, Kernel, helper
from k2grad.runtime.triton.packed import LN2, admit, pack, split_exp, unpack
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
def _group_positions(
    tokens: tl.tensor,
    length: tl.tensor,
    blank: tl.tensor,
    columns: tl.tensor,
    runs: tl.tensor,
    num_slots: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    """Sort the positions by class, where position U stands for the blank.

    `runs` gets where each slot's run begins, then where it ends, then the sorted positions.
    """
    positions, order = tl.arange(0, SPAN), runs + 2 * num_slots
    is_used = positions <= length
    keys = tl.load(tokens + positions, positions < length, blank) * SPAN + positions
    ranks, other = (blank * SPAN + length < keys).to(tl.int32), 0
    while other < length:
        ranks += (tl.load(tokens + other) * SPAN + other < keys).to(tl.int32)
        other += 1
    tl.store(order + ranks, positions, is_used)
    first = 0
    while first < num_slots:  # an unused slot has class 0 and an empty run
        unused = first + positions
        tl.store(columns + unused, 0, unused < num_slots)
        tl.store(runs + unused, 0, unused < num_slots)
        tl.store(runs + num_slots + unused, 0, unused < num_slots)
        first += SPAN
    tl.debug_barrier()  # each thread now reads, and overwrites, entries that others wrote
    here = tl.load(order + positions, is_used, length)
    before = tl.load(order + positions - 1, is_used & (positions > 0), length)
    labels = tl.load(tokens + here, here < length, blank)
    is_new = labels != tl.load(tokens + before, before < length, blank)
    begins = is_used & (is_new | (positions == 0))
    slots = tl.cumsum(begins.to(tl.int32), 0) - 1
    tl.store(columns + slots, labels, begins)
    tl.store(runs + slots, positions, begins)
    tl.store(runs + num_slots + slots - 1, positions, begins & (positions > 0))
    tl.store(runs + num_slots + slots, positions + 1, positions == length)


@helper
def _shift_by_gather(tokens: tl.tensor, exchange: tl.tensor, parity: tl.tensor) -> tl.tensor:
    """The gather brings its own shuffles or barriers."""
    return tl.gather(tokens, tl.maximum(tl.arange(0, tokens.shape[0]) - 1, 0), 0)


@helper
def _shift_through_memory(tokens: tl.tensor, exchange: tl.tensor, parity: tl.tensor) -> tl.tensor:
    """Frames take turns at two rows, so a thread that runs ahead overwrites nothing unread."""
    positions = tl.arange(0, tokens.shape[0])
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    row = exchange + (2 * program + parity) * tokens.shape[0]
    # For AMD, Triton 3.0 and 3.1 crash on a store of a loop's bare variable.
    tl.store(row + positions, tl.where(positions < tokens.shape[0] - 1, tokens, ZERO))
    tl.debug_barrier()  # each thread now reads what its neighbour wrote
    return tl.load(row + tl.maximum(positions - 1, 0))


# Moves the tokens one position on, which is all that passes between a sweep's threads.
_shift = _shift_by_gather if HAS_GATHER else _shift_through_memory


@helper
def _step(
    blanks: tl.tensor,
    tokens: tl.tensor,
    before: tl.tensor,
    blank_score: tl.tensor,
    token_scores: tl.tensor,
    can_skip: tl.tensor,
    LOG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    before = tl.where(tl.arange(0, tokens.shape[0]) > 0, before, ZERO)
    skipping = tl.where(can_skip, before, ZERO)
    to_blank = tl.maximum(blanks, before)
    to_token = tl.maximum(tl.maximum(blanks, tokens), skipping)
    if LOG:
        to_blank, to_token = tl.floor(to_blank), tl.floor(to_token)
        blank_sums = unpack(blanks - to_blank) + unpack(before - to_blank)
        sums = unpack(blanks - to_token) + unpack(tokens - to_token) + unpack(skipping - to_token)
        blank_value, blank_exponent = split_exp(admit(blank_score))
        values, exponents = split_exp(admit(token_scores))
        blanks = pack(blank_sums * blank_value, to_blank + blank_exponent)
        tokens = pack(sums * values, to_token + exponents)
    else:
        blanks, tokens = to_blank + admit(blank_score), to_token + admit(token_scores)
    return blanks, tokens


@helper
def _write_total(
    total: tl.tensor, blanks: tl.tensor, tokens: tl.tensor, length: tl.tensor, LOG: tl.constexpr
) -> None:
    positions = tl.arange(0, tokens.shape[0])
    blank = tl.max(tl.where(positions == length, blanks, ZERO), 0)
    token = tl.max(tl.where(positions == length - 1, tokens, ZERO), 0)
    score = tl.maximum(blank, token)
    if LOG:
        top = tl.floor(score)
        score = tl.log(unpack(blank - top) + unpack(token - top)) + top * tl.full(
            (), LN2, tl.float64
        )
    score = tl.where(score < -EXTREME, float("-inf"), score)
    tl.store(total, tl.where(score > EXTREME, float("nan"), score))


@Kernel
def sweep(
    history: tl.tensor,
    exchange: tl.tensor,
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
    LOG: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid (segments, tasks): forward, backward, and grouping the positions into `tables`.

    In the tropical semiring the tasks are forward sweeps, of windows of a long target. A path moves
    one position a frame, so for under OVERLAP frames a window is right past its first OVERLAP
    positions, and writes only those. Windows read each other's rows at the next launch alone.

    `exchange` is None, or two rows of SPAN for each program where Triton has no `gather`.
    """
    segment, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    row, start, frames, spelled, length = read_plan(plan, room, count, segment)
    totals, tops = totals_in(tables, count)
    if LOG:
        task, window = tl.program_id(1), 0
    else:
        task, window = tl.program_id(2), tl.program_id(1) * (SPAN - OVERLAP)  # task 0
    if task == 2:
        columns, runs, _ = tables_of(tables, count, segment, num_slots, span)
        _group_positions(spelled, length, blank, columns, runs, num_slots, SPAN)
    elif (begin < frames) | (begin == 0):
        is_forward, stop = task == 0, tl.minimum(end, frames)
        way = tl.where(is_forward, 1, -1)
        positions, first = window + tl.arange(0, SPAN), window + tl.minimum(window, 1) * OVERLAP
        is_own, is_token = (first <= positions) & (positions <= length), positions < length
        indices = spelled + tl.where(is_forward, positions, length - 1 - positions)
        labels = tl.load(indices, is_token, blank)
        can_skip = labels != tl.load(indices - way, is_token & (positions > 0), blank)

        states = history + (task * count + segment) * num_rows * 2 * span
        states += tl.where(is_forward, 0, stop - begin) * 2 * span
        # No mask is a scalar condition, which Triton's interpreter cannot broadcast.
        saved = tl.where(tl.where(is_forward, begin, frames - end) > 0, length, -1)
        blanks = tl.load(
            states + positions, positions <= saved, tl.where(positions == 0, 0.0, ZERO)
        )
        tokens = tl.load(states + span + positions, positions < saved, ZERO)

        time = start + tl.where(is_forward, begin, stop - 1)
        frame, left = log_probs + row * row_stride + time * frame_stride, stop - begin
        offsets, blank_offset = labels * class_stride, blank.to(tl.int64) * class_stride
        highest = tl.zeros((SPAN,), log_probs.dtype.element_ty)
        if left > 0:
            next_blank, next_tokens = tl.load(frame + blank_offset), tl.load(frame + offsets)
            while left > 0:
                blank_score, token_scores = next_blank, next_tokens
                highest = tl.maximum(highest, token_scores)  # position U has the blank's
                states, left = states + way * 2 * span, left - 1
                # A frame ahead, so that the step does not wait for memory.
                frame += tl.where(left > 0, way * frame_stride, 0)
                next_blank, next_tokens = tl.load(frame + blank_offset), tl.load(frame + offsets)
                # Positions past the target hold anything, and feed only later ones.
                before = _shift(tokens, exchange, left & 1)
                blanks, tokens = _step(
                    blanks, tokens, before, blank_score, token_scores, can_skip, LOG
                )
                tl.store(states + positions, blanks, is_own)
                tl.store(states + span + positions, tokens, is_own)
        if is_forward & (frames <= end) & (first <= length) & (length < window + SPAN):
            _write_total(totals + segment, blanks, tokens, length - window, LOG)
        if task == 1:  # which meets each block once, the last first
            top = tl.maximum(tl.max(highest, 0), tl.load(tops + segment, frames > end, 0.0))
            tl.debug_barrier()  # every thread has read the old one
            tl.store(tops + segment, top)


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


@Kernel
def trace_back(
    labels: tl.tensor,
    tables: tl.tensor,
    history: tl.tensor,
    plan: tl.tensor,
    room: tl.int64,
    blank: tl.int64,
    num_frames: tl.int64,
    num_rows: tl.int64,
    span: tl.int64,
    begin: tl.int64,
    end: tl.int64,
) -> None:
    """Grid (segments), of one warp. Every thread follows the whole path, so nothing passes.

    State 2u is a blank and 2u + 1 a token. A tie stays, or else takes the blank.
    """
    segment, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    _, _, frames, spelled, length = read_plan(plan, room, count, segment)
    totals, states = totals_in(tables, count)[0], tables + count
    if (tl.abs(tl.load(totals + segment)) < EXTREME) & (begin < frames):
        # The last block starts from a blank after the last frame.
        state = tl.load(states + segment, frames > end, 2 * length)
        time = tl.minimum(end, frames) - 1
        while time >= begin:
            position, on_token = state // 2, state % 2 == 1
            row = history + (segment * num_rows + time - begin + 1) * 2 * span + position
            label = tl.load(spelled + position, on_token, blank)
            previous = tl.load(spelled + position - 1, position > 0, blank)
            best, stays = tl.load(row), tl.load(row + span, on_token, 0.0)
            moves = tl.load(row + span - 1, position > 0, 0.0)
            does_stay = on_token & (stays >= best)
            does_move = (position > 0) & (label != previous)
            does_move &= moves > tl.where(does_stay, stays, best)
            state = tl.where(does_move, 2 * position - 1, tl.where(does_stay, state, 2 * position))
            label = tl.where(does_move, previous, tl.where(does_stay, label, blank))
            tl.store(labels + segment * num_frames + time, label)
            time -= 1
        tl.debug_barrier()  # every thread has read the old state
        tl.store(states + segment, state)
