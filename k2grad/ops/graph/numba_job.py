"""One job's passes. Where its history would not fit, it keeps checkpoints and recomputes."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from k2grad.ops.graph import numba_counts as counting
from k2grad.ops.graph import numba_sweeps as sweeps
from k2grad.ops.graph.numba_layout import Graph
from k2grad.runtime.arrays import Array
from k2grad.runtime.frames import MAX_SCRATCH_BYTES
from k2grad.runtime.numba.frames import Frames, block_length
from k2grad.runtime.numba.rings import Ring, Tropical
from k2grad.runtime.numba.threads import scratch, stoppably
from k2grad.runtime.scores import EXTREME

_BLOCK_WITHOUT_GRADIENT = 8
_VECTOR = 8  # float64 values, which also fill a cache line


@functools.cache
def ring_of(kind: type[Ring], items: int, rows: int, dual: bool) -> Ring:
    """Made once, since each one makes a type for Numba."""
    return kind(items * rows, dual, items)


class Job(NamedTuple):
    """A graph, and at most as many segments as the ring has rows, longest first."""

    ring: Ring
    graph: Graph
    scores: Array  # float64, an entry an arc
    segments: Array
    first_counts: Array


class Sums(NamedTuple):
    """What the jobs fill in, for S segments. A gradient that is not wanted has no rows."""

    totals: Array  # (S,) float64
    posteriors: Array  # (S, T, K); starts as 0
    counts: Array  # flat float64, segment after segment; starts as 0
    columns: Array  # (S, K) int64


class Problem(NamedTuple):
    frames: Frames
    sums: Sums
    # Where to differentiate the posteriors and the counts, shaped like them. A part of 0 is empty.
    along_frames: Array
    along_arcs: Array
    # A factor for each segment, none of them 0. With these, all segments add to the same counts.
    weights: Array | None = None


class Sweep:
    def __init__(self, problem: Problem, job: Job) -> None:
        self.problem, self.job, sums, count = problem, job, problem.sums, len(job.segments)
        self.steps = (problem.frames.segments[job.segments, 2] + 1).tolist()
        weights = np.ones(count) if problem.weights is None else problem.weights[job.segments]
        self.lanes = sweeps.Lanes(
            job.segments, job.first_counts, weights,
            np.zeros(count), np.zeros(count), np.ones(count, bool),
        )  # fmt: skip
        # A narrow ring needs the backward pass even for a total, which it proves exact.
        self.goes_back = bool(job.ring.narrow_range or len(sums.posteriors) or len(sums.counts))
        self._allocate(len(sums.counts) > 0 and not isinstance(job.ring, Tropical))

    def _allocate(self, is_counted: bool) -> None:
        ring, graph, steps = self.job.ring, self.job.graph, self.steps[0]
        nodes, states = len(graph.node_slots) // ring.items, len(graph.state_places) // ring.items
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
        self.weighing = ring if ring.dual else ring_of(kind, _VECTOR, 1, False)
        by_arc = ((len(self.job.scores) + 1) // self.weighing.items + 1) * self.weighing.size
        sizes = {
            "by_arc": by_arc,
            "weights": max(int(graph.splits[-1]) * ring.for_weights.size, by_arc),
            "history": (kept + 1) * frame * ring.size,
            "later": (kept * step + states + 2) * ring.size,
            "onward": ((nodes + 1) * counting.TILE if is_counted else nodes) * ring.size,
            "by_slot": table * ring.items,
            **dict.fromkeys(("emissions", "logs", "slopes"), table),
            "checkpoints": (len(self.blocks) - 1) * frame * ring.size * self.goes_back,
        }
        starts = [0, *itertools.accumulate(size + -size % _VECTOR for size in sizes.values())]
        if 8 * starts[-1] > MAX_SCRATCH_BYTES:
            raise ValueError(
                f"row {self.job.segments[0]}: a graph of {len(self.job.scores)} arcs over "
                f"{steps - 1} frames needs {8 * starts[-1] / 2**30:.0f} GiB a thread, and the "
                f"limit is {MAX_SCRATCH_BYTES >> 30} GiB; split the audio, or use "
                "intersect_dense_pruned"
            )
        memory, places = scratch(starts[-1]), zip(sizes.items(), starts, strict=False)
        self.memory = sweeps.Memory(**{name: memory[at : at + size] for (name, size), at in places})
        self.checkpoints = self.memory.checkpoints.reshape(-1, frame * ring.size)

    def run(self) -> Array:
        """Write the results, and return which rows have exact ones."""
        _, graph, scores, _, first_counts = self.job
        shift = sweeps.fill_weights(
            self.weighing, graph.arcs, scores, first_counts, self.problem.along_arcs, self.memory
        )
        self._forward()
        if self.goes_back:
            self._backward()
        self._write(shift)
        return self.lanes.trusted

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
