"""The posteriors of a large row, by one program. Such rows are rare, so it is plain and slow.

State 2u is the blank before token u, and state 2u + 1 is that token. A forward sweep in pairs
keeps the *shares* of each state's sum that came from one state before it, and from two. The
posteriors then flow back along those shares, with no sum of scores.
"""

import triton.language as tl

from k2grad.runtime.triton import pairs
from k2grad.runtime.triton.launch import ZERO, helper
from k2grad.runtime.triton.packed import admit

_TILE = tl.constexpr(128)


@helper
def _read_pair(
    row: tl.tensor, width: tl.tensor, states: tl.tensor, is_state: tl.tensor, time: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_kept = is_state & (tl.where(time > 0, states, -1) >= 0)
    at_start = tl.where(is_state & (states == 0), 0.0, ZERO)
    return tl.load(row + states, is_kept, at_start), tl.load(row + width + states, is_kept, 0.0)


@helper
def _step_forward(
    shares: tl.tensor,
    gap: tl.tensor,
    scratch: tl.tensor,
    frame: tl.tensor,
    spelled: tl.tensor,
    last: tl.tensor,
    time: tl.tensor,
    class_stride: tl.tensor,
    blank: tl.tensor,
    width: tl.tensor,
) -> None:
    blank_score = admit(tl.load(frame + blank.to(tl.int64) * class_stride))
    offset = pairs.offset_of(frame, spelled, last // 2, class_stride, blank_score)
    old, new, first = scratch + time % 2 * 2 * width, scratch + (time + 1) % 2 * 2 * width, 0
    while first <= last:
        states = first + tl.arange(0, _TILE)
        is_state = states <= last
        is_token = is_state & (states % 2 == 1)
        labels = tl.load(spelled + states // 2, is_token, blank)
        can_skip = labels != tl.load(spelled + states // 2 - 1, is_token & (states > 1), blank)
        high, stays = _read_pair(old, width, states, is_state, time)
        high_1, moves = _read_pair(old, width, states - 1, is_state, time)
        high_2, skips = _read_pair(old, width, states - 2, can_skip, time)
        top = tl.maximum(tl.maximum(high, high_1), high_2)
        stays, moves, skips = high - top + stays, high_1 - top + moves, high_2 - top + skips
        low = tl.maximum(tl.maximum(stays, moves), skips)
        moves, skips = tl.exp(moves - low), tl.exp(skips - low)
        sums = tl.exp(stays - low) + moves + skips
        tl.store(shares + states, moves / sums, is_state)
        tl.store(shares + gap + states, skips / sums, is_state)
        score = pairs.shortened(admit(tl.load(frame + labels * class_stride)) - offset)
        high, low = pairs.add(top, low + tl.log(sums), score)
        tl.store(new + states, high, is_state)
        tl.store(new + width + states, low, is_state)
        first += _TILE
    tl.debug_barrier()  # the next step reads its neighbours' states


@helper
def _step_back(
    earlier: tl.tensor, later: tl.tensor, shares: tl.tensor, gap: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """Returns the blanks' posterior."""
    blanks, first = tl.zeros((_TILE,), tl.float64), 0
    while first <= last:
        states = first + tl.arange(0, _TILE)
        is_state = states <= last
        stays = 1.0 - tl.load(shares + states, is_state, 0.0)
        stays -= tl.load(shares + gap + states, is_state, 0.0)
        # What rounding leaves of the other two must not reach a masked class.
        flows = tl.where(stays > 1e-15, stays, 0.0) * tl.load(later + states, is_state, 0.0)
        for jump in tl.static_range(1, 3):
            share = tl.load(shares + (jump - 1) * gap + states + jump, states + jump <= last, 0.0)
            flows += share * tl.load(later + states + jump, states + jump <= last, 0.0)
        tl.store(earlier + states, flows, is_state)
        blanks += tl.where(states % 2 == 0, flows, 0.0)
        first += _TILE
    tl.debug_barrier()  # any thread may read any state next
    return tl.sum(blanks, 0)


@helper
def redo_row(
    out: tl.tensor,
    rows: tl.tensor,
    gap: tl.tensor,
    scratch: tl.tensor,
    columns: tl.tensor,
    runs: tl.tensor,
    scores: tl.tensor,
    spelled: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    frame_stride: tl.tensor,
    class_stride: tl.tensor,
    blank: tl.tensor,
    num_slots: tl.tensor,
    num_rows: tl.tensor,
    num_frames: tl.tensor,
    span: tl.tensor,
) -> None:
    """The shares take the place of the row's history. If that is short, the sweep runs again.

    One more step after the last frame leads to the last blank, where the flow starts.
    """
    last, width = 2 * length, 2 * span
    flows, first = scratch + 4 * width, 0
    while first <= last:
        states = first + tl.arange(0, _TILE)
        tl.store(flows + frames % 2 * width + states, (states == last).to(tl.int32), states <= last)
        first += _TILE
    padding = frames * num_slots
    while padding < num_frames * num_slots:
        indices = padding + tl.arange(0, _TILE)
        tl.store(out + indices, 0.0, indices < num_frames * num_slots)
        padding += _TILE
    time = frames
    while time > 0:
        step, stop = tl.zeros((), tl.int64), tl.maximum(time - num_rows, 0)
        while step <= time:
            _step_forward(
                rows + step % num_rows * width, gap, scratch,
                scores + tl.minimum(step, frames - 1) * frame_stride, spelled, last, step,
                class_stride, blank, width,
            )  # fmt: skip
            step += 1
        while time > stop:
            earlier, later = flows + (time - 1) % 2 * width, flows + time % 2 * width
            blanks = _step_back(earlier, later, rows + time % num_rows * width, gap, last)
            time, slot = time - 1, 0
            while slot < num_slots:
                slots = slot + tl.arange(0, _TILE)
                is_slot = slots < num_slots
                ranks = tl.load(runs + slots, is_slot, 0)
                ends = tl.load(runs + num_slots + slots, is_slot, 0)
                is_blank = (ranks < ends) & (tl.load(columns + slots, is_slot, 0) == blank)
                sums, left = tl.where(is_blank, blanks, 0.0), tl.max(ends - ranks)
                while left > 0:
                    positions = tl.load(runs + 2 * num_slots + ranks, ranks < ends, length)
                    sums += tl.load(earlier + 2 * positions + 1, positions < length, 0.0)
                    ranks, left = ranks + 1, left - 1
                tl.store(out + time * num_slots + slots, sums, is_slot)
                slot += _TILE
