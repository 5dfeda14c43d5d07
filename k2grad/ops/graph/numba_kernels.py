"""The Numba kernels: deals the segments into jobs, and chooses a ring for each."""

import functools
import threading
from typing import NamedTuple

import numpy as np
from torch import Tensor

from k2grad.ops.graph.numba_job import Job, Problem, Sums, Sweep, ring_of
from k2grad.ops.graph.numba_layout import Graph, have_same_arcs, lay_out
from k2grad.ops.graph.topology import GraphRequest, GraphSums, Topology
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.numba.frames import array_of, frames_of, spread, tensors_like
from k2grad.runtime.numba.rings import Scaled, Tropical, Wide
from k2grad.runtime.numba.threads import run_jobs

__all__ = ["spread", "sums", "weighted_counts"]

# The items and the rows of a pack, for a graph with segments of its own and for a shared one.
_ALONE, _SHARED = (8, 1), (4, 8)
# Fewer segments than this are faster one by one.
_MIN_SHARED = 3
# With twice the fields, the Wide ring would run out of registers.
_MAX_WIDE_ROWS = 4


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


def _plan(request: GraphRequest, is_one_sum: bool = False) -> tuple[list[Job], int]:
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
        ring = ring_of(kind, *team.shape, request.frames.direction is not None)
        segments = np.array(sorted(team.segments, key=lambda segment: -durations[segment]))
        graph = graphs.layouts[team.original, ring.items]
        jobs += _fill_rows(Job(ring, graph, team.scores, segments, first_counts[segments]))
        work += sum(graphs.sizes[team.original]) * sum(durations[i] + 1 for i in team.segments)
    return sorted(jobs, key=lambda job: -len(job.scores) * durations[job.segments[0]]), work


def _fill_rows(job: Job, chosen: Array | slice = slice(None)) -> list[Job]:
    """Jobs for some of the segments of one, which may have too many."""
    rows, segments, firsts = job.ring.rows, job.segments[chosen], job.first_counts[chosen]
    return [
        Job(*job[:3], segments[i : i + rows], firsts[i : i + rows])
        for i in range(0, len(segments), rows)
    ]


def _problem(request: GraphRequest, jobs: list[Job], counts: int) -> Problem:
    log_probs, segments, num_frames, slots, wants_posteriors, direction = request.frames
    frames, count = frames_of(log_probs, segments), len(segments)
    slots = max([slots, *(len(job.graph.columns) for job in jobs)])
    posteriors = np.zeros((count * wants_posteriors, num_frames, slots), frames.values.dtype)
    out = Sums(
        np.full(count, -np.inf), posteriors, np.zeros(counts), np.zeros((count, slots), np.int64)
    )
    if direction is None or request.direction is None:
        return Problem(frames, out, posteriors[:0], out.counts[:0])
    along = array_of(direction, posteriors.dtype), array_of(request.direction, np.float64)
    return Problem(frames, out, *along)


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


def _run(problem: Problem, job: Job) -> None:
    lost = ~Sweep(problem, job).run()
    if not lost.any():
        return
    for first in job.first_counts[lost]:
        problem.sums.counts[first : first + len(job.scores)] = 0.0
    items = job.ring.items
    retries = _fill_rows(
        job._replace(ring=ring_of(Wide, items, min(job.ring.rows, _MAX_WIDE_ROWS), job.ring.dual)),
        lost,
    )
    if problem.weights is not None:  # the other rows' counts were in the same sum
        retries += _fill_rows(job, ~lost)
    for retry in retries:
        Sweep(problem, retry).run()
