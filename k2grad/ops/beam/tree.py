"""The tree in which spellings share their beginnings."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array, splits_of


class Tree(NamedTuple):
    """Node 0 is the root. Nodes go by depth, then by parent, then by unit."""

    units: Array  # on the way into each node
    parents: Array
    depths: Array
    children: Array  # node n has those from children[n] up to children[n + 1]
    paths: Array  # the node after each unit of each spelling
    splits: Array  # where each spelling starts in `paths`

    @property
    def ends(self) -> Array:
        """The last node of each spelling."""
        ends: Array = self.paths[self.splits[1:] - 1]
        return ends

    def best_below(self, values: Array) -> Array:
        """A value for each of `paths` -> each node's greatest, and 0 at the root."""
        best = np.full(len(self.units), -np.inf)
        np.maximum.at(best, self.paths, values)
        best[0] = 0.0
        return best


def grow_tree(spellings: Sequence[Sequence[int]]) -> Tree:
    """No spelling is empty, and no unit is negative."""
    splits = splits_of([len(spelling) for spelling in spellings])
    flat = np.fromiter(itertools.chain.from_iterable(spellings), np.int64, int(splits[-1]))
    width, paths = int(flat.max(initial=0)) + 1, np.empty_like(flat)
    indexes, ends, nodes = splits[:-1], splits[1:], np.zeros(len(spellings), np.int64)
    levels, size = [np.zeros(1, np.int64)], 1
    while len(indexes):
        keys, ranks = np.unique(nodes * width + flat[indexes], return_inverse=True)
        paths[indexes] = nodes = ranks + size
        levels.append(keys)
        size += len(keys)
        goes_on = indexes + 1 < ends
        indexes, ends, nodes = indexes[goes_on] + 1, ends[goes_on], nodes[goes_on]
    parents, units = np.divmod(np.concatenate(levels), width)
    depths = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
    children = 1 + splits_of(np.bincount(parents[1:], minlength=size))
    return Tree(units, parents, depths, children, paths, splits)
