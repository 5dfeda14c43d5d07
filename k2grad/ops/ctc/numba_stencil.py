"""CTC's forward step, with the lanes running along the target.

Position u of a target of U tokens has two states: the blank before token u, and token u.
Position U has only the blank.
"""

from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, frame_start, prefetch_score, read_score
from k2grad.runtime.numba.jit import helper, inlined

# A mantissa grows by under 2 ** 3 a frame, so it need not be settled at every one.
_SETTLE_EVERY = 16


class Target(NamedTuple):
    """One target, laid out for the stencil. Slot 0 of `columns` is the blank."""

    length: int
    columns: Array  # its distinct classes
    slots: Array  # each position's slot; past the last token, one that holds -inf
    places: Array  # where that slot lies in a table of emissions
    can_skip: Array  # 1.0 where a token may follow the one before with no blank between
    logs: Array  # room for one frame's scores, by slot
    slopes: Array


@helper
def lay_out_target(ring: Any, targets: Targets, segment: int, slot_of: Array) -> Target:
    """`slot_of` has an entry a class, and holds zeros before and after."""
    width, length = packs.width(ring), targets.lengths[segment]
    tokens = targets.tokens[targets.starts[segment] :]
    padded = (length // width + 1) * width
    columns, slots = np.zeros(length + 1, np.int64), np.zeros(padded, np.int64)
    places, can_skip = np.zeros(padded, np.int64), np.zeros(padded)
    columns[0], count = targets.blank, 1
    for u in range(length):
        if slot_of[tokens[u]] == 0:
            slot_of[tokens[u]] = count
            columns[count] = tokens[u]
            count += 1
        can_skip[u] = u > 0 and tokens[u] != tokens[u - 1]
    for u in range(padded):
        slots[u] = slot_of[tokens[u]] if u < length else count
        places[u] = slots[u] // width * packs.size(ring) + slots[u] % width
    for slot in range(count):
        slot_of[columns[slot]] = 0
    logs = np.zeros((count // width + 1) * width)
    for slot in range(count, len(logs)):
        logs[slot] = -np.inf
    return Target(length, columns[:count], slots, places, can_skip, logs, np.zeros(len(logs)))


@inlined
def band(ring: Any, length: int, num_frames: int, time: int) -> tuple[int, int]:
    """The packs that a complete path can be in at frame `time`, or come from."""
    width = packs.width(ring)
    return max(length - num_frames + time - 1, 0) // width, min(time, length) // width + 1


@inlined
def fill_emissions(
    ring: Any, frames: Frames, segment: int, time: int, target: Target, memory: Array, table: int
) -> None:
    start = frame_start(frames, segment, time)
    for slot in range(len(target.columns)):
        target.logs[slot] = read_score(frames, start, target.columns[slot])
        # In torch's (T, N, C) order, a row's frames lie too far apart for the CPU to guess.
        prefetch_score(frames, start + 2 * frames.frame_stride, target.columns[slot])
    for i in range(len(target.logs) // packs.width(ring)):
        packs.store(packs.from_logs(ring, target.logs, target.slopes, i), memory, table + i)


@inlined
def clear(ring: Any, memory: Array, begin: int, end: int) -> None:
    for i in range(begin, end):
        packs.store(packs.zero(ring), memory, i)


@inlined
def copy(ring: Any, memory: Array, source: int, dest: int, count: int) -> None:
    for i in range(count):
        packs.store(packs.load(ring, memory, source + i), memory, dest + i)


@inlined
def set_one(ring: Any, memory: Array, first: int, position: int) -> None:
    """Put a one at `position` of the cleared packs from `first` on."""
    width = packs.width(ring)
    mask, index = np.zeros(width), first + position // width
    mask[position % width] = 1.0
    packs.store(packs.choose(packs.one(ring), packs.zero(ring), mask, 0), memory, index)


@inlined
def settle_sometimes(ring: Any, memory: Array, time: int, begin: int, end: int) -> None:
    if time % _SETTLE_EVERY == 0:
        for i in range(begin, end):
            packs.store(packs.settle(packs.load(ring, memory, i)), memory, i)


@inlined
def step_forward(
    ring: Any,
    target: Target,
    memory: Array,
    table: int,
    old: tuple[int, int],
    new: tuple[int, int],
    span: tuple[int, int],
) -> None:
    """Spend one frame on the packs in `span`. `old` and `new` say where (blanks, tokens) lie."""
    blank_emission = packs.repeat_lane(packs.load(ring, memory, table), 0)
    before = packs.zero(ring)
    for i in range(span[0], span[1]):
        blank, token = packs.load(ring, memory, old[0] + i), packs.load(ring, memory, old[1] + i)
        into_blank = packs.plus(blank, packs.previous_lanes(before, token))
        into_token = packs.plus(token, packs.choose(into_blank, blank, target.can_skip, i))
        emission = packs.gather(ring, memory, table, target.places, i)
        packs.store(packs.times(into_blank, blank_emission), memory, new[0] + i)
        packs.store(packs.times(into_token, emission), memory, new[1] + i)
        before = token
