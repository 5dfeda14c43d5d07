"""Searches each segment of a batch, on threads, in a precision that suits its scores.

A search takes a `Progress` and returns the next, so the frames can come in chunks.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from k2grad.ops.search import numba_kernels as lattice
from k2grad.ops.search.numba_task import Task
from k2grad.ops.search.rounding import largest_finite, outgrows_float32
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_jobs, stoppably
from k2grad.runtime.offsets import offsets_of
from k2grad.runtime.scores import LARGE

# k2 searches in float32. Beyond this many frames its rounding would rival a beam.
_MAX_FLOAT32_FRAMES = 10_000
# k2 prunes a whole segment in windows: each is this long, and starts this much later.
_WINDOW, _WINDOW_SHIFT = 30, 20
# With each chunk, k2 prunes this many of the frames before it again.
_OVERLAP = 2
_NO_PRUNING = 1e30

_local = threading.local()


class HostGraphs(NamedTuple):
    """Arrays that share the graphs' memory where they can."""

    values: Array
    state_splits: Array
    arc_splits: Array
    scores: Array
    largest_score: float


class Progress(NamedTuple):
    """What a search needs of the frames so far: the last few, whose arcs are not yet settled."""

    tokens: lattice.Tokens
    frames: Array
    numbers: Array  # the lattice's state for each token of the first of these frames, or -1
    num_states: int = 1  # of the lattice, with those
    num_settled: int = 0  # the frames before these


class Found(NamedTuple):
    """Part of a lattice, from the first frame that was not settled."""

    rows: Array = np.empty((0, 5), np.int32)
    num_states: int = 0
    num_considered: int = 0  # the arcs that leave those states
    frames: Array = np.empty((0, 0), np.float32)  # which the rows index
    progress: Progress | None = None  # under an open beam


def start(beam: lattice.Beam, columns: int) -> Progress:
    states, forward, splits = np.zeros(1, np.uint32), np.zeros(1, np.float32), np.arange(2)
    tokens = lattice.Tokens(states, forward, splits.astype(np.int64), beam.width, False)
    return Progress(tokens, np.empty((0, columns), np.float32), np.zeros(1, np.int32))


def _pruning(ends: object, lasts: object, beams: object, is_exact: bool) -> lattice.Pruning:
    frames = np.array(ends, np.int64), np.array(lasts, np.int64)
    return lattice.Pruning(*frames, np.array(beams, np.float64), is_exact)


def prune_exactly(beam: float, rows: int) -> lattice.Pruning:
    return _pruning([rows], [rows], [beam], True)


def prune_in_windows(beam: float, longest: int, rows: int) -> lattice.Pruning:
    """k2's windows depend on the rows of the batch's `longest` segment."""
    lasts = np.arange(_WINDOW_SHIFT, rows + _WINDOW, _WINDOW_SHIFT)
    ends = np.where(lasts < longest, np.minimum(lasts - _WINDOW + _WINDOW_SHIFT, rows), rows)
    count = ends.searchsorted(rows) + 1
    return _pruning(ends[:count], np.minimum(lasts[:count], rows), [beam] * count, False)


def prune_a_chunk(beam: float, rows: int) -> lattice.Pruning:
    """The final arcs take no part, since any token may yet be on the best path."""
    return _pruning([rows - 1, rows], [rows - 1, rows], [beam, _NO_PRUNING], False)


def states_of(state_splits: Array, arc_splits: Array, graph: int) -> Array:
    """The arc splits of one graph. A vector of one graph serves every index."""
    graph %= len(state_splits) - 1
    return arc_splits[state_splits[graph] : state_splits[graph + 1] + 1]


def memory_of(scores: Array) -> tuple[Array, int]:
    """All that the scores span, and their stride: one compiled kernel then reads any of them."""
    if scores.flags.c_contiguous:
        return scores, 1
    stride = scores.strides[0] // scores.itemsize
    size = (len(scores) - 1) * stride + 1
    return np.lib.stride_tricks.as_strided(scores, (size,), (scores.itemsize,)), stride


def _dtype(past: Progress, frames: Array, largest_score: float) -> type:
    forward = past.tokens.forward
    is_wide = forward.dtype == np.float64 or past.num_settled + len(frames) > _MAX_FLOAT32_FRAMES
    if is_wide or outgrows_float32(frames, largest_score, float(np.abs(forward).max(initial=0))):
        return np.float64
    return np.float32


def _without_offsets(task: Task) -> Array:
    """The frames, so that even float64 sums do not round a beam away."""
    is_left_out = np.ones(task.frames.shape[1], bool)
    is_left_out[task.arcs[task.arc_splits[0] : task.arc_splits[-1], 2] + 1] = False
    is_left_out[0], frames = True, torch.from_numpy(task.frames)
    offsets = offsets_of(frames, torch.from_numpy(is_left_out) | (frames == -np.inf))
    return (frames - offsets).numpy() if offsets.any() else task.frames


def _allowing_for_rounding(pruning: lattice.Pruning, tokens: lattice.Tokens) -> lattice.Pruning:
    """Where no offset explains a huge total, the beam widens by what the sums may be off by."""
    forward = tokens.forward[: tokens.splits[-1]]
    size = float(forward.max(initial=0)) + largest_finite(forward[tokens.splits[-2] :])
    if size <= LARGE:
        return pruning
    return pruning._replace(beams=pruning.beams + len(tokens.splits) * size * 2.0**-51)


def _next(past: Progress, frames: Array, tokens: lattice.Tokens, numbers: Array) -> Progress:
    settled = max(len(frames) - 1 - _OVERLAP, 0)
    splits = tokens.splits[settled:-1]
    kept = slice(splits[0], splits[-1])
    states, forward = tokens.states[kept].copy(), tokens.forward[kept].copy()
    return Progress(
        lattice.Tokens(states, forward, splits - splits[0], tokens.width, False),
        frames[settled:-1].copy(),
        numbers[splits[0] : splits[1]].copy(),
        int(numbers[: splits[1]].max(initial=past.num_states - 1)) + 1,
        past.num_settled + settled,
    )


def _resume(
    past: Progress, task: Task, dtype: type, beam: lattice.Beam, pruning: lattice.Pruning
) -> Found:
    # Kept between calls, since filling it would cost more than a short search of a large graph.
    # A search that fails does not give it back.
    by_state = vars(_local).pop("by_state", None)
    if by_state is None or by_state.dtype != dtype or len(by_state) < len(task.arc_splits):
        by_state = np.full(len(task.arc_splits), -np.inf, dtype)
    tokens = past.tokens._replace(forward=past.tokens.forward.astype(dtype))
    tokens = stoppably(lattice.search, task, beam, tokens, by_state)
    if pruning.is_exact and dtype is np.float64:
        pruning = _allowing_for_rounding(pruning, tokens)
    numbers = np.full(tokens.splits[-1], -1, np.int32)
    numbers[: len(past.numbers)] = past.numbers
    found = stoppably(lattice.extract, task, tokens, pruning, numbers, past.num_states, by_state)
    _local.by_state = by_state
    progress = _next(past, task.frames, tokens, numbers) if beam.is_open else None
    return Found(*found, task.frames, progress)


def search_segments(
    graphs: HostGraphs,
    segments: list[Array],
    beam: lattice.Beam,
    allow_partial: bool,
    prune: Callable[[int], lattice.Pruning],
    pasts: list[Progress] | None = None,
) -> list[Found]:
    """Graph i over segments[i], which are rows of a DenseFsaVec, from pasts[i] or the start."""
    found, scores = [Found()] * len(segments), memory_of(graphs.scores)

    def run(index: int) -> None:
        states, rows = states_of(graphs.state_splits, graphs.arc_splits, index), segments[index]
        if len(states) > 2:
            past = pasts[index] if pasts else start(beam, rows.shape[1])
            rows = np.concatenate([past.frames, rows]) if len(past.frames) else rows
            task = Task(graphs.values, *scores, states, rows, allow_partial)
            dtype = _dtype(past, rows, graphs.largest_score)
            if dtype is np.float64 and not (pasts or beam.is_open):
                task = task._replace(frames=_without_offsets(task))
            found[index] = _resume(past, task, dtype, beam, prune(len(rows)))

    work = sum(map(len, segments)) * len(graphs.values) // (len(graphs.state_splits) - 1)
    run_jobs(run, range(len(segments)), work, spare_main=True)
    return found
