"""Graphs as plain tensors, which keep their layouts for the fused kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import MAX_INT32
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.backend.lookup import backend_of
from k2grad.runtime.arrays import Array, row_of
from k2grad.runtime.checks import MAX_CLASSES, check_floats, check_score_count
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import eager, eager_on_old_torch


def sizes_of(state_splits: Array, arc_splits: Array) -> Array:
    """(graphs, 2): the numbers of states and of arcs."""
    splits = np.empty((len(state_splits), 2), np.int64)
    splits[:, 0], splits[:, 1] = state_splits, arc_splits[state_splits]
    return splits[1:] - splits[:-1]


def _most_labels(values: Array, sizes: Array) -> int:
    """The most distinct labels in one graph, not counting the final one."""
    if (label := values[:, 2].max(initial=0)) >= MAX_CLASSES:
        graph = row_of(values[:, 2].argmax(), sizes[:, 1])
        raise ValueError(f"graph {graph} has label {label}, and the limit is {MAX_CLASSES - 1}")
    keys = np.repeat(np.arange(len(sizes)) * MAX_CLASSES, sizes[:, 1]) + values[:, 2]
    return int(np.bincount(np.unique(keys[values[:, 2] >= 0]) // MAX_CLASSES).max(initial=0))


class PreparedGraphs:
    """Graphs that are laid out once, for `intersect_tot_scores` and the losses.

    Make them with `prepare_graphs`: the constructor is private. Their states and labels are fixed,
    and `len` counts the graphs. They can be pickled, and they load with no k2.
    """

    def __init__(
        self, arcs: Arcs, scores: Tensor, num_classes: int | None = None, by_numba: bool = False
    ) -> None:
        """With `num_classes` the graphs serve one call, and a bound on their labels will do."""
        arrays = checked_arrays(arcs, MAX_INT32 if num_classes is None else num_classes, by_numba)
        values, state_splits, arc_splits = (array.copy() for array in arrays)
        self._arcs = Arcs(*map(torch.from_numpy, (values, state_splits, arc_splits)))
        sizes = sizes_of(state_splits, arc_splits)
        self._sizes = torch.from_numpy(sizes)
        self._slots = _most_labels(values, sizes) if num_classes is None else num_classes
        self._scores = scores

    @property
    def scores(self) -> Tensor:
        """(arcs,): the arcs' scores. Each call reads this tensor anew, and sends it gradients."""
        return self._scores

    @eager_on_old_torch
    def with_scores(self, scores: Tensor) -> "PreparedGraphs":
        """(arcs,) scores -> the same graphs with those scores, and no new layout.

        Args:
            scores: (arcs,), of any floating-point dtype.

        Returns:
            New prepared graphs. These do not change.

        Raises:
            ValueError: There is not one score for each arc.
        """
        check_floats("scores", scores, 1)
        check_score_count(scores, self._arcs.values.shape[0])
        other = self.__copy__()  # torch.compile cannot always trace copy.copy
        other._scores = scores
        return other

    @eager_on_old_torch
    def to(self, device: torch.device | str) -> "PreparedGraphs":
        """Move the scores, so that calls on that device need not copy them.

        Args:
            device: Where the scores go.

        Returns:
            New prepared graphs, whose gradients reach the scores of these.
        """
        return self.with_scores(self._scores.to(device))

    def __len__(self) -> int:
        return len(self._sizes)

    def __repr__(self) -> str:
        return f"PreparedGraphs({len(self)} graphs, {len(self._scores)} arcs)"

    def __copy__(self) -> "PreparedGraphs":
        other = object.__new__(PreparedGraphs)
        other._arcs, other._sizes, other._slots = self._arcs, self._sizes, self._slots
        other._scores = self._scores
        return other

    # A pickle holds k2's arcs and not the layout, which is free to change.
    def __getstate__(self) -> dict[str, object]:
        scores = self._scores if self._scores.is_leaf else self._scores.detach()
        # Copies, since multiprocessing moves a tensor's memory from under the layouts.
        arcs = {name: part.clone() for name, part in self._arcs._asdict().items()}
        return {**arcs, "scores": scores}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arcs = Arcs(state["values"], state["state_splits"], state["arc_splits"])
        PreparedGraphs.__init__(self, arcs, state["scores"])


@eager
def prepare_graphs(graphs: Fsa | PreparedGraphs) -> PreparedGraphs:
    """An Fsa or FsaVec -> graphs that `intersect_tot_scores` and the losses lay out only once.

    Use it for a graph that serves many calls, such as a denominator, and under `torch.compile`. The
    layout for a device is made at the first call there.

    Args:
        graphs: One graph, or a vector of them. Prepared graphs are returned as they are.

    Returns:
        Graphs with a copy of the states and labels, and with the tensor `graphs.scores` itself.
            So they see that tensor's updates, and send gradients to it.

    Raises:
        TypeError: `graphs` is no Fsa.
        ValueError: An edit has left an arc invalid, or a label is 2^24 or more.

    Examples:
        >>> import torch, k2grad
        >>> topology = k2grad.prepare_graphs(k2grad.get_backend().ctc_topo(2))
        >>> topology
        PreparedGraphs(1 graphs, 12 arcs)
        >>> k2grad.intersect_tot_scores(topology, torch.zeros(1, 2, 3)).exp().round().tolist()
        [9.0]
    """
    if isinstance(graphs, PreparedGraphs):
        return graphs
    return PreparedGraphs(backend_of("graphs", graphs).read_arcs(graphs), graphs.scores)


def unused_classes(graphs: Sequence[PreparedGraphs], log_probs: Tensor) -> Tensor:
    """(C,): which classes are on no arc."""
    labels = torch.cat([each._arcs.values[:, 2] for each in graphs])
    return ~torch.isin(torch.arange(log_probs.shape[-1]), labels)
