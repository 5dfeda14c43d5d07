"""CTC's forward step, with the lanes running along the target.

Position u of a target of U tokens has two states: the blank before token u, and token u.
Position U has only the blank.
"""

from typing import NamedTuple

import numpy as np

from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, prefetch_score, read_score, score_range
from k2grad.runtime.numba.jit import borrowing, inlined, int64
from k2grad.runtime.numba.rings import Ring
from k2grad.runtime.scores import RAISED

# A mantissa grows by under 2 ** 3 a frame, so it need not be settled at every one.
_SETTLE_EVERY = 16


class Target(NamedTuple):
    """One target, laid out for the stencil in some `Room`."""

    length: int
    span: int  # the packs that cover its positions
    num_slots: int  # its distinct classes; the next slot holds -inf


class Room(NamedTuple):
    """Arrays for one target at a time. Slot 0 is the blank."""

    slot_of: Array  # an entry a class, which is 0 between uses
    columns: Array  # each slot's class
    slots: Array  # each position's slot
    can_skip: Array  # 1.0 where a token may follow the one before with no blank between
    logs: Array  # one frame's scores, by slot
    tangents: Array
    shares: Array  # its posteriors, by position


@borrowing
def lay_out_target(width: int, targets: Targets, segment: int, room: Room) -> Target:
    length, first, count = targets.lengths[segment], targets.starts[segment], 1
    span, room.columns[0] = length // width + 1, targets.blank
    for u in range(length):
        token = targets.tokens[first + u]
        if room.slot_of[token] == 0:
            room.slot_of[token], room.columns[count] = count, token
            count += 1
        room.slots[u] = room.slot_of[token]
        room.can_skip[u] = u > 0 and room.slots[u] != room.slots[u - 1]
    for i in range(width):  # the padding, which the last target may have used
        room.slots[length + i], room.can_skip[length + i] = count, 0.0
        room.logs[count + i], room.tangents[count + i] = -np.inf, 0.0
    for slot in range(count):
        room.slot_of[room.columns[slot]] = 0
    return Target(length, span, count)


@inlined
def band(ring: Ring, length: int, num_frames: int, time: int) -> tuple[int, int]:
    """The packs that a complete path can be in at frame `time`, or come from."""
    width = packs.width(ring)
    return max(length - num_frames + time - 1, 0) // width, min(time, length) // width + 1


@inlined
def fill_emissions(
    ring: Ring, frames: Frames, start: int, num_slots: int, room: Room, memory: Array, table: int
) -> float:
    """From the frame that is at `start`. Returns its highest real score, or 0 if that is more."""
    gain = 0.0
    for slot in range(np.uint64(num_slots)):
        room.logs[slot] = score = read_score(frames, start, room.columns[slot])
        gain = max(gain, score)
        # In torch's (T, N, C) order, a row's frames lie too far apart for the CPU to guess.
        prefetch_score(frames, start + 2 * frames.frame_stride, room.columns[slot])
    if gain > RAISED:
        lowest, gain = score_range(room.logs, int64(0), num_slots, int64(1))
        if packs.is_compensated(ring) and RAISED < lowest <= gain:
            for slot in range(num_slots):
                room.logs[slot] -= lowest
    for i in range(num_slots // packs.width(ring) + 1):
        packs.store_in_table(packs.from_logs(ring, room.logs, room.tangents, i), memory, table + i)
    return max(gain, 0.0)


@inlined
def clear(ring: Ring, memory: Array, begin: int, end: int) -> None:
    for i in range(begin, end):
        packs.store(packs.zero(ring), memory, i)


@inlined
def copy(ring: Ring, memory: Array, source: int, dest: int, count: int) -> None:
    for i in range(count):
        packs.store(packs.load(ring, memory, source + i), memory, dest + i)


@inlined
def settle_sometimes(ring: Ring, memory: Array, time: int, begin: int, end: int) -> None:
    if time % _SETTLE_EVERY == 0:
        for i in range(begin, end):
            packs.store(packs.settle(packs.load(ring, memory, i)), memory, i)


@inlined
def step_forward(
    ring: Ring,
    room: Room,
    memory: Array,
    table: int,
    old: tuple[int, int],
    new: tuple[int, int],
    span: tuple[int, int],
) -> None:
    """Spend one frame on the packs in `span`. `old` and `new` say where (blanks, tokens) lie."""
    blank_emission = packs.look_up_first(ring, memory, table)
    before = packs.zero(ring)
    for i in range(span[0], span[1]):
        blank, token = packs.load(ring, memory, old[0] + i), packs.load(ring, memory, old[1] + i)
        into_blank = packs.plus(blank, packs.previous_lanes(before, token))
        into_token = packs.plus(token, packs.choose(into_blank, blank, room.can_skip, i))
        emission = packs.look_up(ring, memory, table, room.slots, i)
        packs.store(packs.times(into_blank, blank_emission), memory, new[0] + i)
        packs.store(packs.times(into_token, emission), memory, new[1] + i)
        before = token
