"""Arcs as NumPy arrays, which is the form that algorithms work in, and the way back to an Fsa."""

from typing import Any

import numpy as np
import torch

from k2grad.autograd.attributes import derive
from k2grad.backend.arcs import MAX_INT32, as_arcs, check_total
from k2grad.backend.checks import ANY_LABELS, checked_arrays
from k2grad.backend.interface import Arcs, HostArcs
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.fallback.kernels.arcs import NO_EDIT, copy_arcs, group_by_source, properties_of
from k2grad.fallback.kernels.growing import shortened
from k2grad.ops.dag.numba_kernels import global_ends
from k2grad.ops.index.rows import row_order
from k2grad.runtime.arrays import Array, ranges_of
from k2grad.runtime.checks import check_score_count

_ARC_LIMIT, _ARC_LIMIT_PER_ARC = 30_000_000, 20


def arcs_of(name: str, fsa: Fsa) -> Arcs:
    check_fsa(name, fsa)
    check_score_count(fsa._tensor_attr["scores"], fsa.num_arcs)
    return fsa._arcs._flat


def arc_limit(input_arcs: int) -> int:
    """The most arcs that an algorithm may make of so many. More is taken for an explosion."""
    return min(_ARC_LIMIT + _ARC_LIMIT_PER_ARC * input_arcs, MAX_INT32)


def expand(sizes: Array) -> tuple[Array, Array]:
    """For rows of these sizes, each entry's row and its position in it."""
    return np.repeat(np.arange(len(sizes)), sizes), ranges_of(sizes)


def assemble(
    source: Array, dest: Array, labels: Array, state_splits: Array
) -> tuple[HostArcs, Array]:
    """Arcs with no scores yet, stably ordered by source, and that order."""
    count, num_states = len(source), state_splits.item(-1)
    check_total(max(num_states, count))
    columns, splits = np.array([source, dest, labels], np.int32), state_splits.astype(np.int32)
    values, order = np.empty((count, 4), np.int32), np.empty(count, np.int32)
    group_by_source(
        columns, splits, arc_splits := np.zeros(num_states + 2, np.int32), values, order
    )
    return (values, splits, arc_splits[:-1]), order


def label_order(values: Array, arc_splits: Array) -> Array:
    """The order of each state's arcs by label, with -1 last, and then by destination."""
    # Read as one little-endian number, a destination and its label are that key.
    return row_order(arc_splits, values.ravel()[1:-1].view("<u8")[::2].copy())


def copied(
    old: HostArcs, order: Array, edit: int, states: Array | None = None
) -> tuple[HostArcs, Array]:
    """The arcs that `copy_arcs` makes, and their arc map. `states` are some of each graph's."""
    if states is None:
        states, state_splits = np.arange(len(old[2]) - 1, dtype=np.int32), old[1].copy()
    else:
        state_splits = states.searchsorted(old[1]).astype(np.int32)
    check_total(most := len(order) + (edit != NO_EDIT) * len(states))
    values, arc_map = np.empty((most, 4), np.int32), np.empty(most, np.int32)
    new = values, state_splits, np.empty(len(states) + 1, np.int32)
    count = copy_arcs(old, states, order, edit, np.empty_like(old[2]), new, arc_map)
    return (shortened(values, count), state_splits, new[2]), shortened(arc_map, count)


class Wiring:
    """An Fsa's checked arcs. With a `label_limit` its labels are checked too."""

    def __init__(self, fsa: Fsa, name: str = "fsa", label_limit: int = ANY_LABELS) -> None:
        self.arrays = checked_arrays(arcs_of(name, fsa), label_limit)
        self.values, self.state_splits, self.arc_splits = self.arrays
        self.fsa, self.single, self.labels = fsa, fsa._arcs._is_single, self.values[:, 2]
        self.num_graphs, self.num_states = len(self.state_splits) - 1, len(self.arc_splits) - 1

    @property
    def properties(self) -> int:
        return properties_of(*self.arrays)

    @property
    def arcs(self) -> Array:
        return np.arange(len(self.values), dtype=np.int32)

    @property
    def scores(self) -> Array:
        return np.ascontiguousarray(self.fsa.scores.numpy(force=True))

    def derive(self, arcs: HostArcs, arc_map: Array, ret_arc_map: bool = False) -> Any:
        """The Fsa with these arcs, and if asked its arc map."""
        result = derive(self.fsa, as_arcs(*arcs), own := torch.from_numpy(arc_map), self.single)
        return (result, own.to(self.fsa.device, torch.int32, copy=True)) if ret_arc_map else result

    def edited(self, edit: int, ret_arc_map: bool = False) -> Any:
        return self.derive(*copied(self.arrays, self.arcs, edit), ret_arc_map)


class Columns(Wiring):
    """Also the arcs' ends, with states numbered across graphs, and each graph's own two."""

    def __init__(self, fsa: Fsa, name: str = "fsa", label_limit: int = ANY_LABELS) -> None:
        super().__init__(fsa, name, label_limit)
        self.source, self.dest, _ = global_ends(*self.arrays)
        firsts, ends = self.state_splits[:-1], self.state_splits[1:]
        self.sizes = ends - firsts
        has_states = self.sizes.nonzero()
        self.starts, self.finals = firsts[has_states], ends[has_states] - 1
