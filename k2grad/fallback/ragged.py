"""k2.ragged: tensors whose rows differ in length."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback import shape as shapes
from k2grad.fallback.missing import PartOfK2, refuse
from k2grad.fallback.shape import RaggedShape
from k2grad.ops.checks import as_int, as_integers, check_same_device, check_tensor
from k2grad.ops.index import check_index, gather, index_and_sum, scatter
from k2grad.ops.index_routes import checked_copy

__all__ = [
    "RaggedShape",
    "RaggedTensor",
    "cat",
    "create_ragged_shape2",
    "create_ragged_tensor",
    "index_and_sum",
    "regular_ragged_shape",
]


def _from_lists(data: Any, dtype: torch.dtype | None) -> tuple[RaggedShape, Tensor]:
    is_text = isinstance(data, str)
    shape, leaves = shapes.shape_of_lists(shapes.parse_lists(data) if is_text else data)
    if is_text:
        leaves = [int(leaf) if leaf.lstrip("+-").isdigit() else float(leaf) for leaf in leaves]
    has_floats = any(isinstance(leaf, float) for leaf in leaves)
    dtype = dtype or (torch.float32 if has_floats else torch.int32)
    if has_floats and not dtype.is_floating_point:
        raise TypeError(f"the values are not all integers, so they cannot be {dtype}")
    try:
        return shape, torch.tensor(leaves, dtype=dtype)
    except RuntimeError as error:
        raise ValueError(f"the values do not fit {dtype}: {error}") from None


class RaggedTensor(PartOfK2):
    """From nested lists, k2's bracketed text, a tensor, or a shape and its flat values."""

    def __init__(
        self,
        data: Any = None,
        dtype: Any = None,
        device: torch.device | str | None = None,
        *,
        shape: RaggedShape | None = None,
        value: Tensor | None = None,
    ) -> None:
        if isinstance(data, RaggedShape):
            shape, value = data, dtype if value is None else value
        if shape is not None:
            if not isinstance(value, Tensor) or value.shape != (shape.numel(),):
                found = tuple(value.shape) if isinstance(value, Tensor) else value
                raise ValueError(
                    f"the shape needs a 1-D tensor of {shape.numel()} values, not {found}"
                )
            check_same_device("value", value, "its shape", shape.row_splits(1))
        elif isinstance(data, Tensor):
            if data.dim() < 2:
                raise ValueError("a ragged tensor needs at least 2 axes")
            shape = regular_ragged_shape(*data.shape[:2])
            for size in data.shape[2:]:
                shape = shape.compose(regular_ragged_shape(shape.numel(), size))
            shape, value = shape.to(data.device), data.reshape(-1)
        elif isinstance(data, str | list | tuple):
            shape, value = _from_lists(data, dtype)
            shape, value = shape.to(device or "cpu"), value.to(device or "cpu")
        else:
            raise TypeError(f"a RaggedTensor cannot be made from {type(data).__name__}")
        self._shape: RaggedShape = shape
        self._values: Tensor = value

    @property
    def shape(self) -> RaggedShape:
        return self._shape

    @property
    def values(self) -> Tensor:
        return self._values

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def is_cuda(self) -> bool:
        return self._values.is_cuda

    @property
    def num_axes(self) -> int:
        return self._shape.num_axes

    @property
    def dim0(self) -> int:
        return self._shape.dim0

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    @property
    def grad(self) -> Tensor | None:
        return self._values.grad

    def requires_grad_(self, requires_grad: bool = True) -> "RaggedTensor":
        self._values.requires_grad_(requires_grad)
        return self

    def numel(self) -> int:
        return len(self._values)

    def tot_size(self, axis: int) -> int:
        return self._shape.tot_size(axis)

    def tolist(self) -> list[Any]:
        return shapes.nest(self._shape, self._values.tolist())

    def clone(self) -> "RaggedTensor":
        return RaggedTensor(self._shape, self._values.clone())

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "RaggedTensor":
        values = self._values.to(dtype or device)
        return (
            self if values is self._values else RaggedTensor(self._shape.to(values.device), values)
        )

    def remove_axis(self, axis: int) -> "RaggedTensor":
        shapes.check_axis(axis, 0, self.num_axes - 1)
        return RaggedTensor(self._shape.remove_axis(axis), self._values)

    def remove_values_eq(self, target: float) -> "RaggedTensor":
        return self._keep(self._values != target)

    def remove_values_leq(self, cutoff: float) -> "RaggedTensor":
        return self._keep(~(self._values <= cutoff))

    def _keep(self, mask: Tensor) -> "RaggedTensor":
        *outer, last = self._shape._splits
        kept = flat.splits_from_sizes(mask)[last.long()]
        return RaggedTensor(shapes.shape_from_splits([*outer, kept]), self._values[mask])

    def sum(self, initial_value: float = 0) -> Tensor:
        """The sum of each innermost list, differentiably."""
        axis = self.num_axes - 1
        sums = scatter(self._shape.row_ids(axis), self._values, self.tot_size(axis - 1))
        return sums + initial_value

    def arange(self, axis: int, begin: int, end: int) -> "RaggedTensor":
        """Rows `begin` to `end` of an axis, which becomes the first. It shares the values."""
        shapes.check_axis(axis, 0, self.num_axes - 1)
        if not 0 <= begin <= end <= self.tot_size(axis):
            raise IndexError(f"rows {begin} to {end} are not among {self.tot_size(axis)}")
        inner = shapes.shape_from_splits(self._shape._splits[axis:])
        shape, span = shapes.narrow(inner, begin, end)
        return RaggedTensor(shape, self._values[span])

    def index(self, indexes: Any, axis: int = 0, need_value_indexes: bool = False) -> Any:
        """Rows of the first axis, where -1 gives an empty one.

        A tensor of indexes gives (rows, value indexes or None). A ragged one gives the rows,
        nested as the indexes are.
        """
        if isinstance(indexes, RaggedTensor):
            rows = self.index(indexes.values)[0]
            return RaggedTensor(indexes.shape.compose(rows.shape), rows.values)
        if axis != 0:
            raise NotImplementedError("k2grad's fallback has RaggedTensor.index for axis 0 only")
        check_index("indexes", indexes, "the ragged tensor", self._values)
        shape, sources = shapes.select(self._shape, checked_copy("indexes", indexes, self.dim0))
        result = RaggedTensor(shape, gather(self._values, sources))
        return result, sources.clone() if need_value_indexes else None

    def __getitem__(self, key: int | slice | Tensor) -> Any:
        if isinstance(key, Tensor) and key.dim():
            return self.index(key)[0]
        if isinstance(key, slice):
            begin, end, step = key.indices(self.dim0)
            if step != 1:
                raise ValueError("a slice of a ragged tensor must have step 1")
            return self.arange(0, begin, max(begin, end))
        row = self.arange(0, as_int("the index", key), as_int("the index", key) + 1)
        return row.values if self.num_axes == 2 else row.remove_axis(0)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedTensor)
            and self._shape == other._shape
            and torch.equal(self._values, other._values)
        )

    def __repr__(self) -> str:
        def show(item: Any, indent: int) -> str:
            if not isinstance(item, list):
                return f"{item:g}" if isinstance(item, float) else str(item)
            gap = ",\n" + " " * indent if item and isinstance(item[0], list) else ", "
            return "[" + gap.join(show(part, indent + 1) for part in item) + "]"

        device = "" if self._values.is_cpu else f"device='{self.device}', "
        return f"RaggedTensor({show(self.tolist(), 14)}, {device}dtype={self.dtype})"


create_ragged_tensor = RaggedTensor


def regular_ragged_shape(dim0: int, dim1: int) -> RaggedShape:
    if dim0 < 0 or dim1 < 0:
        raise ValueError(f"sizes cannot be negative, but are {dim0} and {dim1}")
    return shapes.shape_from_splits([flat.splits_from_sizes(torch.full((dim0,), dim1))])


def create_ragged_shape2(
    row_splits: Tensor | None = None, row_ids: Tensor | None = None, cached_tot_size: int = -1
) -> RaggedShape:
    """A shape of two axes, from its row splits or its row ids."""
    name, given = ("row_ids", row_ids) if row_splits is None else ("row_splits", row_splits)
    if given is None:
        raise ValueError("give row_splits or row_ids")
    check_tensor(name, given, 1)
    given = as_integers(name, given)
    if (given.diff() < 0).any() or (given < 0).any():
        raise ValueError(f"{name} must not be negative or decrease")
    if row_splits is not None and given[:1].tolist() != [0]:
        raise ValueError("row_splits must start with 0")
    sizes = torch.bincount(given) if row_splits is None else given.diff()
    shape = shapes.shape_from_splits([flat.splits_from_sizes(sizes)])
    if cached_tot_size not in (-1, shape.numel()):
        raise ValueError(
            f"cached_tot_size is {cached_tot_size}, but there are {shape.numel()} elements"
        )
    return shape


def cat(srcs: Sequence[RaggedTensor], axis: int) -> RaggedTensor:
    if axis != 0:
        raise NotImplementedError("k2grad's fallback has ragged.cat for axis 0 only")
    if len({(src.num_axes, src.dtype) for src in srcs}) != 1:
        raise ValueError("cat needs one or more ragged tensors, with the same axes and dtype")
    layers = zip(*(src.shape._splits for src in srcs), strict=True)
    shape = shapes.shape_from_splits([flat.join_splits(layer) for layer in layers])
    return RaggedTensor(shape, torch.cat([src.values for src in srcs]))


def __getattr__(name: str) -> NoReturn:
    refuse("k2.ragged", name)
