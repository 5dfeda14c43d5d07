"""Best CTC paths, in memory that grows far more slowly than frames times tokens.

The forward pass keeps one frame in `_BLOCK`. A path moves at most one position a frame, so
tracing back through a block recomputes only the positions within its reach.
"""

from typing import Any

import numpy as np

from k2grad.ops.ctc import numba_stencil as stencil
from k2grad.ops.ctc.numba_stencil import Room
from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, frame_start
from k2grad.runtime.numba.jit import helper, is_set, kernel
from k2grad.runtime.scores import EXTREME

_BLOCK = 1024


@helper
def _step_back(
    room: Room, blanks: Array, tokens: Array, first: int, position: int, on_token: bool
) -> tuple[int, bool]:
    """The best state one frame earlier. The scores given start at position `first`."""
    u = position - first
    best, stays = blanks[u], False
    if on_token and tokens[u] >= best:
        best, stays = tokens[u], True
    if u > 0 and (not on_token or room.can_skip[position] > 0) and tokens[u - 1] > best:
        return position - 1, True
    return position, stays


@kernel
def best_path(
    stop: Array,
    ring: Any,
    frames: Frames,
    targets: Targets,
    segment: int,
    room: Room,
    labels: Array,
) -> float:
    width, num_frames = packs.width(ring), frames.segments[segment, 2]
    if targets.lengths[segment] > num_frames:
        return -np.inf
    target = stencil.lay_out_target(width, targets, segment, room)
    count, last = target.span, max(num_frames - 1, 0) // _BLOCK
    reach = min(count, _BLOCK // width + 2)
    # In packs: a checkpoint a block, then one block's window, then a frame's emissions.
    window = 2 * count * (last + 1)
    table = window + 2 * reach * (min(num_frames, _BLOCK) + 1)
    memory = np.empty((table + 1) * width + target.num_slots)
    stencil.clear(ring, memory, 0, 2 * count)
    packs.store(packs.ones_at(ring, 0, 1), memory, 0)
    for time in range(last * _BLOCK):
        if is_set(stop):
            return np.nan
        blanks = 2 * count * (time // _BLOCK + 1)
        if time % _BLOCK == 0:
            stencil.copy(ring, memory, blanks - 2 * count, blanks, 2 * count)
        start = frame_start(frames, segment, time)
        stencil.fill_emissions(ring, frames, start, target.num_slots, room, memory, table)
        state, span = (blanks, blanks + count), stencil.band(ring, target.length, num_frames, time)
        stencil.step_forward(ring, room, memory, table, state, state, span)

    position, on_token, score = target.length, False, 0.0
    for index in range(last, -1, -1):
        if is_set(stop):
            return np.nan
        begin, end = index * _BLOCK, min((index + 1) * _BLOCK, num_frames)
        low = max(position // width + 1 - reach, 0)
        stencil.copy(ring, memory, 2 * count * index + low, window, reach)
        stencil.copy(ring, memory, 2 * count * index + count + low, window + reach, reach)
        for time in range(begin, end):
            row = window + 2 * reach * (time - begin) - low
            old, new = (row, row + reach), (row + 2 * reach, row + 3 * reach)
            start = frame_start(frames, segment, time)
            stencil.fill_emissions(ring, frames, start, target.num_slots, room, memory, table)
            stencil.step_forward(ring, room, memory, table, old, new, (low, low + reach))
        # The last block starts one step further on, from a blank after the last frame.
        for time in range(end if index == last else end - 1, begin - 1, -1):
            if time < num_frames:
                labels[time] = room.columns[room.slots[position] * on_token]
            scores = memory[(window + 2 * reach * (time - begin)) * width :]
            tokens = scores[reach * width :]
            position, on_token = _step_back(room, scores, tokens, low * width, position, on_token)
            if time == num_frames:
                score = (tokens if on_token else scores)[position - low * width]
                if abs(score) > EXTREME:
                    return np.nan if score > 0 else -np.inf
    return score
