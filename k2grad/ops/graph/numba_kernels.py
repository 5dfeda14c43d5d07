"""The Numba kernels: deals the segments into jobs, chooses their rings, and runs them."""

import functools
import itertools
import threading
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from k2grad.ops.graph import numba_counts as counting
from k2grad.ops.graph import numba_sweeps as sweeps
from k2grad.ops.graph.numba_layout import Graph, have_same_arcs, lay_out
from k2grad.ops.graph.topology import GraphRequest, GraphSums, Topology
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.frames import MAX_SCRATCH_BYTES
from k2grad.runtime.numba.frames import (
    Frames,
    array_of,
    block_length,
    frames_of,
    spread,
    tensors_like,
)
from k2grad.runtime.numba.rings import Compensated, Ring, Scaled, Tropical, Wide
from k2grad.runtime.numba.threads import run_jobs, scratch, stoppably
from k2grad.runtime.scores import EXTREME, LARGE

__all__ = ["spread", "sums", "weighted_counts"]

# The items and the rows of a pack, for a graph with segments of its own and for a shared one.
_ALONE, _SHARED = (8, 1), (4, 8)
# Fewer segments than this are faster one by one.
_MIN_SHARED = 3
# With twice the fields, a Wide or a dual ring would run out of registers.
_MAX_WIDE_ROWS = 4
_BLOCK_WITHOUT_GRADIENT = 8
_VECTOR = 8  # float64 values, which also fill a cache line


@functools.cache
def _ring_of(kind: type[Ring], items: int, rows: int, dual: bool) -> Ring:
    """Made once, since each one makes a type for Numba."""
    return kind(items * rows, dual, items)


class _Job(NamedTuple):
    """A graph, and at most as many segments as the ring has rows, longest first."""

    ring: Ring
    graph: Graph
    scores: Array  # float64, an entry an arc
    segments: Array
    first_counts: Array


class _Sums(NamedTuple):
    """What the jobs fill in, for S segments. A gradient that is not wanted has no rows."""

    totals: Array  # (S,) float64
    posteriors: Array  # (S, T, K); starts as 0
    counts: Array  # flat float64, segment after segment; starts as 0
    columns: Array  # (S, K) int64


class _Problem(NamedTuple):
    frames: Frames
    sums: _Sums
    # Where to differentiate the posteriors and the counts, shaped like them. A part of 0 is empty.
    along_frames: Array
    along_arcs: Array
    # A factor for each segment, none of them 0. With these, all segments add to the same counts.
    weights: Array | None = None


class _Graphs:
    """Which graphs of a topology are equal, and the layouts that have been needed so far."""

    def __init__(self, topology: Topology) -> None:
        self.firsts, self.sizes = splits_of(topology.sizes[:, 1]), topology.sizes.tolist()
        self._arcs = np.split(np.ascontiguousarray(topology.arcs), self.firsts[1:-1])
        self.layouts: dict[tuple[int, int], Graph] = {}
        self.originals: list[int] = []
        latest: dict[tuple[int, int], int] = {}
        for graph, (states, arcs) in enumerate(self.sizes):
            other = latest.get((states, arcs))
            if other is None or not have_same_arcs(self._arcs[other], self._arcs[graph]):
                other = latest[states, arcs] = graph
            self.originals.append(other)

    def lay_out(self, wanted: set[tuple[int, int]]) -> None:
        """Each is an original, and the items of a ring."""

        def run(key: tuple[int, int]) -> None:
            graph, items = key
            self.layouts[key] = Graph(*lay_out(self._arcs[graph], self.sizes[graph][0], items))

        missing = [key for key in wanted if key not in self.layouts]
        work = 10 * sum(self.sizes[graph][1] for graph, _ in missing)
        run_jobs(run, missing, work, spare_main=True)


class _Team(NamedTuple):
    """The segments whose graphs have equal arcs and scores."""

    original: int
    scores: Array
    segments: list[int]

    @property
    def shape(self) -> tuple[int, int]:
        return _SHARED if len(self.segments) >= _MIN_SHARED else _ALONE


def _teams(graphs: _Graphs, scores: Array, count: int) -> list[_Team]:
    if len(graphs.sizes) == 1:
        return [_Team(0, scores, list(range(count)))]
    teams: list[_Team] = []
    latest: dict[int, _Team] = {}
    for graph, own in enumerate(np.split(scores, graphs.firsts[1:-1])[:count]):
        original = graphs.originals[graph]
        if original not in latest or not np.array_equal(latest[original].scores, own):
            teams.append(_Team(original, own, []))
            latest[original] = teams[-1]
        latest[original].segments.append(graph)
    return teams


def _plan(request: GraphRequest, is_one_sum: bool = False) -> tuple[list[_Job], int]:
    """The jobs, which never depend on the thread count, and their work."""
    graphs = request.graphs.layout("numba", lambda: _Graphs(request.graphs))
    durations, scores = request.frames.segments[:, 2].tolist(), array_of(request.scores, np.float64)
    teams = _teams(graphs, scores, len(durations))
    teams = [team for team in teams if team.segments and graphs.sizes[team.original][0] > 1]
    graphs.lay_out({(team.original, team.shape[0]) for team in teams})
    first_counts = graphs.firsts
    if len(graphs.sizes) == 1:
        first_counts = np.arange(len(durations)) * len(scores) * (not is_one_sum)
    kind, jobs, work = Scaled if request.log_semiring else Tropical, [], 0
    for team in teams:
        (items, rows), is_dual = team.shape, request.frames.direction is not None
        ring = _ring_of(kind, items, min(rows, _MAX_WIDE_ROWS) if is_dual else rows, is_dual)
        segments = np.array(sorted(team.segments, key=lambda segment: -durations[segment]))
        graph = graphs.layouts[team.original, ring.items]
        jobs += _fill_rows(_Job(ring, graph, team.scores, segments, first_counts[segments]))
        work += sum(graphs.sizes[team.original]) * sum(durations[i] + 1 for i in team.segments)
    return sorted(jobs, key=lambda job: -len(job.scores) * durations[job.segments[0]]), work


def _fill_rows(job: _Job, chosen: Array | slice = slice(None)) -> list[_Job]:
    """Jobs for some of the segments of one, which may have too many."""
    rows, segments, firsts = job.ring.rows, job.segments[chosen], job.first_counts[chosen]
    return [
        _Job(*job[:3], segments[i : i + rows], firsts[i : i + rows])
        for i in range(0, len(segments), rows)
    ]


def _problem(request: GraphRequest, jobs: list[_Job], counts: int) -> _Problem:
    log_probs, segments, num_frames, slots, wants_posteriors, direction = request.frames
    frames, count = frames_of(log_probs, segments), len(segments)
    slots = max([slots, *(len(job.graph.columns) for job in jobs)])
    posteriors = np.zeros((count * wants_posteriors, num_frames, slots), frames.values.dtype)
    out = _Sums(
        np.full(count, -np.inf), posteriors, np.zeros(counts), np.zeros((count, slots), np.int64)
    )
    if direction is None or request.direction is None:
        return _Problem(frames, out, posteriors[:0], out.counts[:0])
    along = array_of(direction, posteriors.dtype), array_of(request.direction, np.float64)
    return _Problem(frames, out, *along)


def sums(request: GraphRequest) -> GraphSums:
    frames, (jobs, work) = request.frames, _plan(request)
    rows = len(frames.segments) if len(request.graphs.sizes) == 1 else 1
    problem = _problem(request, jobs, request.counts * rows * len(request.scores))
    run_jobs(functools.partial(_run, problem), jobs, work)
    return GraphSums(*tensors_like(frames.log_probs, *problem.sums, frames.segments))


def weighted_counts(request: GraphRequest, weights: Tensor) -> Tensor:
    """Each job has its own sum, and those are added in their order."""
    factors = array_of(weights, np.float64)
    frames = request.frames._replace(segments=request.frames.segments[factors != 0])
    request = request._replace(frames=frames)
    jobs, work = _plan(request, is_one_sum=True)
    problem = _problem(request, jobs, len(request.scores))._replace(weights=factors[factors != 0])
    total, spare, added = problem.sums.counts, list[Array](), [threading.Event() for _ in jobs]

    def count(number: int) -> None:
        try:
            try:
                part = spare.pop()
            except IndexError:
                part = np.empty_like(total)
            part[:] = 0.0
            _run(problem._replace(sums=problem.sums._replace(counts=part)), jobs[number])
            if number:  # so there are no more parts than threads; the longest jobs come first
                added[number - 1].wait()
            with np.errstate(invalid="ignore", over="ignore"):  # weights may be infinite
                np.add(total, part, out=total)
            spare.append(part)
        finally:
            added[number].set()

    run_jobs(count, range(len(jobs)), work, spare_main=True)  # for the events' sake
    return tensors_like(frames.log_probs, total)[0]


def _run(problem: _Problem, job: _Job) -> None:
    """A row that a ring cannot be trusted with goes from Scaled to Wide, and on to Compensated."""
    lost = ~_Sweep(problem, job).run()
    if not lost.any():
        return
    ring, is_one_sum = job.ring, problem.weights is not None
    # To a sum of all rows, a large one has added nothing.
    for first in job.first_counts[lost & (ring.narrow_range or not is_one_sum)]:
        problem.sums.counts[first : first + len(job.scores)] = 0.0
    kind = Wide if ring.narrow_range else Compensated
    wider = _ring_of(kind, ring.items, min(ring.rows, _MAX_WIDE_ROWS), ring.dual)
    retries = _fill_rows(job._replace(ring=wider), lost)
    if is_one_sum and ring.narrow_range:  # the other rows' counts were in the same sum
        retries += _fill_rows(job, ~lost)
    for retry in retries:
        _run(problem, retry)


class _Sweep:
    """One job's passes. Where its history would not fit, it keeps checkpoints and recomputes."""

    def __init__(self, problem: _Problem, job: _Job) -> None:
        self.problem, self.job, sums, count = problem, job, problem.sums, len(job.segments)
        self.steps = (problem.frames.segments[job.segments, 2] + 1).tolist()
        weights = np.ones(count) if problem.weights is None else problem.weights[job.segments]
        self.lanes = sweeps.Lanes(
            job.segments, job.first_counts, weights,
            np.zeros(count), np.zeros(count), np.zeros(count), np.ones(count, bool),
        )  # fmt: skip
        # A narrow ring needs the backward pass even for a total, which it proves exact.
        self.goes_back = bool(job.ring.narrow_range or len(sums.posteriors) or len(sums.counts))
        self._allocate(len(sums.counts) > 0 and not isinstance(job.ring, Tropical))

    def _allocate(self, is_counted: bool) -> None:
        ring, graph, steps = self.job.ring, self.job.graph, self.steps[0]
        nodes, states = len(graph.node_slots) // ring.items, len(graph.state_indices) // ring.items
        forward, slots = len(graph.splits) - 1 - states, -(-len(graph.columns) // ring.items)
        frame, step = forward + slots + 2, (states + 2) * is_counted
        self.sizes = sweeps.Sizes(nodes, forward, slots, frame, states, step)
        block = _BLOCK_WITHOUT_GRADIENT
        if self.goes_back:
            block = block_length(steps, (frame + step) * ring.size)
        self.blocks = list(itertools.pairwise([*range(0, steps, block), steps]))
        kept, table = min(block, steps), (slots + 1) * ring.size
        # The weights are made in whole vectors, however few items the sweeps take at once.
        kind: Any = type(ring)
        self.weighing = ring if ring.dual else _ring_of(kind, _VECTOR, 1, False)
        by_arc = ((len(self.job.scores) + 1) // self.weighing.items + 1) * self.weighing.size
        is_apart = is_counted and self.problem.weights is None
        sizes = {
            "by_arc": by_arc,
            "weights": max(int(graph.splits[-1]) * ring.for_weights.size, by_arc),
            "history": (kept + 1) * frame * ring.size,
            "later": (kept * step + states + 2) * ring.size,
            "onward": ((nodes + 1) * counting.TILE if is_counted else nodes) * ring.size,
            "pending": int(graph.splits[-1] - graph.splits[forward]) * ring.size * is_apart,
            "by_slot": table * ring.items,
            **dict.fromkeys(("emissions", "logs", "tangents"), table),
            "checkpoints": (len(self.blocks) - 1) * frame * ring.size * self.goes_back,
            "ends": ring.size,
        }
        starts = [0, *itertools.accumulate(size + -size % _VECTOR for size in sizes.values())]
        if 8 * starts[-1] > MAX_SCRATCH_BYTES:
            raise ValueError(
                f"row {self.job.segments[0]}: a graph of {len(self.job.scores)} arcs over "
                f"{steps - 1} frames needs {8 * starts[-1] / 2**30:.0f} GiB a thread, and the "
                f"limit is {MAX_SCRATCH_BYTES >> 30} GiB; split the audio, or use "
                "intersect_dense_pruned"
            )
        memory, indices = scratch(starts[-1]), zip(sizes.items(), starts, strict=False)
        self.memory = sweeps.Memory(
            **{name: memory[at : at + size] for (name, size), at in indices}
        )
        self.checkpoints = self.memory.checkpoints.reshape(-1, frame * ring.size)

    def run(self) -> Array:
        """Write the results, and return which rows have exact ones."""
        _, graph, scores, _, first_counts = self.job
        shift = sweeps.fill_weights(
            self.weighing, graph.arcs, scores, first_counts, self.problem.along_arcs, self.memory
        )
        self._forward()
        if self.goes_back and isinstance(self.job.ring, Wide):
            self._leave_large_rows()
        if self.goes_back and self.lanes.trusted.any():
            self._backward()
        if not isinstance(self.job.ring, Compensated):  # a call with no gradient has Wide's totals
            self._write(shift)
        return self.lanes.trusted

    def _leave_large_rows(self) -> None:
        lanes, scores = self.lanes, self.job.scores
        gains = lanes.gains + scores.max(initial=0, where=scores < EXTREME) * np.array(self.steps)
        is_large = (abs(lanes.totals) < EXTREME) & (abs(lanes.totals) + gains > LARGE)
        lanes.trusted[is_large], lanes.weights[is_large] = False, 0.0

    def _advance(self, lanes: sweeps.Lanes, begin: int, end: int) -> None:
        stoppably(
            sweeps.advance, self.job.ring, self.job.graph, self.sizes, self.memory,
            self.problem.frames, self.problem.along_frames, lanes, begin, end,
        )  # fmt: skip

    def _forward(self) -> None:
        history, size = self.memory.history, self.checkpoints.shape[1]
        for index, (begin, end) in enumerate(self.blocks):
            if index:
                if self.goes_back:
                    self.checkpoints[index - 1] = history[:size]
                history[:size] = history[-size:]
            self._advance(self.lanes, begin, end)

    def _backward(self) -> None:
        (ring, graph, scores, *_), (frames, sums, *_) = self.job, self.problem
        lanes, memory, step = self.lanes, self.memory, self.sizes.step * ring.size
        shared = graph, self.sizes, memory
        states = np.full(len(lanes.segments), graph.final)
        for index, (begin, end) in reversed(list(enumerate(self.blocks))):
            is_last = index == len(self.checkpoints)
            if not is_last:
                memory.history[: self.checkpoints.shape[1]] = self.checkpoints[index]
                memory.later[len(memory.later) - step :] = memory.later[:step]
                unrecorded = lanes._replace(scales=lanes.scales.copy(), totals=lanes.totals.copy())
                self._advance(unrecorded, begin, end)
            if isinstance(ring, Tropical):
                counting.trace_back(
                    ring.items, ring.rows, *shared, frames, lanes, len(scores), states,
                    (begin, end), sums.posteriors, sums.counts,
                )  # fmt: skip
                continue
            span = begin, end, is_last
            stoppably(
                sweeps.retreat, ring, ring.plain, *shared, frames, lanes, *span, sums.posteriors
            )
            if not lanes.trusted.any():
                return
            if step:
                arcs, count = len(scores), end - begin
                stoppably(counting.count_arcs, ring, *shared, lanes, arcs, count, sums.counts)

    def _write(self, shift: float) -> None:
        (_, graph, scores, segments, first_counts), sums = self.job, self.problem.sums
        for row, segment in enumerate(segments.tolist()):
            slots, first, steps = len(graph.columns), first_counts[row], self.steps[row]
            sums.totals[segment] = total = self.lanes.totals[row] + shift * steps
            sums.columns[segment, :slots] = graph.columns
            if total > EXTREME:
                sums.totals[segment] = sums.counts[first : first + len(scores)] = np.nan
                sums.posteriors[segment : segment + 1, : steps - 1, :slots] = np.nan
