"""Graphs without their scores, and what the kernels make of them."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.frames import Request

_T = TypeVar("_T")


class Topology:
    """Valid graphs without their scores, which never change, and the layouts made of them."""

    def __init__(self, arcs: Array, sizes: Array) -> None:
        self.arcs = arcs  # (arcs, 3 or more): source, destination, label
        self.sizes = sizes  # (graphs, 2) int64: states, arcs
        self.max_label = int(arcs[:, 2].max(initial=-1))
        self._layouts: dict[Hashable, Any] = {}

    def layout(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._layouts:
            self._layouts[key] = make()
        found: _T = self._layouts[key]
        return found


# By the identity of a tensor of arcs, which is all that an operator can be given.
_topologies: dict[int, tuple[Topology, Any]] = {}


def label_error(graph: int, label: int, num_classes: int) -> ValueError:
    return ValueError(
        f"graph {graph} has label {label}, but log_probs has {num_classes} classes (labels 0 to "
        f"{num_classes - 1}); was the graph built for another token set?"
    )


def topology_of(arcs: Tensor, sizes: Tensor) -> Topology:
    """`arcs` is a private copy that never changes, so its layouts last as long as it does."""
    key = id(arcs)
    if key not in _topologies:
        topology = Topology(arcs.detach().numpy(), sizes.numpy())
        # Not a lambda: Python swallows a Ctrl-C that lands in a callback's own code.
        _topologies[key] = topology, weakref.ref(arcs, functools.partial(_topologies.pop, key))
    return _topologies[key][0]


class GraphRequest(NamedTuple):
    """One graph for all segments, or one for each, and what to compute of them."""

    frames: Request
    graphs: Topology
    scores: Tensor  # (arcs,), in the device's widest float
    log_semiring: bool
    counts: bool = False  # d total / d arc score: flat, segment after segment
    direction: Tensor | None = None  # of the counts, beside that of the posteriors


class GraphSums(NamedTuple):
    totals: Tensor  # (S,), like the scores
    posteriors: Tensor
    counts: Tensor
    columns: Tensor
    segments: Tensor
