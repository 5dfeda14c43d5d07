"""The CTC stencil. One program has one segment and one direction, with its states in registers.

Position u of a target of U tokens has two states: the blank before token u, and token u. The
backward sweep is the forward one, on the target and the frames reversed. A row of history holds
the blanks, then the tokens: packed in the log semiring, and as scores in the tropical one.

`triton_tables.py` describes the `plan` and the `tables`.
"""

import triton.language as tl

from k2grad.ops.ctc.triton_tables import read_plan, tables_of, totals_in
from k2grad.runtime.triton.launch import EXTREME, HAS_GATHER, ZERO, Kernel, helper
from k2grad.runtime.triton.packed import LN2, admit, pack, split_exp, unpack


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
