"""Arcs as NumPy columns, with states numbered across graphs: the form that algorithms work in."""

from functools import cached_property

import numpy as np
import torch

from k2grad.autograd.attributes import derive
from k2grad.backend.arcs import MAX_INT32, check_total
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.fallback.kernels.arcs import group_by_source
from k2grad.fallback.tensors.ragged_arc import flatten
from k2grad.ops.dag.numba_kernels import global_ends
from k2grad.runtime.arrays import Array, ranges_of, splits_of
from k2grad.runtime.checks import check_score_count

_ARC_LIMIT, _ARC_LIMIT_PER_ARC = 30_000_000, 20


def arcs_of(name: str, fsa: Fsa) -> Arcs:
    check_fsa(name, fsa)
    check_score_count(fsa.scores, fsa.num_arcs)
    return flatten(fsa._arcs)


def arc_limit(input_arcs: int) -> int:
    """The most arcs that an algorithm may make of so many. More is taken for an explosion."""
    return min(_ARC_LIMIT + _ARC_LIMIT_PER_ARC * input_arcs, MAX_INT32)


def expand(sizes: Array) -> tuple[Array, Array]:
    """For rows of these sizes, each entry's row and its position in it."""
    return np.repeat(np.arange(len(sizes)), sizes), ranges_of(sizes)


def assemble(source: Array, dest: Array, labels: Array, state_splits: Array) -> tuple[Arcs, Array]:
    """Arcs with no scores yet, stably ordered by source, and that order."""
    check_total(max(state_splits[-1], len(source)))
    columns, splits = np.empty((3, len(source)), np.int32), state_splits.astype(np.int32)
    columns[0], columns[1], columns[2] = source, dest, labels
    values, order = np.empty((len(source), 4), np.int32), np.empty(len(source), np.int64)
    group_by_source(
        columns, splits, arc_splits := np.zeros(splits[-1] + 2, np.int32), values, order
    )
    return Arcs(*map(torch.from_numpy, (values, splits, arc_splits[:-1]))), order


def properties_of(name: str, fsa: Fsa) -> int:
    return fsa_properties._compute(arcs_of(name, fsa))


class Wiring:
    def __init__(self, fsa: Fsa, name: str = "fsa") -> None:
        self.values, self.state_splits, self.arc_splits = checked_arrays(arcs_of(name, fsa))
        self.fsa, self.single = fsa, len(fsa.shape) == 2
        self.source, self.dest, _ = global_ends(self.values, self.state_splits, self.arc_splits)
        firsts, ends = self.state_splits[:-1], self.state_splits[1:]
        self.labels, self.sizes = self.values[:, 2], ends - firsts
        self.num_states, self.arcs = len(self.arc_splits) - 1, np.arange(len(self.values))
        has_states = self.sizes.nonzero()
        self.starts, self.finals = firsts[has_states], ends[has_states] - 1

    @cached_property
    def graph(self) -> Array:
        """The graph of each arc."""
        splits = self.arc_splits[self.state_splits]
        return np.arange(len(self.sizes)).repeat(splits[1:] - splits[:-1])

    @property
    def scores(self) -> Array:
        return self.fsa.scores.detach().cpu().double().numpy()

    def renumbering(self, kept: Array) -> tuple[Array, Array]:
        """The new numbers of the states in a mask, and the new state splits."""
        before = splits_of(kept)
        return before[:-1], before[self.state_splits]

    def derive(
        self,
        source: Array,
        dest: Array,
        labels: Array,
        arc_map: Array,
        state_splits: Array | None = None,
    ) -> tuple[Fsa, torch.Tensor]:
        """The Fsa with these arcs, in any order of their sources, and its arc map."""
        splits = self.state_splits if state_splits is None else state_splits
        arcs, order = assemble(source, dest, labels, splits)
        ordered = arc_map[order].astype(np.int32)
        result = derive(self.fsa, arcs, torch.from_numpy(ordered), self.single)
        return result, torch.from_numpy(ordered.copy()).to(self.fsa.device)

    def select(self, arcs: Array, states: Array | None = None) -> tuple[Fsa, torch.Tensor]:
        """The Fsa with some of these arcs and, if a mask is given, only those states."""
        source, dest, splits = self.source[arcs], self.dest[arcs], None
        if states is not None:
            numbers, splits = self.renumbering(states)
            source, dest = numbers[source], numbers[dest]
        return self.derive(source, dest, self.labels[arcs], arcs, splits)


def label_order(source: Array, dest: Array, labels: Array) -> Array:
    """The order of arcs by source, label with -1 last, and destination."""
    keys = source.astype(np.int64) << 32 | labels.astype(np.int64) & 0xFFFFFFFF
    order = keys.argsort(kind="stable")
    by_key, dests = keys[order], dest[order]
    if ((by_key[1:] == by_key[:-1]) & (dests[1:] < dests[:-1])).any():
        return np.lexsort((dest, keys))
    return order
