"""Takes streams through the transducer search together, on threads, and keeps what each found."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from k2grad.ops.search import numba_transducer as kernels
from k2grad.ops.search.errors import StaleGraphs
from k2grad.ops.search.numba_task import Task
from k2grad.ops.search.numba_transducer import Frontier, Limits
from k2grad.ops.search.segments import HostGraphs, memory_of
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.numba.threads import run_jobs, stoppably

# In inner-loop steps: the sorting and hashing that a token costs, whatever its arcs.
_WORK_OF_A_TOKEN = 100


class Frames(NamedTuple):
    """Frames of one stream, or one frame of some streams. All but `arcs` have an entry each."""

    arcs: Array = np.empty((0, 6), np.int32)  # in the columns of the kernels
    num_arcs: Array = np.empty(0, np.int64)
    num_contexts: Array = num_arcs
    num_states: Array = num_arcs  # of the lattice, up to those that these arcs leave
    is_poisoned: Array = np.empty(0, bool)  # the log-probabilities had NaN or +inf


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


class Contexts(NamedTuple):
    values: Array
    splits: Array  # stream -> contexts


def _contexts(frontiers: list[Frontier]) -> Contexts:
    values = np.concatenate([each.contexts for each in frontiers])
    splits = splits_of(np.concatenate([each.splits[1:] - each.splits[:-1] for each in frontiers]))
    is_new = np.ones(len(values) + 1, bool)
    is_new[1:-1] = values[1:] != values[:-1]
    is_new[splits] = True
    firsts = np.flatnonzero(is_new)
    return Contexts(values[firsts[:-1]], firsts.searchsorted(splits))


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
        self.contexts = _contexts(self._frontiers)

    def advance(self, log_probs: Array, is_poisoned: Array) -> None:
        """`log_probs` has a row for each of the contexts, with no NaN or +inf."""
        results: list[tuple[Array, ...]] = [()] * len(self._teams)

        def run(team: int) -> None:
            task, rows = Task(*self._graphs[team], log_probs), slice(*self._teams[team])
            given = self._limits, self._frontiers[team], self.contexts.splits[rows]
            results[team] = stoppably(kernels.advance, task, *given)
            if not len(results[team][0]):
                raise StaleGraphs

        work = self._work * sum(len(each.states) for each in self._frontiers)
        run_jobs(run, range(len(results)), work, spare_main=True)
        frontiers = [Frontier(*each[:5]) for each in results]
        firsts, arcs, counts = (np.concatenate([x[i] for x in results]) for i in (4, 5, 6))
        frame = Frames(arcs, counts, np.diff(self.contexts.splits), firsts, is_poisoned)
        self._frontiers, self.contexts = frontiers, _contexts(frontiers)
        self._frames.append(frame)

    def by_stream(self) -> list[tuple[Frontier, Frames]]:
        """Where each stream stands, and the frames that took it there."""
        every = joined(self._frames)
        tables = [part.reshape(-1, self._num_streams).T.copy() for part in every[1:]]
        begins = splits_of(every.num_arcs)[:-1].reshape(-1, self._num_streams).T
        frontiers = [stream for team in self._frontiers for stream in _apart(team)]
        results = []
        for frontier, begin, counts, *rest in zip(frontiers, begins, *tables, strict=True):
            splits = splits_of(counts)
            rows = np.repeat(begin - splits[:-1], counts) + np.arange(splits[-1])
            results.append((frontier, Frames(every.arcs.take(rows, axis=0), counts, *rest)))
        return results
