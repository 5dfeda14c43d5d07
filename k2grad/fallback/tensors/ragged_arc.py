"""What `Fsa.arcs` is, and k2's tensor form of it."""

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.interface import Arcs
from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.tensors import shape as shapes
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import check_tensor

# With few arcs, a state number beyond this is a mistake, and would take gigabytes.
MAX_UNUSED_STATES = 10_000_000


class RaggedArc(PartOfK2):
    """The arcs of a graph, as `Fsa.arcs` gives them.

    The axes are `[state][arc]` for a single Fsa, and `[fsa][state][arc]` for an FsaVec. As in k2,
    `shape`, `values` and the sizes are methods here, although `RaggedTensor` has them as
    properties. Two are equal if their shapes, arcs and scores are.

    Args:
        shape: A shape of 2 or 3 axes, with an element for each arc.
        values: An int32 tensor (num_arcs, 4); see `values`.

    Raises:
        ValueError: If the shape has more axes, or the values do not fit it or are not int32.
    """

    _scores: Tensor | None = None  # an Fsa's, which `values` has yet to write into the arcs

    def __init__(self, shape: RaggedShape, values: Tensor) -> None:
        if values.dtype != torch.int32 or values.shape != (shape.numel(), 4) or shape.num_axes > 3:
            raise ValueError(
                f"arcs need a shape of 2 or 3 axes, and int32 values ({shape.numel()}, 4)"
            )
        self._is_single = shape.num_axes == 2
        self._flat = (flat.one_graph if self._is_single else Arcs)(
            values.contiguous(), *shape._splits
        )

    def shape(self) -> RaggedShape:
        """Return the shape that groups the arcs by state, and the states by graph."""
        return shapes.shape_from_splits(self._flat[2 if self._is_single else 1 :])

    def values(self) -> Tensor:
        """Return the arcs' own int32 tensor (num_arcs, 4).

        A row holds the source, the destination, the label, and the bits of the float32 score. Each
        graph numbers its states from 0.
        """
        if (scores := self._scores) is not None:
            flat.score_column(self._flat.values.data).copy_(scores)
            self._scores = None
        return self._flat.values

    def num_axes(self) -> int:
        """Return 2 for a single Fsa, and 3 for an FsaVec."""
        return 2 if self._is_single else 3

    def dim0(self) -> int:
        """Return the number of states of a single Fsa, or of graphs of an FsaVec."""
        return self._flat[2 if self._is_single else 1].numel() - 1

    def num_elements(self) -> int:
        """Return the number of arcs."""
        return self._flat.values.shape[0]

    def tot_size(self, axis: int) -> int:
        """Count the items of an axis.

        Args:
            axis: In an FsaVec, 0 for graphs, 1 for states and 2 for arcs. In a single Fsa, 0 for
                states and 1 for arcs.

        Returns:
            The number of items, over all graphs.
        """
        return self.shape().tot_size(axis)

    def row_splits(self, axis: int) -> Tensor:
        """Return where each graph's states, or each state's arcs, start.

        Args:
            axis: The axis of the states or of the arcs; see `tot_size`.

        Returns:
            An int32 tensor of length `tot_size(axis - 1) + 1`. Do not edit it.
        """
        return self.shape().row_splits(axis)

    def row_ids(self, axis: int) -> Tensor:
        """Return the graph of each state, or the state of each arc.

        Args:
            axis: The axis of the states or of the arcs; see `tot_size`.

        Returns:
            An int32 tensor of length `tot_size(axis)`. States are numbered across all graphs.
        """
        return self.shape().row_ids(axis)

    def tot_sizes(self) -> list[int]:
        """Return the number of items on each axis."""
        return list(self.shape().tot_sizes())

    def is_cpu(self) -> bool:
        """Return whether the arcs are on the CPU."""
        return self._flat.values.is_cpu

    def is_cuda(self) -> bool:
        """Return whether the arcs are on a CUDA device."""
        return self._flat.values.is_cuda

    def cpu(self) -> "RaggedArc":
        """Return the arcs on the CPU."""
        return self.to("cpu")

    def __getstate__(self) -> tuple[object, ...]:
        return shapes.pickled_state(self.shape(), self.values())

    def __setstate__(self, state: tuple[object, ...]) -> None:
        RaggedArc.__init__(self, *shapes.read_pickled_state(state))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RaggedArc) or self.shape() != other.shape():
            return False
        ours, theirs = self.values(), other.values()
        scores = flat.score_column(ours), flat.score_column(theirs)
        return torch.equal(ours[:, :3], theirs[:, :3]) and torch.equal(*scores)

    def __hash__(self) -> int:
        return hash(self.shape().tot_sizes())  # which no edit changes

    def __repr__(self) -> str:
        rows = zip(self.values().tolist(), flat.score_column(self.values()).tolist(), strict=True)
        arcs = [f"{source} {dest} {label} {score:g}" for (source, dest, label, _), score in rows]
        return shapes.bracketed(shapes.nest(self.shape(), arcs))

    def clone(self) -> "RaggedArc":
        """Return a copy with its own values."""
        return unflatten(Arcs(self.values().clone(), *self._flat[1:]), self._is_single)

    def to(self, device: torch.device | str) -> "RaggedArc":
        """Move the arcs to a device.

        Args:
            device: The device to move to.

        Returns:
            The arcs on that device. They share memory with these if they were already there.
        """
        return unflatten(Arcs(self.values(), *self._flat[1:]).to(device), self._is_single)

    def index(self, axis: int, i: int) -> tuple["RaggedArc", int]:
        """Take the arcs of one graph of an FsaVec.

        Args:
            axis: It must be 0.
            i: The number of the graph.

        Returns:
            The graph's arcs, which share memory with these, and the number of its first arc.

        Raises:
            IndexError: If there is no such graph.
            ValueError: If `axis` is not 0, or these are the arcs of a single Fsa.
        """
        if axis != 0 or self.num_axes() != 3:
            raise ValueError("only an FsaVec can be indexed, on axis 0; see create_fsa_vec")
        if not 0 <= i < self.dim0():
            raise IndexError(f"graph {i} is not among {self.dim0()}")
        shape, span = shapes.narrow(self.shape(), i, i + 1)
        return unflatten(Arcs(self.values()[span], *shape._splits), True), span.start


def unflatten(arcs: Arcs, single: bool) -> RaggedArc:
    """Of contiguous arcs that are known to fit their splits."""
    ragged = object.__new__(RaggedArc)
    ragged._flat, ragged._is_single = arcs, single
    return ragged


def _checked(values: Array, state_counts: Array, arc_counts: Array) -> Arcs:
    if (num_states := state_counts.sum()) > 2 * len(values) + MAX_UNUSED_STATES:
        raise ValueError(
            f"{num_states} states are too many for {len(values)} arcs; "
            f"at most {MAX_UNUSED_STATES} may be unused"
        )
    graph, sources = np.arange(len(arc_counts)).repeat(arc_counts), values[:, 0]
    misplaced = (sources < 0) | (sources >= state_counts[graph])
    misplaced[1:] |= (sources[1:] < sources[:-1]) & (graph[1:] == graph[:-1])
    if misplaced.any():
        arc = misplaced.argmax()
        raise ValueError(
            f"arc {arc} leaves state {sources[arc]}; arcs must be ordered by source state, "
            "and the final state must be the last"
        )
    return flat.arcs_from_sizes(values, state_counts, arc_counts)


def from_tensor(tensor: Tensor) -> RaggedArc:
    """Read (arcs, 4) for an Fsa, or for an FsaVec 1-D: n, 0, state splits, arc splits, arcs."""
    check_tensor("arcs", tensor)
    if tensor.dtype != torch.int32:
        raise TypeError(f"arcs must have dtype int32, not {tensor.dtype}")
    array = tensor.cpu().numpy().copy()
    if array.ndim == 2 and array.shape[1] == 4:
        num_states = int(max(array[:, 0].max(), array[:, 1].max())) + 1 if len(array) else 0
        counts = np.array([[num_states], [len(array)]])
        return unflatten(_checked(array, *counts).to(tensor.device), single=True)
    count = int(array[0]) if array.ndim == 1 and len(array) else -1
    header = 2 * count + 4
    if count < 0 or len(array) < header or len(array) != header + 4 * int(array[header - 1]):
        raise ValueError(f"a tensor of shape {array.shape} is neither (arcs, 4) nor a whole FsaVec")
    splits = array[2:header].reshape(2, -1).astype(np.int64)
    if splits[:, 0].any() or ((counts := np.diff(splits)) < 0).any():
        raise ValueError("the FsaVec's row splits must start at 0 and never decrease")
    arcs = _checked(array[header:].reshape(-1, 4), *counts)
    return unflatten(arcs.to(tensor.device), single=False)


def to_tensor(arcs: RaggedArc) -> Tensor:
    values = arcs.values()
    if arcs.num_axes() == 2:
        return values.clone()
    states = arcs.row_splits(1)
    header = [values.new_tensor([arcs.dim0(), 0]), states, arcs.row_splits(2)[states.long()]]
    return torch.cat([*header, values.reshape(-1)])
