"""k2.ragged: tensors whose rows differ in length."""

import contextlib
import math
import re
import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback.missing import PartOfK2, refuse
from k2grad.fallback.tensors import shape as shapes
from k2grad.fallback.tensors.shape import RaggedShape, create_ragged_shape2, random_ragged_shape
from k2grad.ops.index.functions import gather, index_and_sum, index_select
from k2grad.ops.index.rows import Rows
from k2grad.runtime.checks import as_int, check_same_device
from k2grad.runtime.devices import upload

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
        shapes.leaf_types(leaves)
        leaves = [int(leaf) if leaf.lstrip("+-").isdigit() else float(leaf) for leaf in leaves]
    if leaves and dtype in (None, torch.int32):
        with contextlib.suppress(struct.error, TypeError):  # unless all are integers that fit
            packed = bytearray(struct.Struct(f"{len(leaves)}i").pack(*leaves))
            return shape, torch.from_numpy(np.frombuffer(packed, np.int32))
    has_floats = any(issubclass(kind, float) for kind in shapes.leaf_types(leaves))
    dtype = dtype or (torch.float32 if has_floats else torch.int32)
    if has_floats and not dtype.is_floating_point:
        raise TypeError(f"the values are not all integers, so they cannot be {dtype}")
    try:
        return shape, torch.tensor(leaves, dtype=dtype).view(len(leaves))
    except RuntimeError as error:
        raise ValueError(f"the values do not fit {dtype}: {error}") from None


class RaggedTensor(PartOfK2):
    """Nested lists of numbers whose lengths differ, stored as a shape and a flat tensor.

    There are at least two axes, as in `[utterance][word]`. Reductions such as `sum` and `max` work
    on the innermost lists. `RaggedTensor(shape, values)` pairs a shape with its values, and does
    not copy them. A tensor's memory is shared if it is contiguous, and otherwise copied.

    Args:
        data: Nested lists, text such as `"[ [1 2] [] ]"`, a tensor of 2 or more dimensions, or a
            `RaggedShape`.
        dtype: For lists and text, the dtype of the values. The default is int32, or float32 if any
            value is a float. After a `RaggedShape`, this argument is the values.
        device: For lists and text, the device. The default is the CPU.
        shape: The shape, in place of `data`.
        value: The values for a shape, as a 1-D tensor of length `shape.numel()`.
        s: Text, in place of `data`.
        tensor: A tensor, in place of `data`.

    Raises:
        TypeError: If `data` is of another type, or has floats and `dtype` is an integer type.
        ValueError: If there are fewer than 2 axes, the lists are not nested equally deep, or the
            values do not fit the shape or the dtype.

    Examples:
        >>> from k2grad import fallback as k2
        >>> lists = k2.RaggedTensor([[1, 2], [], [3]])
        >>> lists.values.tolist(), lists.shape.row_splits(1).tolist()
        ([1, 2, 3], [0, 2, 2, 3])
        >>> lists.sum().tolist()
        [3, 0, 3]
        >>> k2.RaggedTensor(lists.shape, lists.values * 10).tolist()
        [[10, 20], [], [30]]
    """

    def __init__(
        self,
        data: Any = None,
        dtype: Any = None,
        device: torch.device | str | None = None,
        *,
        shape: RaggedShape | None = None,
        value: Tensor | None = None,
        s: str | None = None,
        tensor: Tensor | None = None,
    ) -> None:
        if s is not None or tensor is not None:
            data, *others = (each for each in (data, s, tensor) if each is not None)
            if others:
                raise TypeError("give only one of data, s and tensor")
        if isinstance(data, RaggedShape):
            shape, value = data, dtype if value is None else value
        if shape is not None:
            if not isinstance(value, Tensor) or value.shape != (shape.numel(),):
                found = tuple(value.shape) if isinstance(value, Tensor) else value
                raise ValueError(
                    f"the shape needs a 1-D tensor of {shape.numel()} values, not {found}"
                )
            check_same_device("value", value, "its shape", shape._splits[0])
        elif isinstance(data, Tensor):
            if data.dim() < 2:
                raise ValueError("a ragged tensor needs at least 2 axes")
            shape = regular_ragged_shape(*data.shape[:2])
            for size in data.shape[2:]:
                shape = shape.compose(regular_ragged_shape(shape.numel(), size))
            shape, value = shape.to(data.device), data.contiguous().view(-1)
        elif isinstance(data, str | list | tuple):
            shape, value = _from_lists(data, dtype)
            if device or not value.is_cpu:
                shape, value = shape.to(device or "cpu"), value.to(device or "cpu")
        else:
            raise TypeError(f"a RaggedTensor cannot be made from {type(data).__name__}")
        self._shape, self._values = shape, value

    @property
    def shape(self) -> RaggedShape:
        """The structure of the lists, without their values."""
        return self._shape

    @property
    def values(self) -> Tensor:
        """All values in order, as the ragged tensor's own 1-D tensor."""
        return self._values

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """The device of the values and the shape."""
        return self._values.device

    @property
    def is_cuda(self) -> bool:
        """Whether the values are on a CUDA device."""
        return self._values.is_cuda

    @property
    def num_axes(self) -> int:
        """The number of axes, which is 2 for a list of lists."""
        return self._shape.num_axes

    @property
    def dim0(self) -> int:
        """The number of rows on the first axis."""
        return self._shape.dim0

    @property
    def requires_grad(self) -> bool:
        """Whether the values require a gradient. It can be assigned."""
        return self._values.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._values.requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | None:
        """The gradient of `values`, as a 1-D tensor, or None if there is none."""
        return self._values.grad

    def requires_grad_(self, requires_grad: bool = True) -> "RaggedTensor":
        """Set whether the values require a gradient.

        Args:
            requires_grad: The new setting.

        Returns:
            This ragged tensor.
        """
        self._values.requires_grad_(requires_grad)
        return self

    def numel(self) -> int:
        """Return the number of values."""
        return self._values.numel()

    def tot_size(self, axis: int) -> int:
        """Count the items of an axis.

        Args:
            axis: From 0 to `num_axes - 1`.

        Returns:
            The number of items, over all rows.
        """
        return self._shape.tot_size(axis)

    def tolist(self) -> list[Any]:
        """Return the values as nested Python lists."""
        return shapes.nest(self._shape, self._values.tolist())

    def _rows(self) -> Rows:
        return Rows(self._shape, self._values)

    def sum(self, initial_value: float = 0) -> Tensor:
        """Add up each innermost list, differentiably.

        Args:
            initial_value: A number that is added to every sum.

        Returns:
            A 1-D tensor with an entry for each innermost list.
        """
        sums = self._rows().sum()
        return sums + initial_value if initial_value else sums

    def logsumexp(self, initial_value: float = -math.inf) -> Tensor:
        """Take the log-sum-exp of each innermost list of floats, differentiably.

        Args:
            initial_value: A number that counts as one more value of every list.

        Returns:
            A 1-D tensor with an entry for each innermost list.
        """
        return self._rows().logsumexp(initial_value)

    def max(self, initial_value: float | None = None) -> Tensor:
        """Find the maximum of each innermost list, differentiably.

        Args:
            initial_value: A number that counts as one more value of every list, so that an empty
                list gives it. None stands for the dtype's lowest finite value.

        Returns:
            A 1-D tensor with an entry for each innermost list.
        """
        return self._rows().best(True, initial_value)

    def min(self, initial_value: float | None = None) -> Tensor:
        """Find the minimum of each innermost list, differentiably.

        Args:
            initial_value: A number that counts as one more value of every list, so that an empty
                list gives it. None stands for the dtype's highest finite value.

        Returns:
            A 1-D tensor with an entry for each innermost list.
        """
        return self._rows().best(False, initial_value)

    def argmax(self, initial_value: float | None = None) -> Tensor:
        """Find where in `values` the maximum of each innermost list is. The last of a tie wins.

        Args:
            initial_value: The least that a maximum must be. None stands for the dtype's lowest
                finite value.

        Returns:
            A 1-D int32 tensor with an entry for each innermost list. It is -1 where the list is
                empty, or its maximum is below `initial_value`.
        """
        return self._rows().best(True, initial_value, as_index=True)

    def sort_(self, descending: bool = False, need_new2old_indexes: bool = False) -> Any:
        """Sort each innermost list in place. Equal values keep their order.

        If the values require a gradient, a sorted copy replaces them, so that gradients follow.

        Args:
            descending: Whether the largest value comes first.
            need_new2old_indexes: Whether to say where the values come from.

        Returns:
            An int32 tensor with each value's old index in `values` if asked, and otherwise None.
        """
        order = self._rows().order(descending)
        if self.requires_grad:  # a copy, so that gradients follow the values
            self._values = index_select(self._values, order)
        else:
            self._values.copy_(gather(self._values, order))
        return order if need_new2old_indexes else None

    def pad(self, mode: str, padding_value: float, pad_left: bool = False) -> Tensor:
        """Pad the rows into an ordinary 2-D tensor, differentiably.

        Args:
            mode: "constant" pads with `padding_value`, and "replicate" repeats a row's last value.
            padding_value: The value to pad with. With "replicate", only empty rows get it.
            pad_left: Whether to pad before the values. "replicate" then repeats the first one.

        Returns:
            A tensor with `dim0` rows, as wide as the longest row.

        Raises:
            ValueError: If there are more than 2 axes, or the mode is unknown.
        """
        if mode not in ("constant", "replicate") or self.num_axes != 2:
            raise ValueError(
                "pad needs a ragged tensor of 2 axes, and mode 'constant' or 'replicate'"
            )
        return self._rows().padded(mode == "replicate", padding_value, pad_left)

    def clone(self) -> "RaggedTensor":
        """Return a copy with its own values. Gradients flow back through it."""
        return _paired(self._shape, self._values.clone())

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "RaggedTensor":
        """Move the values to a device, or convert them to a dtype, differentiably.

        Args:
            device: A device or a dtype. It is ignored if `dtype` is given.
            dtype: The dtype to convert to.

        Returns:
            This ragged tensor if nothing changes, and otherwise a copy.
        """
        values = self._values.to(dtype or device)
        return self if values is self._values else _paired(self._shape.to(values.device), values)

    def remove_axis(self, axis: int) -> "RaggedTensor":
        """Remove one level of nesting, so that the contents of its items move up into their rows.

        Args:
            axis: Any axis but the last.

        Returns:
            A ragged tensor with one axis fewer, which shares the values.

        Raises:
            ValueError: If there are only 2 axes.
        """
        shapes.check_axis(axis, 0, self.num_axes - 1)
        return _paired(self._shape.remove_axis(axis), self._values)

    def remove_values_eq(self, target: float) -> "RaggedTensor":
        """Drop the values that equal a number.

        Args:
            target: The number.

        Returns:
            A ragged tensor with the same lists, some of which may now be empty.
        """
        return self._without(self._values == target)

    def remove_values_leq(self, cutoff: float) -> "RaggedTensor":
        """Drop the values that are less than or equal to a number.

        Args:
            cutoff: The number. For labels, 0 drops the epsilons and the final -1.

        Returns:
            A ragged tensor with the same lists, some of which may now be empty.
        """
        return self._without(self._values <= cutoff)

    def _without(self, mask: Tensor) -> "RaggedTensor":
        last, values = self._rows().without(mask)
        return _paired(shapes.shape_from_splits([*self._shape._splits[:-1], last]), values)

    def normalize(self, use_log: bool) -> "RaggedTensor":
        """Make each innermost list of floats sum to 1, differentiably.

        Args:
            use_log: Whether the values are logs, whose exponentials are to sum to 1.

        Returns:
            A ragged tensor of the same shape.
        """
        return _paired(self._shape, self._rows().normalized(use_log))

    def add(self, value: Tensor, alpha: float = 1) -> "RaggedTensor":
        """Add `alpha * value[i]` to every value of innermost list i, differentiably.

        Args:
            value: A 1-D tensor with an entry for each innermost list.
            alpha: The factor.

        Returns:
            A ragged tensor of the same shape and dtype.

        Raises:
            ValueError: If `value` has another shape.
        """
        rows = self._rows()
        if value.shape != (rows.count,):
            raise ValueError(f"value must have shape ({rows.count},), but has {tuple(value.shape)}")
        return _paired(self._shape, self._values + (alpha * gather(value, rows.ids)).to(self.dtype))

    def unique(
        self, need_num_repeats: bool = False, need_new2old_indexes: bool = False
    ) -> tuple["RaggedTensor", "RaggedTensor | None", Tensor | None]:
        """Drop repeated innermost lists: overall with 2 axes, and within each row with 3.

        As in k2, lists are compared and ordered by a 64-bit hash, so their order changes.

        Args:
            need_num_repeats: Whether to count how often each list occurred.
            need_new2old_indexes: Whether to say where each list first occurred.

        Returns:
            The distinct lists, their counts, and their old numbers as a 1-D int32 tensor. The
                counts are ragged, with a row for each row of 3 axes, or one row for 2 axes. What
                was not asked for is None.

        Raises:
            ValueError: If the values are floats, or there are more than 3 axes.
        """
        if self.num_axes > 3 or self.dtype.is_floating_point:
            raise ValueError("unique needs a ragged tensor of integers, with 2 or 3 axes")
        splits, repeats, indices = (upload(x, self.device) for x in self._rows().distinct())
        counts = _paired(shapes.shape_from_splits([splits]), repeats) if need_num_repeats else None
        lists, entries = flat.select_rows(self._shape._splits[-1], indices)
        shape = shapes.shape_from_splits([splits, lists] if self.num_axes == 3 else [lists])
        result = _paired(shape, gather(self._values, entries))
        return result, counts, indices if need_new2old_indexes else None

    @staticmethod
    def cat(srcs: Sequence["RaggedTensor"], axis: int) -> "RaggedTensor":
        """Join ragged tensors, differentiably.

        Args:
            srcs: One or more ragged tensors with the same number of axes and dtype.
            axis: 0 puts all their rows one after another. 1 joins the rows of the same number.

        Returns:
            A ragged tensor with the same number of axes.

        Raises:
            ValueError: If there are none, or they differ in axes, dtype or, on axis 1, `dim0`.
        """
        shapes.check_axis(axis, 0, 2)
        if len({(src.num_axes, src.dtype) for src in srcs}) != 1:
            raise ValueError("cat needs one or more ragged tensors, with the same axes and dtype")
        if axis and len({src.dim0 for src in srcs}) != 1:
            raise ValueError("on axis 1, cat needs ragged tensors with equally many rows")
        splits = [*map(flat.join_splits, zip(*(src._shape._splits for src in srcs), strict=True))]
        joined = _paired(shapes.shape_from_splits(splits), torch.cat([src._values for src in srcs]))
        if axis == 0:
            return joined
        by_row = np.arange(joined.dim0).reshape(len(srcs), srcs[0].dim0).T.ravel()
        side_by_side: RaggedTensor = joined.index(upload(by_row, joined.device))[0]
        first, *rest = side_by_side._shape._splits
        shape = shapes.shape_from_splits([first[:: len(srcs)].contiguous(), *rest])
        return _paired(shape, side_by_side._values)

    def arange(self, axis: int, begin: int, end: int) -> "RaggedTensor":
        """Take a range of an axis, which becomes the first axis.

        Args:
            axis: Any axis but the last.
            begin: The first item, numbered across all rows.
            end: One past the last item.

        Returns:
            A ragged tensor with `num_axes - axis` axes, which shares the values.

        Raises:
            IndexError: If the axis or the range is out of bounds.
        """
        shapes.check_axis(axis, 0, self.num_axes - 1)
        _check_rows(begin, end, self._shape._splits[axis].numel() - 1)
        inner = shapes.shape_from_splits(self._shape._splits[axis:])
        shape, span = shapes.narrow(inner, begin, end)
        return RaggedTensor(shape, self._values[span])

    def index(
        self, indexes: "Tensor | RaggedTensor", axis: int = 0, need_value_indexes: bool = False
    ) -> Any:
        """Select items of an axis, differentiably.

        Args:
            indexes: A 1-D integer tensor, as in `RaggedShape.index`. On axis 0, -1 gives an empty
                row. A ragged tensor selects from axis 0, and the other arguments are ignored.
            axis: The axis to select from.
            need_value_indexes: Whether to say where the values come from.

        Returns:
            For a tensor of indexes, a pair of the result and either each value's old index in
                `values` or None. For ragged indexes, just the rows, nested as the indexes are.

        Raises:
            IndexError: If the axis or an index is out of range.
        """
        if isinstance(indexes, RaggedTensor):
            rows = self.index(indexes.values)[0]
            return _paired(indexes.shape.compose(rows.shape), rows.values)
        shape, sources = self._shape.index(axis, indexes)
        values = index_select(self._values, sources)  # type: ignore[arg-type]
        return _paired(shape, values), sources if need_value_indexes else None

    def __getitem__(self, key: int | slice | Tensor) -> Any:
        """Select from the first axis.

        Args:
            key: A row number, which cannot be negative, a slice with step 1, or a 1-D tensor.

        Returns:
            For a number, that row, which is a plain tensor if there are 2 axes. Otherwise, a ragged
                tensor of the rows.

        Raises:
            IndexError: If a row does not exist.
            ValueError: If a slice has another step.
        """
        if isinstance(key, Tensor) and key.dim():
            return self.index(key)[0]
        if isinstance(key, slice):
            begin, end, step = key.indices(self.dim0)
            if step != 1:
                raise ValueError("a slice of a ragged tensor must have step 1")
            return self.arange(0, begin, end if end > begin else begin)
        row = as_int("the index", key)
        if self.num_axes > 2:
            return self.arange(0, row, row + 1).remove_axis(0)
        _check_rows(row, row + 1, self.dim0)
        begin, end = self._shape._splits[0][row : row + 2].tolist()
        return self._values[begin:end]

    def __getstate__(self) -> tuple[object, ...]:
        return shapes.pickled_state(self._shape, self._values)

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self._shape, self._values = shapes.read_pickled_state(state)

    def to_str_simple(self) -> str:
        """Return the printed form on one line."""
        return re.sub(r"\s+", " ", repr(self))

    def __repr__(self) -> str:
        def show(item: object, indent: int) -> str:
            if not isinstance(item, list):
                return f"{item:g}" if isinstance(item, float) else str(item)
            gap = ",\n" + " " * indent if item and isinstance(item[0], list) else ", "
            return "[" + gap.join(show(part, indent + 1) for part in item) + "]"

        device = "" if self._values.is_cpu else f"device='{self.device}', "
        return f"RaggedTensor({show(self.tolist(), 14)}, {device}dtype={self.dtype})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedTensor)
            and self._shape == other._shape
            and torch.equal(self._values, other._values)
        )


def _paired(shape: RaggedShape, values: Tensor) -> RaggedTensor:
    """Of a shape and values that are known to fit."""
    ragged = object.__new__(RaggedTensor)
    ragged._shape, ragged._values = shape, values
    return ragged


def _check_rows(begin: int, end: int, count: int) -> None:
    if not 0 <= begin <= end <= count:
        raise IndexError(f"rows {begin} to {end} are not among {count}")


create_ragged_tensor = RaggedTensor
"""Another name for `RaggedTensor`."""
cat = RaggedTensor.cat
"""Another name for `RaggedTensor.cat`."""
regular_ragged_shape = RaggedShape.regular_ragged_shape
"""Another name for `RaggedShape.regular_ragged_shape`."""


def index(src: Tensor, indexes: RaggedTensor, default_value: float | None = None) -> RaggedTensor:
    """Look up a ragged tensor of indexes in a plain tensor, differentiably.

    Args:
        src: A 1-D tensor.
        indexes: Indexes into `src`, or -1.
        default_value: The result for index -1. None stands for 0.

    Returns:
        The entries of `src`, in the shape of `indexes`.

    Raises:
        IndexError: If an index is out of range.
    """
    return RaggedTensor(indexes.shape, index_select(src, indexes.values, default_value or 0))


def simple_ragged_index_select(src: Tensor, indexes: RaggedTensor) -> Tensor:
    """Take the one nonzero entry of `src` that each row of `indexes` picks.

    Args:
        src: A 1-D tensor.
        indexes: Indexes into `src`, with 2 axes.

    Returns:
        A 1-D tensor with an entry for each row. It is 0 where the row picks no nonzero entry.

    Raises:
        ValueError: If a row picks more than one nonzero entry.
    """
    picked = index(src, indexes).remove_values_eq(0)
    if picked.shape.max_size(1) > 1:
        raise ValueError("a row of indexes picks more than one nonzero entry")
    return picked.sum()


def __getattr__(name: str) -> NoReturn:
    refuse("k2.ragged", name)
