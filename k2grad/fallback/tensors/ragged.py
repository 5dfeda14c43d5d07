"""k2.ragged: tensors whose rows differ in length."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback.missing import refuse
from k2grad.fallback.tensors import shape as shapes
from k2grad.fallback.tensors.ragged_base import RaggedBase
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.fallback.tensors.shape_builders import create_ragged_shape2, random_ragged_shape
from k2grad.ops.index.functions import gather, index_and_sum, index_select
from k2grad.runtime.checks import as_int, check_same_device

__all__ = [
    "RaggedShape",
    "RaggedTensor",
    "cat",
    "create_ragged_shape2",
    "create_ragged_tensor",
    "index",
    "index_and_sum",
    "random_ragged_shape",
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


class RaggedTensor(RaggedBase):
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
        self._shape, self._values = shape, value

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

    def normalize(self, use_log: bool) -> "RaggedTensor":
        """Make each innermost list sum to 1, as probabilities or as their logs."""
        return RaggedTensor(self._shape, self._rows().normalized(use_log))

    def add(self, value: Tensor, alpha: float = 1) -> "RaggedTensor":
        """Add alpha * value[i] to innermost list i."""
        rows = self._rows()
        if value.shape != (rows.count,):
            raise ValueError(f"value must have shape ({rows.count},), but has {tuple(value.shape)}")
        return RaggedTensor(
            self._shape, self._values + (alpha * gather(value, rows.ids)).to(self.dtype)
        )

    def unique(
        self, need_num_repeats: bool = False, need_new2old_indexes: bool = False
    ) -> tuple[Any, Any, Any]:
        """The distinct innermost lists within each outer one; if asked, their counts and places."""
        if self.num_axes > 3 or self.dtype.is_floating_point:
            raise ValueError("unique needs a ragged tensor of integers, with 2 or 3 axes")
        groups = (
            self._shape.get_layer(0) if self.num_axes == 3 else regular_ragged_shape(1, self.dim0)
        )
        hashes = RaggedTensor(groups.to(self.device), self._rows().hashes())
        order, owners = hashes.sort_(need_new2old_indexes=True), hashes.shape.row_ids(1)
        is_first = torch.ones_like(order, dtype=torch.bool)
        is_first[1:] = (hashes.values.diff() != 0) | (owners.diff() != 0)
        firsts = RaggedTensor(hashes.shape, torch.arange(len(order)).to(order))._keep(is_first)
        counts = RaggedTensor(
            firsts.shape, firsts.values.diff(append=order.new_tensor([len(order)]))
        )
        places = order[is_first]
        result = self.index(places, self.num_axes - 2)[0]
        return (
            result,
            counts if need_num_repeats else None,
            places if need_new2old_indexes else None,
        )

    @staticmethod
    def cat(srcs: Sequence["RaggedTensor"], axis: int) -> "RaggedTensor":
        return cat(srcs, axis)

    def arange(self, axis: int, begin: int, end: int) -> "RaggedTensor":
        """Rows `begin` to `end` of an axis, which becomes the first. It shares the values."""
        shapes.check_axis(axis, 0, self.num_axes - 1)
        if not 0 <= begin <= end <= self.tot_size(axis):
            raise IndexError(f"rows {begin} to {end} are not among {self.tot_size(axis)}")
        inner = shapes.shape_from_splits(self._shape._splits[axis:])
        shape, span = shapes.narrow(inner, begin, end)
        return RaggedTensor(shape, self._values[span])

    def index(self, indexes: Any, axis: int = 0, need_value_indexes: bool = False) -> Any:
        """Items of an axis. On the first, -1 gives an empty row.

        A tensor of indexes gives (rows, value indexes or None). A ragged one gives the rows,
        nested as the indexes are.
        """
        if isinstance(indexes, RaggedTensor):
            rows = self.index(indexes.values)[0]
            return RaggedTensor(indexes.shape.compose(rows.shape), rows.values)
        shape, sources = self._shape.index(axis, indexes)
        values = index_select(self._values, sources)  # type: ignore[arg-type]
        return RaggedTensor(shape, values), sources if need_value_indexes else None

    def __getitem__(self, key: int | slice | Tensor) -> Any:
        if isinstance(key, Tensor) and key.dim():
            return self.index(key)[0]
        if isinstance(key, slice):
            begin, end, step = key.indices(self.dim0)
            if step != 1:
                raise ValueError("a slice of a ragged tensor must have step 1")
            return self.arange(0, begin, end if end > begin else begin)
        row = self.arange(0, as_int("the index", key), as_int("the index", key) + 1)
        return row.values if self.num_axes == 2 else row.remove_axis(0)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedTensor)
            and self._shape == other._shape
            and torch.equal(self._values, other._values)
        )


create_ragged_tensor = RaggedTensor


regular_ragged_shape = RaggedShape.regular_ragged_shape


def index(src: Tensor, indexes: RaggedTensor, default_value: float | None = None) -> RaggedTensor:
    """A 1-D tensor's entries, in the shape of `indexes`."""
    return RaggedTensor(indexes.shape, index_select(src, indexes.values, default_value or 0))


def simple_ragged_index_select(src: Tensor, indexes: RaggedTensor) -> Tensor:
    """The one nonzero entry of `src` that each row of `indexes` picks, or 0."""
    picked = index(src, indexes).remove_values_eq(0)
    if picked.shape.max_size(1) > 1:
        raise ValueError("a row of indexes picks more than one nonzero entry")
    return picked.sum()


def cat(srcs: Sequence[RaggedTensor], axis: int) -> RaggedTensor:
    """Join the first axes, or with axis 1 the rows that have the same number."""
    shapes.check_axis(axis, 0, 2)
    if len({(src.num_axes, src.dtype) for src in srcs}) != 1:
        raise ValueError("cat needs one or more ragged tensors, with the same axes and dtype")
    layers = zip(*(src.shape._splits for src in srcs), strict=True)
    shape = shapes.shape_from_splits([flat.join_splits(layer) for layer in layers])
    joined = RaggedTensor(shape, torch.cat([src.values for src in srcs]))
    if axis == 0:
        return joined
    if len({src.dim0 for src in srcs}) != 1:
        raise ValueError("on axis 1, cat needs ragged tensors with equally many rows")
    by_row = torch.arange(joined.dim0, device=joined.device).view(len(srcs), -1).T
    side_by_side: RaggedTensor = joined.index(RaggedTensor(by_row))
    return side_by_side.remove_axis(1)


def __getattr__(name: str) -> NoReturn:
    refuse("k2.ragged", name)
