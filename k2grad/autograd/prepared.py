"""Graphs as plain tensors, laid out for the fused kernels."""

import copy
from typing import Any

import torch
from torch import Tensor

from k2grad.backend.interface import Arcs, Fsa, check_score_count
from k2grad.backend.lookup import backend_of
from k2grad.kernels.cpu.layout import SLOTS, find_bad_arc, lay_out
from k2grad.ops.checks import check_floats
from k2grad.ops.function import eager
from k2grad.ops.fused_inputs import MAX_CLASSES
from k2grad.ops.fused_passes import label_error


def check_arcs(arcs: Arcs, num_classes: int | None) -> None:
    """Refuse labels beyond the classes, and arcs that an edit in place has made invalid."""
    limit = MAX_CLASSES if num_classes is None else num_classes
    if not arcs.values.is_cpu:  # a decoding graph is too large to fetch at every call
        labels = arcs.values[:, 2]
        if ((labels >= -1) & (labels < limit)).all():
            return
    values, state_splits, arc_splits = arcs.arrays()
    graph, arc = find_bad_arc(values, state_splits, arc_splits, limit)
    if graph < 0:
        return
    source, dest, label, _ = values[arc].tolist()
    if label < limit:
        raise ValueError(
            f"graph {graph} has an arc from state {source} to {dest} with label {label}; exactly "
            "the arcs into the last state must have label -1, and no label may be lower"
        )
    if num_classes is None:
        raise ValueError(f"graph {graph} has label {label}, and the limit is {limit - 1}")
    raise label_error(graph, label, num_classes)


class PreparedGraphs:
    """What `prepare_graphs` returns: fixed states and labels, and `scores`, read at each call."""

    def __init__(self, arcs: Arcs, scores: Tensor, num_classes: int | None = None) -> None:
        arcs = arcs.to("cpu")
        check_arcs(arcs, num_classes)
        layout, table = lay_out(*arcs.arrays())
        self._arcs = arcs
        self._layout, self._table = torch.from_numpy(layout), torch.from_numpy(table)
        self._slots = int(table[:, SLOTS].max(initial=0))
        self._scores, self._num_arcs = scores, len(arcs.values)

    @property
    def scores(self) -> Tensor:
        return self._scores

    def with_scores(self, scores: Tensor) -> "PreparedGraphs":
        """The same graphs and layout, with other scores (arcs,) of any floating-point dtype."""
        check_floats("scores", scores, 1)
        check_score_count(scores, self._num_arcs)
        other = copy.copy(self)
        other._scores = scores
        return other

    def to(self, device: torch.device | str) -> "PreparedGraphs":
        return self.with_scores(self._scores.to(device))

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"PreparedGraphs({len(self)} graphs, {len(self._scores)} arcs)"

    def __copy__(self) -> "PreparedGraphs":
        other = object.__new__(PreparedGraphs)
        other.__dict__.update(self.__dict__)
        return other

    # A pickle holds k2's arcs and not the layout, which is free to change.
    def __getstate__(self) -> dict[str, Any]:
        scores = self._scores if self._scores.is_leaf else self._scores.detach()
        return {**self._arcs._asdict(), "scores": scores}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arcs = Arcs(state["values"], state["state_splits"], state["arc_splits"])
        PreparedGraphs.__init__(self, arcs, state["scores"])


@eager
def prepare_graphs(graphs: Fsa | PreparedGraphs) -> PreparedGraphs:
    """Lay an Fsa or FsaVec out once, for `intersect_tot_scores` and the losses.

    The result keeps a copy of the states and labels, and the tensor `graphs.scores` itself: it
    sees that tensor's updates and sends gradients to it.
    """
    if isinstance(graphs, PreparedGraphs):
        return graphs
    arcs = backend_of("graphs", graphs).read_arcs(graphs)
    return PreparedGraphs(Arcs(*(part.to("cpu", copy=True) for part in arcs)), graphs.scores)
