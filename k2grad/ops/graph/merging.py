"""Makes one state of those whose arcs are the same, which changes no total.

A graph that has its labels on its states, as an HMM does, has many such: they differ only in the
label that enters them.
"""

import itertools
from typing import NamedTuple

import numpy as np

from k2grad.ops.graph.topology import Topology
from k2grad.runtime.arrays import Array, splits_of

# In a sparser graph the states cost more than the arcs, and merged ones cost more still.
_MIN_DEGREE = 8


class Merged(NamedTuple):
    graph: Topology
    scores: Array


def with_states_merged(graphs: Topology, scores: Array) -> Merged | None:
    """The first graph, if that saves a third of its arcs. It is kept while the scores stay."""
    if len(scores) <= _MIN_DEGREE * graphs.sizes[0, 0]:
        return None
    last: list[tuple[Array, Merged | None]] = graphs.layout("merged", lambda: [(scores[:0], None)])
    known, merged = last[0]
    if not np.array_equal(known, scores):
        merged = _merge(graphs.arcs[: len(scores)], graphs.sizes[0, 0], scores)
        last[0] = scores.copy(), merged
    return merged


def _merge(arcs: Array, states: int, scores: Array) -> Merged | None:
    records = np.rec.fromarrays([arcs[:, 1], arcs[:, 2], scores])
    splits = splits_of(np.bincount(arcs[:, 0], minlength=states)) * records.itemsize
    data, firsts = records.tobytes(), dict[bytes, int]()
    spans = enumerate(itertools.pairwise(splits[:-1].tolist()))  # but for the final state
    same = np.array([*(firsts.setdefault(data[a:b], state) for state, (a, b) in spans), states - 1])
    stays = same == np.arange(states)
    if 3 * np.count_nonzero(is_kept := stays[arcs[:, 0]]) > 2 * len(arcs):
        return None
    kept = arcs[is_kept, :3]
    kept[:, :2] = (stays.cumsum() - 1)[same][kept[:, :2]]
    return Merged(Topology(kept, np.array([[stays.sum(), len(kept)]])), scores[is_kept])
