"""The Numba kernels: deals the segments into jobs, chooses their rings, and runs them."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from k2grad.ops.graph import numba_counts as counting
from k2grad.ops.graph import numba_sweeps as sweeps
from k2grad.ops.graph.merging import with_states_merged
from k2grad.ops.graph.numba_layout import FIRST_ARC, PADDING, Graph, lay_out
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
from k2grad.runtime.numba.threads import run_jobs, scratch, stoppably, thread_count
from k2grad.runtime.scores import EXTREME, LARGE, LOWEST

__all__ = ["spread", "sums", "weighted_counts"]

# The items and the rows of a pack, for a graph with segments of its own and for a shared one.
_ALONE, _SHARED = (8, 1), (4, 8)
# Fewer segments than this are faster one by one.
_MIN_SHARED = 3
# With twice the fields, a Wide or a dual ring would run out of registers.
_MAX_WIDE_ROWS = 4
# A numerator of more nodes than this is looked at on so many frames, before its ring is chosen.
_FEW_NODES, _SAMPLES = 96, 32
# With no gradient, a block has at least so many frames, and about so many values.
_FEWEST_FRAMES, _BLOCK_VALUES = 8, 1 << 15
_ARCS_A_BATCH = 1 << 15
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
    log_probs: Array
    frames: Frames  # the same, as the kernels read them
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
        self.spans = list(itertools.starmap(slice, itertools.pairwise(self.firsts.tolist())))
        self._arcs = [topology.arcs[span] for span in self.spans]
        self._layouts: dict[tuple[int, int, bool], Graph] = {}
        self.originals: list[int] = []
        latest: dict[tuple[int, int], int] = {}
        for graph, (states, arcs) in enumerate(self.sizes):
            other = latest.get((states, arcs))
            if other is None or self._differ(other, graph):
                other = latest[states, arcs] = graph
            self.originals.append(other)

    def _differ(self, one: int, other: int) -> bool:
        return any((self._arcs[one][:, i] != self._arcs[other][:, i]).any() for i in (2, 1, 0))

    def layouts(self, graphs: list[int], items: int, may_band: bool) -> list[Graph]:
        missing = sorted({g for g in graphs if (g, items, may_band) not in self._layouts})
        # A batch is large enough to be worth NumPy's calls, and small enough for the caches.
        batches = itertools.groupby(missing, lambda graph: self.firsts[graph] // _ARCS_A_BATCH)

        def run(batch: list[int]) -> None:
            arcs, states = [self._arcs[g] for g in batch], [self.sizes[g][0] for g in batch]
            keys = ((graph, items, may_band) for graph in batch)
            self._layouts.update(zip(keys, lay_out(arcs, states, items, may_band), strict=True))

        if missing:
            work = 20 * sum(self.sizes[graph][1] for graph in missing)
            run_jobs(run, [list(batch) for _, batch in batches], work)
        return [self._layouts[graph, items, may_band] for graph in graphs]


class _Team(NamedTuple):
    """The segments whose graphs have equal arcs and scores."""

    original: int
    scores: Array
    segments: list[int]


def _teams(graphs: _Graphs, scores: Array, count: int) -> list[_Team]:
    if len(graphs.sizes) == 1:
        return [_Team(0, scores, list(range(count)))]
    teams: list[_Team] = []
    latest: dict[int, _Team] = {}
    for graph, original in enumerate(graphs.originals):
        own = scores[graphs.spans[graph]]
        if original not in latest or not np.array_equal(latest[original].scores, own):
            teams.append(_Team(original, own, []))
            latest[original] = teams[-1]
        latest[original].segments.append(graph)
    return teams


def _plan(request: GraphRequest, is_one_sum: bool = False) -> tuple[list[_Job], int]:
    """The jobs, which never depend on the thread count, and their work."""
    graphs = request.graphs.layout("numba", lambda: _Graphs(request.graphs))
    durations, is_dual = request.frames.segments[:, 2].tolist(), request.direction is not None
    scores = array_of(request.scores, np.float64)
    teams = _teams(graphs, scores, len(durations))
    may_merge = len(teams) == 1 and request.log_semiring and not request.counts
    if may_merge and (merged := with_states_merged(request.graphs, teams[0].scores)):
        graphs = merged.graph.layout("numba", lambda: _Graphs(merged.graph))
        teams = [teams[0]._replace(scores=merged.scores)]
    teams = [team for team in teams if team.segments and graphs.sizes[team.original][0] > 1]
    first_counts = graphs.firsts
    if len(graphs.sizes) == 1:
        first_counts = np.arange(len(durations)) * len(scores) * (not is_one_sum)
    kind, jobs, work = Scaled if request.log_semiring else Tropical, [], 0
    for is_shared, (items, rows) in enumerate([_ALONE, _SHARED]):
        chosen = [team for team in teams if (len(team.segments) >= _MIN_SHARED) == is_shared]
        may_band = request.log_semiring and not is_shared
        layouts = graphs.layouts([team.original for team in chosen], items, may_band)
        ring = _ring_of(kind, items, min(rows, _MAX_WIDE_ROWS) if is_dual else rows, is_dual)
        for team, graph in zip(chosen, layouts, strict=True):
            segments = np.array(sorted(team.segments, key=lambda segment: -durations[segment]))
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
    values, count = log_probs.cpu(), len(segments)
    inputs = values.numpy(force=True), frames_of(values, segments)
    slots = max([slots, *(len(job.graph.columns) for job in jobs)])
    posteriors = np.zeros((count * wants_posteriors, num_frames, slots), inputs[0].dtype)
    out = _Sums(
        np.full(count, -np.inf), posteriors, np.zeros(counts), np.zeros((count, slots), np.int64)
    )
    if direction is None or request.direction is None:
        return _Problem(*inputs, out, posteriors[:0], out.counts[:0])
    along = array_of(direction, posteriors.dtype), array_of(request.direction, np.float64)
    return _Problem(*inputs, out, *along)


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
    total, threads = problem.sums.counts, min(thread_count(work), len(jobs) or 1)
    parts = [problem._replace(sums=problem.sums._replace(counts=total * 0)) for _ in range(threads)]
    for first in range(0, len(jobs), threads):
        run_jobs(lambda pair: _run(*pair), zip(parts, jobs[first:], strict=False), work)
        for part in parts:
            with np.errstate(invalid="ignore", over="ignore"):  # weights may be infinite
                total += part.sums.counts
            part.sums.counts[:] = 0.0
    return tensors_like(frames.log_probs, total)[0]


def _would_underflow(problem: _Problem, job: _Job) -> bool:
    """A guess, which spares a banded graph a sweep in Scaled.

    Where a class of many nodes wins nearly every frame, as the blank does early in training, the
    forward scores stay near the start and the backward scores near the end.
    """
    graph, (row, first, length) = job.graph, problem.frames.segments[job.segments[0]].tolist()
    if not (graph.reach and graph.final > _FEW_NODES and length and len(graph.columns)):
        return False
    frames = problem.log_probs[row, first : first + length : length // _SAMPLES + 1]
    winners = frames.take(graph.columns, 1).argmax(1).tolist()
    if winners.count(winner := winners[0]) < len(winners) - 2:
        return False
    if 4 * np.count_nonzero(graph.node_slots == winner) <= graph.final:
        return False
    # A trained model's tokens may lie between the samples.
    winners = problem.log_probs[row, first : first + length].take(graph.columns, 1).argmax(1)
    return bool(4 * np.count_nonzero(winners != winner) < graph.final)


def _run(problem: _Problem, job: _Job) -> None:
    """A row that a ring cannot be trusted with goes from Scaled to Wide, and on to Compensated."""
    if job.ring.narrow_range and _would_underflow(problem, job):
        job = job._replace(ring=_ring_of(Wide, job.ring.items, job.ring.rows, job.ring.dual))
    if all(trusted := _Sweep(problem, job).run()):
        return
    ring, lost, is_one_sum = job.ring, ~trusted, problem.weights is not None
    # To a sum of all rows, a large one has added nothing.
    for first in job.first_counts[lost & (ring.narrow_range or not is_one_sum)]:
        problem.sums.counts[first : first + len(job.scores)] = 0.0
    kind = Wide if ring.narrow_range else Compensated
    wider = _ring_of(kind, ring.items, min(ring.rows, _MAX_WIDE_ROWS), ring.dual)
    retries = _fill_rows(job._replace(ring=wider), lost)
    if is_one_sum and ring.narrow_range:  # the other rows' counts were in the same sum
        retries += _fill_rows(job, trusted)
    for retry in retries:
        _run(problem, retry)


class _Sweep:
    """One job's passes. Where its history would not fit, it keeps checkpoints and recomputes."""

    def __init__(self, problem: _Problem, job: _Job) -> None:
        self.problem, self.job, sums, count = problem, job, problem.sums, len(job.segments)
        self.steps = [int(problem.frames.segments[i, 2]) + 1 for i in job.segments.tolist()]
        weights = np.ones(count) if problem.weights is None else problem.weights[job.segments]
        self.lanes = sweeps.Lanes(
            job.segments, job.first_counts, weights,
            np.zeros(count), np.zeros(count), np.zeros(count), np.array([True] * count),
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
        block = block_length(steps, (frame + step) * ring.size)
        if not self.goes_back:
            block = min(block, max(_FEWEST_FRAMES, _BLOCK_VALUES // (frame * ring.size)))
        self.blocks = list(itertools.pairwise([*range(0, steps, block), steps]))
        kept, table = min(block, steps), (slots + 1) * ring.size
        is_apart = is_counted and self.problem.weights is None
        entries = len(graph.arcs) + -len(graph.arcs) % _VECTOR
        sizes = {  # in the order of Memory, and each in whole cache lines
            "weights": entries * ring.for_weights.size // ring.items,
            "history": (kept + 1) * frame * ring.size,
            "later": (kept * step + states + 2) * ring.size,
            "onward": ((nodes + 1) * counting.TILE if is_counted else nodes) * ring.size,
            "pending": int(graph.splits[-1] - graph.splits[forward]) * ring.size if is_apart else 0,
            "by_slot": table * ring.items,
            **dict.fromkeys(("emissions", "logs", "tangents"), table),
            "ends": ring.size,
            "checkpoints": (len(self.blocks) - 1) * frame * ring.size * self.goes_back,
        }
        starts = [0, *itertools.accumulate(sizes.values())]
        if 8 * starts[-1] > MAX_SCRATCH_BYTES:
            raise ValueError(
                f"row {self.job.segments[0]}: a graph of {len(self.job.scores)} arcs over "
                f"{steps - 1} frames needs {8 * starts[-1] / 2**30:.0f} GiB a thread, and the "
                f"limit is {MAX_SCRATCH_BYTES >> 30} GiB; split the audio, or use "
                "intersect_dense_pruned"
            )
        memory = scratch(starts[-1])
        *parts, checkpoints = [memory[begin:end] for begin, end in itertools.pairwise(starts)]
        self.memory = sweeps.Memory(*parts)
        self.checkpoints = checkpoints.reshape(-1, frame * ring.size)

    def run(self) -> Array:
        """Write the results, and return which rows have exact ones."""
        ring, lanes, highest = self.job.ring, self.lanes, float(self.job.scores.max(initial=LOWEST))
        if ring.narrow_range and not abs(highest) < LARGE:
            return np.zeros_like(lanes.trusted)
        shift = highest if ring.narrow_range else 0.0
        self._fill_weights(shift)
        self._forward()
        if self.goes_back and isinstance(ring, Wide):
            self._leave_large_rows(highest)
        if self.goes_back and any(lanes.trusted):
            self._backward()
        if not isinstance(ring, Compensated):  # a call with no gradient has Wide's totals
            self._write(shift)
        return lanes.trusted

    def _fill_weights(self, shift: float) -> None:
        """They are made in whole vectors, however few items the sweeps take at once."""
        (ring, graph, scores, _, first_counts), along = self.job, self.problem.along_arcs
        kind: Any = type(ring)
        weighing = ring if ring.dual else _ring_of(kind, _VECTOR, 1, False)
        end = FIRST_ARC + len(scores)
        logs = tangents = np.zeros((end + -end % _VECTOR, weighing.rows))
        logs[PADDING] = -np.inf
        np.subtract(scores[:, None], shift, out=logs[FIRST_ARC:end])
        if ring.dual:  # each row has a direction of its own
            tangents = np.zeros_like(logs)
            for row, first in enumerate(first_counts if len(along) else ()):
                tangents[FIRST_ARC:end, row] = along[first : first + len(scores)]
        by_arc = np.empty(logs.size * ring.fields)
        sweeps.fill_weights(weighing, logs, tangents, by_arc, graph.arcs, self.memory.weights)

    def _leave_large_rows(self, highest: float) -> None:
        lanes, scores = self.lanes, self.job.scores
        if not highest < EXTREME:
            highest = scores.max(initial=0, where=scores < EXTREME)
        for row, steps in enumerate(self.steps):
            size, gain = abs(lanes.totals[row]), lanes.gains[row] + max(highest, 0) * steps
            if size < EXTREME and size + gain > LARGE:
                lanes.trusted[row], lanes.weights[row] = False, 0.0

    def _forward_block(self, lanes: sweeps.Lanes, begin: int, end: int) -> None:
        stoppably(
            sweeps.sweep_forward, self.job.ring, self.job.graph, self.sizes, self.memory,
            self.problem.frames, self.problem.along_frames, lanes, begin, end,
        )  # fmt: skip

    def _forward(self) -> None:
        history, size = self.memory.history, self.checkpoints.shape[1]
        for index, (begin, end) in enumerate(self.blocks):
            if index:
                if self.goes_back:
                    self.checkpoints[index - 1] = history[:size]
                history[:size] = history[-size:]
            self._forward_block(self.lanes, begin, end)

    def _backward(self) -> None:
        (ring, graph, *_), (_, frames, sums, *_) = self.job, self.problem
        lanes, memory, step = self.lanes, self.memory, self.sizes.step * ring.size
        shared = graph, self.sizes, memory
        states = np.array([graph.final] * len(lanes.segments))
        for index, (begin, end) in reversed(list(enumerate(self.blocks))):
            is_last = index == len(self.checkpoints)
            if not is_last:
                memory.history[: self.checkpoints.shape[1]] = self.checkpoints[index]
                memory.later[len(memory.later) - step :] = memory.later[:step]
                unrecorded = lanes._replace(scales=lanes.scales.copy(), totals=lanes.totals.copy())
                self._forward_block(unrecorded, begin, end)
            if isinstance(ring, Tropical):
                counting.trace_back(
                    ring.items, ring.rows, *shared, frames, lanes, states,
                    (begin, end), sums.posteriors, sums.counts,
                )  # fmt: skip
                continue
            span = begin, end, is_last
            stoppably(
                sweeps.sweep_backward,
                ring,
                ring.plain,
                *shared,
                frames,
                lanes,
                *span,
                sums.posteriors,
            )
            if not any(lanes.trusted):
                return
            if step:
                stoppably(counting.count_arcs, ring, *shared, lanes, end - begin, sums.counts)

    def _write(self, shift: float) -> None:
        (_, graph, scores, segments, first_counts), sums = self.job, self.problem.sums
        for row, segment in enumerate(segments.tolist()):
            slots, first, steps = len(graph.columns), first_counts[row], self.steps[row]
            sums.totals[segment] = total = self.lanes.totals[row] + shift * steps
            sums.columns[segment, :slots] = graph.columns
            if total > EXTREME:
                sums.totals[segment] = sums.counts[first : first + len(scores)] = np.nan
                sums.posteriors[segment : segment + 1, : steps - 1, :slots] = np.nan
