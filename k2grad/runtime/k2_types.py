"""What k2grad asks of k2's objects. Real k2's and the fallback's share no base class."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor


class RaggedShape(Protocol):
    """A `k2.RaggedShape` or the fallback's: where the rows of each axis start."""

    @property
    def num_axes(self) -> int: ...

    @property
    def dim0(self) -> int: ...

    def row_splits(self, axis: int, /) -> Tensor: ...

    def row_ids(self, axis: int, /) -> Tensor: ...


class RaggedTensor(Protocol):
    """A `k2.RaggedTensor` or the fallback's: rows of unequal length."""

    @property
    def shape(self) -> RaggedShape: ...

    @property
    def values(self) -> Tensor: ...

    @property
    def num_axes(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...


class RaggedArcs(Protocol):
    """An Fsa's `arcs`. Each value is a source, a destination, a label and a score's bits."""

    def values(self) -> Tensor: ...

    def row_splits(self, axis: int, /) -> Tensor: ...

    def clone(self) -> "RaggedArcs": ...

    def __getattr__(self, name: str, /) -> Any: ...


class Fsa(Protocol):
    """A `k2.Fsa` or a `k2grad.fallback.Fsa`: one graph, or a vector of them (an FsaVec).

    Its scores, its labels and whatever else is set on it are attributes.
    """

    @property
    def shape(self) -> tuple[Any, ...]:
        """(states, None), or (graphs, None, None)."""

    @property
    def num_arcs(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def named_tensor_attr(self, include_scores: bool = True) -> Iterator[tuple[str, Any]]: ...

    def __getitem__(self, index: int, /) -> "Fsa": ...

    def __getattr__(self, name: str, /) -> Any: ...

    def __setattr__(self, name: str, value: Any, /) -> None: ...


FsaT = TypeVar("FsaT", bound=Fsa)  # a result of the same library as an argument


class DenseFsaVec(Protocol):
    """A `k2.DenseFsaVec` or the fallback's: segments of log-probabilities."""

    scores: Tensor

    @property
    def duration(self) -> Tensor: ...

    def dim0(self) -> int: ...
