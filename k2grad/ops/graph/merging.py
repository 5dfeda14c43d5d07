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
    same: Array  # for each old state, the first that has its arcs


def with_states_merged(graphs: Topology, scores: Array) -> Merged | None:
    """The first graph, if that saves a third of its arcs. It is kept while the scores stay."""
    if len(scores) <= _MIN_DEGREE * (states := graphs.sizes[0, 0]):
        return None
    last: list[tuple[Array, Merged | None]] = graphs.layout("merged", lambda: [(scores[:0], None)])
    (known, merged), arcs = last[0], graphs.arcs[: len(scores)]
    if np.array_equal(known, scores):
        return merged
    splits = graphs.layout("splits", lambda: splits_of(np.bincount(arcs[:, 0], minlength=states)))
    # Most graphs show by their states' destinations and first scores that they cannot save enough.
    firsts, sizes = splits[:-1].clip(max=len(arcs) - 1), np.diff(splits)
    keys = scores[firsts].view(np.int64) + np.add.reduceat(arcs[:, 1], firsts, dtype=np.int64)
    if 3 * sizes[np.unique(keys, return_index=True)[1]].sum() > 2 * len(arcs):
        return None
    last[0] = scores.copy(), (merged := _merge(arcs, splits, scores, merged))
    return merged


def _merge(arcs: Array, splits: Array, scores: Array, before: Merged | None) -> Merged | None:
    records, states = np.rec.fromarrays([arcs[:, 1], arcs[:, 2], scores]), len(splits) - 1
    data, firsts = records.tobytes(), dict[bytes, int]()
    ends = (splits[:-1] * records.itemsize).tolist()  # but for the final state
    spans = enumerate(itertools.pairwise(ends))
    same = np.array([*(firsts.setdefault(data[a:b], state) for state, (a, b) in spans), states - 1])
    stays = same == np.arange(states)
    if 3 * np.count_nonzero(is_kept := stays[arcs[:, 0]]) > 2 * len(arcs):
        return None
    if before and np.array_equal(before.same, same):  # with its layout
        return before._replace(scores=scores[is_kept])
    kept = arcs[is_kept, :3]
    kept[:, :2] = (stays.cumsum() - 1)[same][kept[:, :2]]
    return Merged(Topology(kept, np.array([[stays.sum(), len(kept)]])), scores[is_kept], same)
