"""Searches each segment of a batch, on threads, in a precision that suits its scores."""

import threading
from typing import NamedTuple

import numpy as np

from k2grad.ops.search import numba_kernels as lattice
from k2grad.ops.search.errors import StaleGraphs
from k2grad.ops.search.rounding import outgrows_float32
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_jobs, stoppably

# k2 searches in float32. Beyond this many frames its rounding would rival a beam.
_MAX_FLOAT32_FRAMES = 10_000

_local = threading.local()


class HostGraphs(NamedTuple):
    """Arrays that share the graphs' memory where they can."""

    values: Array
    state_splits: Array
    arc_splits: Array
    scores: Array
    largest_score: float


class Found(NamedTuple):
    rows: Array = np.empty((0, 5), np.int32)
    num_states: int = 0
    num_considered: int = 0  # the arcs that leave those states


def states_of(state_splits: Array, arc_splits: Array, graph: int) -> Array:
    """The arc splits of one graph. A vector of one graph serves every index."""
    graph %= len(state_splits) - 1
    return arc_splits[state_splits[graph] : state_splits[graph + 1] + 1]


def _memory_of(scores: Array) -> tuple[Array, int]:
    """All that the scores span, and their stride: one compiled kernel then reads any of them."""
    if scores.flags.c_contiguous:
        return scores, 1
    stride = scores.strides[0] // scores.itemsize
    size = (len(scores) - 1) * stride + 1
    return np.lib.stride_tricks.as_strided(scores, (size,), (scores.itemsize,)), stride


def _search_one(
    task: lattice.Task, dtype: type, beam: lattice.Beam, output_beam: float, horizon: int
) -> Found:
    # Kept between calls, since filling it would cost more than a short search of a large graph.
    # A search that fails does not give it back.
    by_state = vars(_local).pop("by_state", None)
    if by_state is None or by_state.dtype != dtype or len(by_state) < len(task.arc_splits):
        by_state = np.full(len(task.arc_splits), -np.inf, dtype)
    tokens = stoppably(lattice.search, task, beam, by_state)
    if not len(tokens.splits):
        raise StaleGraphs
    found = Found(*stoppably(lattice.extract, task, tokens, output_beam, horizon, by_state))
    _local.by_state = by_state
    return found


def search_segments(
    graphs: HostGraphs,
    frames: Array,
    splits: list[int],
    segments: list[int],
    beam: lattice.Beam,
    allow_partial: bool,
    output_beam: float,
    horizon: int,
) -> list[Found]:
    """Graph i over the rows of `frames` that `splits` gives for segments[i]."""
    found, scores = [Found()] * len(segments), _memory_of(graphs.scores)

    def run(job: tuple[int, int]) -> None:
        index, segment = job
        states = states_of(graphs.state_splits, graphs.arc_splits, index)
        if len(states) > 2:
            rows = frames[splits[segment] : splits[segment + 1]]
            task = lattice.Task(graphs.values, *scores, states, rows, allow_partial)
            is_wide = len(rows) > _MAX_FLOAT32_FRAMES or outgrows_float32(
                rows, graphs.largest_score
            )
            dtype = np.float64 if is_wide else np.float32
            found[index] = _search_one(task, dtype, beam, output_beam, horizon)

    work = len(frames) * len(graphs.values) // (len(graphs.state_splits) - 1)
    run_jobs(run, enumerate(segments), work, spare_main=True)
    return found
