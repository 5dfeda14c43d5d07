"""The interface that real k2 and the fallback both offer to the gradient layer.

Beyond it, the layer uses only what both libraries' objects have: an Fsa's `scores`, its
attributes and their fillers, and a ragged tensor's `shape`, `values` and `index`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from k2grad.ops.dag.k2_kernels import DeviceDag
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import check_score_count
from k2grad.runtime.k2_types import DenseFsaVec, Fsa, RaggedTensor
from k2grad.runtime.waits import Question

_NONEMPTY_AND_ACCESSIBLE = 2 | 128  # bits of k2.fsa_properties


class Arcs(NamedTuple):
    """The arcs of one or more graphs, as int32 tensors."""

    values: Tensor  # (arcs, 4): source, destination, label, and the bits of a float32 score
    state_splits: Tensor  # graph -> states
    arc_splits: Tensor  # state -> arcs

    @property
    def num_graphs(self) -> int:
        return self.state_splits.shape[0] - 1

    @property
    def has_right_types(self) -> bool:
        values, state_splits, arc_splits = self
        return (
            values.ndim == 2
            and values.shape[1] == 4
            and state_splits.ndim == arc_splits.ndim == 1
            and values.dtype is state_splits.dtype is arc_splits.dtype is torch.int32
        )

    def clone(self) -> "Arcs":
        """With values of their own. The row splits are shared."""
        return Arcs(self.values.clone(), self.state_splits, self.arc_splits)

    def to(self, device: torch.device | str) -> "Arcs":
        if (values := self.values.to(device)) is self.values:
            return self
        return Arcs(values, self.state_splits.to(device), self.arc_splits.to(device))


HostArcs: TypeAlias = tuple[Array, Array, Array]  # the same three, for the CPU's kernels
Derived: TypeAlias = tuple[Arcs, Tensor]  # new arcs, and their arc map


class Survey(NamedTuple):
    """The other fields mean nothing unless the graphs are valid."""

    is_valid: bool  # every index is in range
    is_sorted: bool  # every arc leads to a later state
    most_states: int  # in one graph
    most_arcs: int  # from one state
    top_label: float = math.inf  # infinite where the labels are wrong, or were not asked about
    leaves_a_final: bool = False  # whether an arc does

    def fits(self, num_classes: int) -> bool:
        return self.is_valid and self.top_label < num_classes


class Magnitude(NamedTuple):
    top: float  # no score is higher; NaN if one is
    largest: float  # the size of the largest finite score

    @property
    def has_poison(self) -> bool:
        """Whether there is a NaN or +inf."""
        return not self.top < math.inf


class CheckedGraphs(NamedTuple):
    """Graphs that one call has checked: their arcs are valid, and their labels are classes."""

    arcs: Arcs
    scores: Tensor  # the arcs' own score bits may be out of date
    magnitude: Magnitude
    survey: Survey | None = None  # on a device


class Dense(NamedTuple):
    """Segments of frames in k2's form: column = label + 1, and a last row for the final label."""

    scores: Tensor  # (rows, classes + 1) float32
    row_splits: Tensor  # segment -> rows, int32, on the CPU


class Lattice(NamedTuple):
    arcs: Arcs
    arc_map_a: Tensor  # into the graphs' arcs, also where allow_partial made a final arc of one
    arc_map_b: Tensor  # into the flattened dense scores
    scores: Tensor  # which the arcs hold too if there is a `native` form
    native: Any = None  # the library's own form of `arcs`, on the same memory


class Bounds(NamedTuple):
    """What the checks learned of a search's inputs on a device, where a new look is a wait."""

    most_states: int  # in one graph
    most_arcs: int  # from one state
    largest_step: float  # the size of a finite arc score and a finite frame score together


class ExactSearch(NamedTuple):
    output_beam: float
    max_states: int
    max_arcs: int
    bounds: Bounds | None = None

    def narrowed(self, excess: float) -> "ExactSearch":
        """The next search, after one whose result was `excess` times a limit."""
        beam = self.output_beam * min(max(excess**-0.5, 0.25), 0.75)
        if beam < 1e-4:
            raise ValueError(
                f"the best paths alone exceed max_states={self.max_states} "
                f"or max_arcs={self.max_arcs}"
            )
        return self._replace(output_beam=beam)


class BeamSearch(NamedTuple):
    search_beam: float
    output_beam: float
    min_active_states: int
    max_active_states: int
    allow_partial: bool
    bounds: Bounds | None = None


class Backend(ABC):
    name: str
    fsa_type: type
    dense_type: type

    def read_arcs(self, fsa: Fsa) -> Arcs:
        """An Fsa or FsaVec's arcs, without a copy. Their score bits may be out of date."""
        arcs = self._read_arcs(fsa)
        check_score_count(self.read_scores(fsa), arcs.values.shape[0])
        return arcs

    @abstractmethod
    def _read_arcs(self, fsa: Fsa) -> Arcs: ...

    @abstractmethod
    def make_fsa(self, arcs: Arcs, single: bool, scores: Tensor | None = None) -> Fsa:
        """An Fsa or FsaVec with no attributes, which takes over `arcs` and any new `scores`."""

    def make_lattice(self, lattice: Lattice) -> Fsa:
        return self.make_fsa(lattice.arcs, False, lattice.scores)

    def surely_has_paths(self, fsa: Fsa) -> bool:
        """True only if each of some searched lattices has a complete path."""
        return bool(fsa.properties & _NONEMPTY_AND_ACCESSIBLE == _NONEMPTY_AND_ACCESSIBLE)

    def read_scores(self, fsa: Fsa) -> Tensor:
        """`fsa.scores`, without the slow attribute look-up."""
        scores: Tensor = fsa._tensor_attr["scores"]
        return scores

    def replace_scores(self, fsa: Fsa, scores: Tensor) -> None:
        """Make `scores`, which has the values of `fsa.scores` already, that attribute."""
        fsa._tensor_attr["scores"] = scores

    @abstractmethod
    def read_dense(self, dense: DenseFsaVec) -> Dense: ...

    def ask_dense(self, dense: DenseFsaVec) -> Question[Dense]:
        """`read_dense` on a device. It has checked `dense.scores` when it returns."""
        found = self.read_dense(dense)
        return Question(lambda: found)

    def device_dag(self, fsa: Fsa, is_private: bool = False) -> DeviceDag | None:
        """The graphs for the library's own sweeps, unless it has none that can take them.

        `is_private` is for lattices that a search has just made, with no huge score or NaN, and
        that no user will see. They need neither a check nor a copy.
        """
        return None

    def device_paths(self, fsa: Fsa, dtype: torch.dtype) -> Derived | None:
        """Likewise, each graph's best path."""
        return None

    def device_union(self, arcs: Arcs) -> Derived | None:
        """Likewise, the graphs' union."""
        return None

    @abstractmethod
    def join_ragged(self, parts: Sequence[RaggedTensor]) -> RaggedTensor:
        """Concatenate along the first axis."""

    @abstractmethod
    def intersect_dense(
        self, graphs: CheckedGraphs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        """Graph i, or the only one, over segment a_to_b_map[i]. No score is NaN or +inf."""

    @abstractmethod
    def intersect_dense_pruned(
        self, graphs: CheckedGraphs, dense: Dense, search: BeamSearch
    ) -> Lattice:
        """Intersect one graph for all segments, or one for each. No score is NaN or +inf."""
