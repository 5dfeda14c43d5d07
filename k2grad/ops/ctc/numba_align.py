"""Best CTC paths. A node of the search is a position, with its blank and then its token."""

from typing import Any

import numpy as np

from k2grad.ops.ctc import numba_stencil as stencil
from k2grad.ops.ctc.numba_stencil import Room
from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import packs
from k2grad.runtime.numba.frames import Frames, frame_start
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, int64, is_set
from k2grad.runtime.numba.rings import Tropical
from k2grad.runtime.numba.threads import scratch, stoppably
from k2grad.runtime.scores import EXTREME
from k2grad.runtime.viterbi import Viterbi

RING = Tropical(4)
_MOST_CELLS = 1 << 20  # a table of so many is kept whole


@borrowing
def _step_back(room: Room, blanks: Array, tokens: Array, first: int, state: int) -> int:
    """The best state one frame earlier. The scores given start at position `first`."""
    position, on_token = state >> 1, state & 1
    u = position - first
    best, state = blanks[u], 2 * position
    if on_token and tokens[u] >= best:
        best, state = tokens[u], state + 1
    if u > 0 and (not on_token or room.can_skip[position] > 0) and tokens[u - 1] > best:
        return 2 * position - 1
    return state


@borrowing_kernel
def _sweep(
    stop: Array,
    ring: Any,
    frames: Frames,
    targets: Targets,
    segment: int,
    room: Room,
    window: tuple[int, int, int],
    scores: Array,
    memory: Array,
    labels: Array,
    state: int,
) -> tuple[int, float]:
    """Takes `scores` through a window: its first frame, its end, and its first position.

    With `labels`, it then traces back from `state`, or if that is -1, from the better end. It
    returns the state before the window, and the score of the one that it began with.
    """
    (begin, end, first), width = window, packs.width(ring)
    target = stencil.lay_out_target(width, targets, segment, room)
    low, high = first // width, (first + len(scores) - 1) // width + 1
    # In packs: a row's blanks and tokens, one row or all of them, and then a frame's emissions.
    count, stride = high - low, 2 * (high - low) * (len(labels) > 0)
    table = 2 * count + stride * (end - begin)
    stencil.clear(ring, memory, int64(0), 2 * count)
    for u in range(2 * len(scores)):
        memory[first % width + (u >> 1) + (u & 1) * count * width] = scores[u >> 1, u & 1]
    for time in range(begin, end):
        if is_set(stop):
            return state, np.nan
        start, old = frame_start(frames, segment, time), stride * (time - begin) - low
        stencil.fill_emissions(ring, frames, start, target.num_slots, room, memory, table)
        span = stencil.band(ring, target.length, frames.segments[segment, 2], time)
        span = (low, high) if stride else (max(span[0], low), min(span[1], high))
        new = old + stride, old + stride + count
        stencil.step_forward(ring, room, memory, table, (old, old + count), new, span)

    blanks = memory[stride * (end - begin) * width :]
    tokens = blanks[count * width :]
    for u in range(2 * len(scores)):
        scores[u >> 1, u & 1] = (tokens if u & 1 else blanks)[first % width + (u >> 1)]
    if state < 0:  # as from a blank after the last frame
        state = _step_back(room, blanks, tokens, low * width, 2 * (first + len(scores) - 1))
    score = scores[(state >> 1) - first, state & 1]
    for time in range(end - 1 if stride and score > -np.inf else -1, begin - 1, -1):
        labels[time] = room.columns[room.slots[state >> 1] * (state & 1)]
        blanks = memory[stride * (time - begin) * width :]
        state = _step_back(room, blanks, blanks[count * width :], low * width, state)
    return state, score


class Chain(Viterbi):
    """One row's search, which writes its `labels` if it has a path."""

    def __init__(
        self, frames: Frames, targets: Targets, segment: int, room: Room, labels: Array
    ) -> None:
        super().__init__(np.arange(targets.lengths[segment], -1, -1))
        self._row, self._labels = (RING, frames, targets, segment, room), labels

    def best_score(self) -> float:
        size, num_frames = len(self._needs), len(self._labels)
        if (size + 2 * RING.width) * num_frames > _MOST_CELLS:
            score = self.search(num_frames, 0, np.array([2 * size - 2, max(2 * size - 3, 0)]))
        else:
            scores = np.full((size, 2), -np.inf)
            scores[0, 0] = 0.0
            score = self._sweep(slice(0, num_frames), 0, scores, self._labels, -1)[1]
        return np.nan if score > EXTREME else score

    def advance(self, block: slice, low: int, scores: Array) -> Array:
        self._sweep(block, low, scores, self._labels[:0], -1)
        return scores

    def retrace(self, block: slice, low: int, scores: Array, state: int) -> int:
        return self._sweep(block, low, scores, self._labels, state)[0]

    def _sweep(
        self, block: slice, low: int, scores: Array, labels: Array, state: int
    ) -> tuple[int, float]:
        rows = block.stop - block.start + 1 if len(labels) else 1
        memory = scratch(2 * rows * (len(scores) + 2 * RING.width) + len(self._row[-1].logs))
        window = block.start, block.stop, low
        return stoppably(_sweep, *self._row, window, scores, memory, labels, state)
