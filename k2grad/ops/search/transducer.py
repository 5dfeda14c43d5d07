"""Takes streams through the transducer search together, on threads, and keeps what each found."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from k2grad.ops.search import numba_transducer as kernels
from k2grad.ops.search.numba_task import Task
from k2grad.ops.search.numba_transducer import NUM_ARCS, Frontier, Limits
from k2grad.ops.search.segments import HostGraphs, memory_of
from k2grad.runtime.arrays import Array, ranges_of, splits_of
from k2grad.runtime.numba.threads import off_main, run_jobs, stoppably

# In inner-loop steps: the sorting and hashing that a token costs, whatever its arcs.
_WORK_OF_A_TOKEN = 1000


class Frames(NamedTuple):
    """Frames of one stream, or one frame of some streams, in the columns of the kernels."""

    arcs: Array = np.empty((0, kernels.COLUMNS), np.int32)
    facts: Array = np.empty((0, 4), np.int64)


def joined(parts: list[Frames]) -> Frames:
    return Frames(*map(np.concatenate, zip(Frames(), *parts, strict=True)))


def start() -> Frontier:
    """One stream, in the graph's start state, with a context of blanks."""
    zero = np.zeros(1, np.int64)
    return Frontier(splits_of([1]), zero, zero, np.zeros(1), zero)


def _together(frontiers: list[Frontier]) -> Frontier:
    _, *parts = zip(*frontiers, strict=True)
    return Frontier(splits_of([len(x.states) for x in frontiers]), *map(np.concatenate, parts))


def _apart(both: Frontier) -> list[Frontier]:
    parts = (np.split(part, both.splits[1:-1]) for part in both[1:4])
    return [
        Frontier(splits_of([len(states)]), contexts, states, scores, first)
        for contexts, states, scores, first in zip(*parts, both.firsts[:, None], strict=True)
    ]


class Search:
    """Neighbours with one graph form a *team*, which takes one call of the kernel a frame."""

    def __init__(self, graphs: list[HostGraphs], frontiers: list[Frontier], limits: Limits) -> None:
        size = -(-len(graphs) // torch.get_num_threads())
        runs = itertools.groupby(range(len(graphs)), lambda i: (id(graphs[i]), i // size))
        firsts = [next(streams) for _, streams in runs]
        self._teams = list(itertools.pairwise([*firsts, len(graphs)]))
        self._graphs = [
            (x.values, *memory_of(x.scores), x.arc_splits) for x in map(graphs.__getitem__, firsts)
        ]
        self._work = _WORK_OF_A_TOKEN + max(len(x.values) // len(x.arc_splits) for x in graphs)
        self._frontiers = [_together(frontiers[begin:end]) for begin, end in self._teams]
        self._limits, self._num_streams = limits, len(graphs)
        self._frames: list[Frames] = []
        self._list([off_main(kernels.list_contexts, limits, *each[:2]) for each in self._frontiers])

    def _list(self, by_team: list[tuple[Array, ...]]) -> None:
        counts, self.contexts = map(np.concatenate, zip(*by_team, strict=True))
        self.row_splits = splits_of(counts)

    def advance(self, log_probs: Array) -> bool:
        """`log_probs` has a row for each context. False, with no change, at an invalid arc."""
        results: list[tuple[Array, ...]] = [()] * len(self._teams)

        def run(team: int) -> None:
            task, (begin, end) = Task(*self._graphs[team], log_probs), self._teams[team]
            given = self._limits, self._frontiers[team], self.row_splits[begin : end + 1]
            results[team] = stoppably(kernels.advance, task, *given)

        work = self._work * sum(len(each.states) for each in self._frontiers)
        run_jobs(run, range(len(results)), work, spare_main=True)
        if not all(len(each[0]) for each in results):
            return False
        self._frontiers = [Frontier(*each[:5]) for each in results]
        self._frames += [Frames(*each[7:]) for each in results]
        self._list([each[5:7] for each in results])
        return True

    def by_stream(self) -> list[tuple[Frontier, Frames]]:
        """Where each stream stands, and the frames that took it there."""
        arcs, facts = joined(self._frames)
        begins = splits_of(facts[:, NUM_ARCS])[:-1]
        results = []
        for stream, frontier in enumerate(x for team in self._frontiers for x in _apart(team)):
            own = slice(stream, None, self._num_streams)
            rows = ranges_of(facts[own, NUM_ARCS], begins[own])
            results.append((frontier, Frames(arcs.take(rows, axis=0), facts[own].copy())))
        return results
