"""The Numba kernels: chooses rings and lanes, and runs the sweeps."""

import functools
import threading
from typing import NamedTuple

import numpy as np
from torch import Tensor

from k2grad.ops.graph import numba_sweeps as sweeps
from k2grad.ops.graph.numba_layout import (
    ARCS,
    FIRST_ARC,
    NODES,
    SLOTS,
    START,
    STATES,
    Graph,
    lay_out,
)
from k2grad.ops.graph.numba_sweeps import Sums
from k2grad.ops.graph.topology import GraphRequest, GraphSums
from k2grad.runtime.arrays import Array
from k2grad.runtime.frames import MAX_SCRATCH_BYTES, Request
from k2grad.runtime.numba.frames import (
    Frames,
    array_of,
    block_length,
    frames_of,
    spread,
    tensors_like,
)
from k2grad.runtime.numba.rings import Ring, Scaled, Tropical, Wide
from k2grad.runtime.numba.threads import end_if_called_off, run_jobs, scratch
from k2grad.runtime.scores import EXTREME

__all__ = ["spread", "sums", "weighted_counts"]

_LANES = 8
_WIDE_LANES = 4  # as fast as one, so a lone segment uses them too
# With this many arcs a state, even one segment is faster in the lanes than in the Wide ring.
_DENSE = 6
_BLOCK_WITHOUT_GRADIENT = 8


class Problem(NamedTuple):
    """One graph for all segments, or one for each."""

    layout: Array
    table: Array
    scores: Array  # float64, an entry an arc
    frames: Frames
    log_semiring: bool
    # A factor for each segment, none of them 0. With these, all segments add to the same counts.
    weights: Array | None = None


class Direction(NamedTuple):
    """Where to differentiate posteriors and counts, shaped like them. A part of 0 has no rows."""

    posteriors: Array
    counts: Array


class _Job(NamedTuple):
    ring: Ring
    graph: list[int]  # its row of the table
    segments: Array
    first_counts: Array


@functools.cache
def _ring(kind: type[Ring], width: int, dual: bool = False) -> Ring:
    """Made once, since each one makes a type for Numba."""
    return kind(width, dual)


def _problem_of(request: GraphRequest) -> Problem:
    graphs, (log_probs, segments, *_) = request.graphs, request.frames
    layout, table = graphs.layout("numba", lambda: lay_out(graphs.arcs, graphs.sizes))
    scores, frames = array_of(request.scores, np.float64), frames_of(log_probs, segments)
    return Problem(layout, table, scores, frames, request.log_semiring)


def _new_sums(frames: Request, problem: Problem, counts: int) -> Sums:
    count = len(problem.frames.segments)
    slots = int(problem.table[:, SLOTS].max(initial=frames.slots))
    shape = (count * frames.posteriors, frames.num_frames, slots)
    posteriors = np.zeros(shape, problem.frames.values.dtype)
    return Sums(np.empty(count), posteriors, np.zeros(counts), np.zeros((count, slots), np.int64))


def sums(request: GraphRequest) -> GraphSums:
    problem, frames = _problem_of(request), request.frames
    rows = len(frames.segments) if len(problem.table) == 1 else 1
    out = _new_sums(frames, problem, request.counts * rows * len(problem.scores))
    along = _no_direction(out)
    if frames.direction is not None and request.direction is not None:
        slopes = array_of(frames.direction, out.posteriors.dtype)
        along = Direction(slopes, array_of(request.direction, np.float64))
    if len(frames.segments):
        jobs = _plan(problem, dual=frames.direction is not None)
        run_jobs(lambda job: _run(problem, job, out, along), jobs, _work_of(problem))
    return GraphSums(*tensors_like(frames.log_probs, *out, frames.segments))


def weighted_counts(request: GraphRequest, weights: Tensor) -> Tensor:
    factors = array_of(weights, np.float64)
    frames = request.frames._replace(segments=request.frames.segments[factors != 0])
    problem = _problem_of(request._replace(frames=frames))._replace(weights=factors[factors != 0])
    out = _new_sums(frames, problem, len(problem.scores))
    if len(frames.segments):
        _sum_weighted_counts(problem, out)
    return tensors_like(frames.log_probs, out.counts)[0]


def _sum_weighted_counts(problem: Problem, sums: Sums) -> None:
    """Add up one graph's counts. Each job has its own sum, and those are added in their order."""
    jobs, total, spare = _plan(problem, dual=False), sums.counts, list[Array]()
    added = [threading.Event() for _ in jobs]

    def count(number: int) -> None:
        try:
            try:
                part = spare.pop()
            except IndexError:
                part = np.empty_like(total)
            part[:] = 0.0
            _run(problem, jobs[number], sums._replace(counts=part), _no_direction(sums))
            if number:  # so there are no more parts than threads; the longest jobs come first
                added[number - 1].wait()
            with np.errstate(invalid="ignore", over="ignore"):  # weights may be infinite
                np.add(total, part, out=total)
            spare.append(part)
        finally:
            added[number].set()

    run_jobs(count, range(len(jobs)), _work_of(problem), spare_main=True)  # for the events' sake


def _no_direction(sums: Sums) -> Direction:
    return Direction(sums.posteriors[:0], sums.counts[:0])


def _work_of(problem: Problem) -> int:
    sizes = problem.table[:, ARCS] + problem.table[:, STATES]
    return int(((problem.frames.segments[:, 2] + 1) * sizes).sum())


def _scores_of(problem: Problem, graph: list[int]) -> Array:
    return problem.scores[graph[FIRST_ARC] : graph[FIRST_ARC] + graph[ARCS]]


def _runs_of_copies(problem: Problem) -> list[tuple[list[int], Array]]:
    """Each distinct graph with its segments. Neighbours with equal arcs and scores are one."""
    graphs, count = problem.table.tolist(), len(problem.frames.segments)
    starts = [
        i
        for i, graph in enumerate(graphs)
        if i == 0
        or graph[START] != graphs[i - 1][START]
        or not np.array_equal(_scores_of(problem, graph), _scores_of(problem, graphs[i - 1]))
    ]
    ends = [*starts[1:], count]
    return [
        (graphs[start], np.arange(start, end)) for start, end in zip(starts, ends, strict=False)
    ]


def _plan(problem: Problem, dual: bool) -> list[_Job]:
    """The jobs, which never depend on the thread count."""
    durations = problem.frames.segments[:, 2]
    first_counts = problem.table[:, FIRST_ARC].copy()
    if len(first_counts) == 1:
        first_counts = (
            np.arange(len(durations)) * problem.table[0, ARCS] * (problem.weights is None)
        )
    jobs = []
    for graph, segments in _runs_of_copies(problem):
        if not problem.log_semiring:
            ring = _ring(Tropical, _LANES if len(segments) > 1 else 1)
        elif len(segments) > 1 or graph[ARCS] >= _DENSE * graph[STATES]:
            ring = _ring(Scaled, _LANES, dual)
        else:
            ring = _ring(Wide, _WIDE_LANES, dual)
        if len(segments) > 1:
            segments = segments[np.argsort(-durations[segments], kind="stable")]
        jobs += _fill_lanes(ring, graph, segments, first_counts[segments])
    return sorted(jobs, key=lambda job: -job.graph[ARCS] * int(durations[job.segments[0]]))


def _fill_lanes(ring: Ring, graph: list[int], segments: Array, first_counts: Array) -> list[_Job]:
    return [
        _Job(ring, graph, segments[i : i + ring.width], first_counts[i : i + ring.width])
        for i in range(0, len(segments), ring.width)
    ]


def _run(problem: Problem, job: _Job, sums: Sums, direction: Direction) -> None:
    if job.graph[STATES] < 2:
        sums.totals[job.segments] = -np.inf
        return
    lost = ~_Sweep(problem, job, sums, direction).run()
    if not lost.any():
        return
    for first in job.first_counts[lost]:
        sums.counts[first : first + job.graph[ARCS]] = 0.0
    ring = _ring(Wide, _WIDE_LANES, job.ring.dual)
    retries = _fill_lanes(ring, job.graph, job.segments[lost], job.first_counts[lost])
    if problem.weights is not None:  # the other lanes' counts were in the same sum
        retries += _fill_lanes(job.ring, job.graph, job.segments[~lost], job.first_counts[~lost])
    for retry in retries:
        _Sweep(problem, retry, sums, direction).run()


def _unpack(layout: Array, row: list[int]) -> Graph:
    states, nodes, arcs = row[STATES], row[NODES], row[ARCS]
    parts, begin = [], row[START]
    for size in (row[SLOTS], states + 1, nodes, nodes + 1, arcs, arcs, states + 1, arcs):
        parts.append(layout[begin : begin + size])
        begin += size
    return Graph(*parts)


class _Sweep:
    """One job's passes. Where its history would not fit, it keeps checkpoints and recomputes."""

    def __init__(self, problem: Problem, job: _Job, sums: Sums, direction: Direction) -> None:
        self.ring, self.frames, self.sums, self.direction = (
            job.ring,
            problem.frames,
            sums,
            direction,
        )
        self.graph = _unpack(problem.layout.view(np.uint32), job.graph)
        self.scores = _scores_of(problem, job.graph)
        self.steps = problem.frames.segments[job.segments, 2] + 1
        count = len(job.segments)
        weights = np.ones(count) if problem.weights is None else problem.weights[job.segments]
        self.lanes = sweeps.Lanes(
            job.segments, job.first_counts, weights,
            np.zeros(count), np.zeros(count), np.ones(count, bool),
        )  # fmt: skip
        states, nodes = job.graph[STATES], job.graph[NODES]
        first_node = 0 if nodes == states else states
        total = first_node + nodes + len(self.graph.columns) + 1
        self.row = sweeps.Row(first_node, first_node + nodes, total, total + 1)
        # A narrow ring needs the backward pass even for a total, which it proves exact.
        self.goes_back = bool(self.ring.narrow_range or len(sums.posteriors) or len(sums.counts))
        self._allocate(states, nodes)

    def _allocate(self, states: int, nodes: int) -> None:
        ring, steps, arcs = self.ring, int(self.steps[0]), len(self.scores)
        self.row_size = self.row.size * ring.size
        block = block_length(steps, self.row_size) if self.goes_back else _BLOCK_WITHOUT_GRADIENT
        self.blocks = [(begin, min(begin + block, steps)) for begin in range(0, steps, block)]
        has_tile = len(self.sums.counts) > 0 and not isinstance(ring, Tropical)
        sizes = (
            (min(block, steps) + 1) * self.row_size,
            (len(self.blocks) - 1) * self.row_size * self.goes_back,
            (states + 1 + nodes) * ring.size,
            nodes * sweeps.TILE * ring.size * has_tile,
            arcs * ring.for_weights.size,
            arcs * ring.for_weights.size,
        )
        if 8 * sum(sizes) > MAX_SCRATCH_BYTES:
            raise ValueError(
                f"row {self.lanes.segments[0]}: a graph of {arcs} arcs over {steps - 1} frames "
                f"needs {8 * sum(sizes) / 2**30:.0f} GiB a thread, and the limit is "
                f"{MAX_SCRATCH_BYTES >> 30} GiB; split the audio, or use intersect_dense_pruned"
            )
        memory, parts = scratch(sum(sizes)), []
        for size in sizes:
            parts.append(memory[:size])
            memory = memory[size:]
        self.history, checkpoints, self.later, self.tile, self.ins, self.outs = parts
        self.checkpoints = checkpoints.reshape(-1, self.row_size)

    def run(self) -> Array:
        """Write the results, and return which lanes have exact ones."""
        shift = sweeps.fill_weights(
            self.ring.for_weights,
            self.graph,
            self.scores,
            self.lanes,
            self.direction.counts,
            self.ins,
            self.outs,
        )
        self._forward()
        totals = self.lanes.totals + shift * self.steps
        if self.goes_back:
            self._backward()
        self._write(totals)
        return self.lanes.trusted

    def _advance(self, lanes: sweeps.Lanes, begin: int, end: int) -> None:
        end_if_called_off()
        sweeps.advance(
            self.ring, self.graph, self.ins, self.frames, self.direction.posteriors,
            lanes, self.row, self.history, begin, end,
        )  # fmt: skip

    def _forward(self) -> None:
        first_row = self.history[: self.row_size]
        for index, (begin, end) in enumerate(self.blocks):
            if index:
                if self.goes_back:
                    self.checkpoints[index - 1] = first_row
                first_row[:] = self.history[-self.row_size :]
            self._advance(self.lanes, begin, end)

    def _backward(self) -> None:
        lanes = self.lanes
        unrecorded = lanes._replace(scales=lanes.scales.copy(), totals=lanes.totals.copy())
        states = np.full(len(lanes.segments), len(self.graph.node_splits) - 2)
        for index, (begin, end) in reversed(list(enumerate(self.blocks))):
            is_last = index == len(self.checkpoints)
            if not is_last:
                self.history[: self.row_size] = self.checkpoints[index]
                self._advance(unrecorded, begin, end)
            if isinstance(self.ring, Tropical):
                sweeps.trace_back(
                    self.ring.width, self.graph, self.ins, self.frames, lanes, self.row,
                    self.history, states, begin, end, self.sums,
                )  # fmt: skip
                continue
            sweeps.retreat(
                self.ring, self.graph, self.outs, self.frames, lanes, self.row, self.history,
                self.later, self.tile, begin, end, is_last, self.sums,
            )  # fmt: skip
            if not lanes.trusted.any():
                return

    def _write(self, totals: Array) -> None:
        sums, slots, arcs = self.sums, len(self.graph.columns), len(self.scores)
        for lane, segment in enumerate(self.lanes.segments.tolist()):
            first = self.lanes.first_counts[lane]
            sums.totals[segment] = totals[lane]
            sums.columns[segment, :slots] = self.graph.columns
            if totals[lane] > EXTREME:
                sums.totals[segment] = sums.counts[first : first + arcs] = np.nan
                sums.posteriors[segment : segment + 1, : self.steps[lane] - 1, :slots] = np.nan
