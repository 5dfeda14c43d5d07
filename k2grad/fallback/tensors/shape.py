"""The shape of a ragged tensor."""

import functools
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback.missing import PartOfK2
from k2grad.ops.index.functions import check_index, gather
from k2grad.ops.index.routes import checked_copy, row_kernels
from k2grad.runtime.arrays import splits_of
from k2grad.runtime.checks import as_integers, check_tensor
from k2grad.runtime.devices import upload

_LISTS = (list, tuple)
_UNEVEN = "a ragged tensor needs lists of lists, all nested equally deep"


class RaggedShape(PartOfK2):
    """The structure of nested lists, without their values.

    A shape has at least two axes. The items of one axis are rows that hold the items of the next,
    and the items of the last axis are the elements. Items are numbered across all rows. For each
    axis after the first, the shape stores row splits, which say where every row starts in it.

    `create_ragged_shape2` and `regular_ragged_shape` in `ragged` build a shape from numbers.

    Args:
        s: Nested brackets with an `x` for each element, such as `"[ [x x] [] [x] ]"`.

    Raises:
        ValueError: If the brackets do not balance, or the elements are not nested equally deep.

    Examples:
        >>> from k2grad import fallback as k2
        >>> shape = k2.RaggedShape("[ [x x] [] [x] ]")
        >>> shape.num_axes, shape.dim0, shape.numel()
        (2, 3, 3)
        >>> shape.row_splits(1).tolist(), shape.row_ids(1).tolist()
        ([0, 2, 2, 3], [0, 0, 2])
    """

    _splits: tuple[Tensor, ...]
    _numel = -1  # kept once it is read, which on a device is a wait

    def __init__(self, s: str) -> None:
        shape, leaves = shape_of_lists(parse_lists(s))
        leaf_types(leaves)
        self._splits = shape._splits

    @property
    def num_axes(self) -> int:
        """The number of axes, which is at least 2."""
        return len(self._splits) + 1

    @property
    def dim0(self) -> int:
        """The number of rows on the first axis."""
        return self._splits[0].numel() - 1

    @property
    def device(self) -> torch.device:
        """The device of the row splits."""
        return self._splits[0].device

    def row_splits(self, axis: int) -> Tensor:
        """Return where each row starts among the items of an axis.

        Args:
            axis: From 1 to `num_axes - 1`.

        Returns:
            The shape's own int32 tensor, of length `tot_size(axis - 1) + 1`. Row i holds the items
                from entry i up to entry i + 1. Do not edit it.

        Raises:
            IndexError: If the axis is out of range.
        """
        check_axis(axis, 1, self.num_axes)
        return self._splits[axis - 1]

    def row_ids(self, axis: int) -> Tensor:
        """Return the row that each item of an axis is in.

        Args:
            axis: From 1 to `num_axes - 1`.

        Returns:
            An int32 tensor of length `tot_size(axis)`.
        """
        if kernels := row_kernels(splits := self.row_splits(axis)):
            array = splits.numpy()
            if kernels.longest_row(array, total := array.item(-1)) >= 0:
                kernels.row_ids(array, ids := np.empty(total, np.int32))
                return torch.from_numpy(ids)
        return flat.row_ids(splits).int()

    def tot_size(self, axis: int) -> int:
        """Count the items of an axis.

        Args:
            axis: From 0 to `num_axes - 1`.

        Returns:
            The number of items, over all rows.
        """
        check_axis(axis, 0, len(self._splits) + 1)
        return self._splits[axis].numel() - 1 if axis < len(self._splits) else self.numel()

    def tot_sizes(self) -> tuple[int, ...]:
        """Return the number of items on each axis."""
        return tuple(self.tot_size(axis) for axis in range(self.num_axes))

    def numel(self) -> int:
        """Return the number of elements, which are the items of the last axis."""
        if self._numel < 0:
            self._numel = int(self._splits[-1][-1])
        return self._numel

    def max_size(self, axis: int) -> int:
        """Find the length of the longest row.

        Args:
            axis: The axis whose items are counted, from 1 to `num_axes - 1`.

        Returns:
            The most items that one row holds, or 0 if there are no rows.
        """
        sizes = self.row_splits(axis).diff()
        return int(sizes.max()) if len(sizes) else 0

    def to(self, device: torch.device | str) -> "RaggedShape":
        """Move the shape to a device.

        Args:
            device: The device to move to.

        Returns:
            An equal shape on that device.
        """
        return shape_from_splits([splits.to(device) for splits in self._splits])

    def get_layer(self, layer: int) -> "RaggedShape":
        """Take two neighbouring axes as a shape of their own.

        Args:
            layer: The first of the two axes, from 0 to `num_axes - 2`.

        Returns:
            The shape of axes `layer` and `layer + 1`.
        """
        return shape_from_splits([self.row_splits(layer + 1)])

    def compose(self, other: "RaggedShape") -> "RaggedShape":
        """Nest another shape in this one, so that each element becomes a row of `other`.

        Args:
            other: A shape whose `dim0` is this one's `numel()`.

        Returns:
            A shape with `num_axes + other.num_axes - 1` axes.

        Raises:
            ValueError: If those two sizes differ.
        """
        if self.numel() != other.dim0:
            raise ValueError(f"a shape of {self.numel()} elements cannot hold {other.dim0} rows")
        return shape_from_splits(self._splits + other._splits)

    def remove_axis(self, axis: int) -> "RaggedShape":
        """Remove one level of nesting.

        Args:
            axis: The axis to remove. The contents of its items move up into their rows. Without the
                last axis, the innermost lists become the elements.

        Returns:
            A shape with one axis fewer.

        Raises:
            ValueError: If the shape has only 2 axes.
        """
        check_axis(axis, 0, self.num_axes)
        if self.num_axes == 2:
            raise ValueError("a ragged shape must keep at least 2 axes")
        splits = list(self._splits)
        if 0 < axis < len(splits):
            splits[axis - 1] = splits[axis].index_select(0, splits[axis - 1])
        del splits[min(axis, len(splits) - 1)]
        return shape_from_splits(splits)

    def index(
        self, axis: int, indexes: Tensor, need_value_indexes: bool = True
    ) -> tuple["RaggedShape", Tensor | None]:
        """Select items of an axis, with all that they hold.

        Args:
            axis: The axis to select from.
            indexes: A 1-D int32 or int64 tensor of items, numbered across all rows. On axis 0, -1
                gives an empty row. On other axes the items stay in their rows, so they must keep
                the order of those rows.
            need_value_indexes: Whether to say where the elements come from.

        Returns:
            The new shape, and an int32 tensor with the old index of each of its elements, or None
                if that was not asked for.

        Raises:
            IndexError: If the axis or an index is out of range.
            ValueError: If, on an axis after the first, an index is -1 or goes back to an earlier
                row.
        """
        check_axis(axis, 0, self.num_axes)
        check_index("indexes", indexes, "the shape", self._splits[0])
        sources = checked_copy("indexes", indexes, self.tot_size(axis)).int()
        splits = list(self._splits)
        if axis:
            rows = gather(self.row_ids(axis), sources, -1).cpu().numpy()
            if (rows[:1] < 0).any() or (rows[1:] < rows[:-1]).any():
                raise ValueError(
                    f"on axis {axis}, indexes cannot be -1 or go back to an earlier row"
                )
            sizes = np.bincount(rows, minlength=splits[axis - 1].numel() - 1)
            splits[axis - 1] = upload(flat.array_splits(sizes), self.device)
        for layer in range(axis, len(splits)):
            splits[layer], sources = flat.select_rows(splits[layer], sources)
        return shape_from_splits(splits), sources if need_value_indexes else None

    def __getitem__(self, i: int) -> "RaggedShape":
        """Take the shape of one row of the first axis.

        Args:
            i: The number of the row. It cannot be negative.

        Returns:
            A shape with one axis fewer.

        Raises:
            IndexError: If there is no such row.
            ValueError: If the shape has only 2 axes.
        """
        if not 0 <= i < self.dim0:
            raise IndexError(f"row {i} is not among {self.dim0}")
        return narrow(self, i, i + 1)[0].remove_axis(0)

    @staticmethod
    def regular_ragged_shape(dim0: int, dim1: int) -> "RaggedShape":
        """Build a shape of two axes whose rows are equally long.

        Args:
            dim0: The number of rows.
            dim1: The number of elements in each row.

        Returns:
            The shape, on the CPU.

        Raises:
            ValueError: If a size is negative.
        """
        if dim0 < 0 or dim1 < 0:
            raise ValueError(f"sizes cannot be negative, but are {dim0} and {dim1}")
        flat.check_total(max(dim0, dim0 * dim1))
        splits = np.arange(dim0 + 1, dtype=np.int32) * np.int32(dim1 if dim0 else 0)
        return shape_from_splits([torch.from_numpy(splits)])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedShape)
            and self.num_axes == other.num_axes
            and all(map(torch.equal, self._splits, other._splits))
        )

    def __repr__(self) -> str:
        return bracketed(nest(self, ["x"] * self.numel()))


def random_ragged_shape(
    set_row_ids: bool = False,
    min_num_axes: int = 2,
    max_num_axes: int = 4,
    min_num_elements: int = 0,
    max_num_elements: int = 2000,
) -> RaggedShape:
    """Draw a random shape, for tests. `torch.manual_seed` fixes it.

    Args:
        set_row_ids: Accepted for k2's sake. It has no effect.
        min_num_axes: The fewest axes, at least 2.
        max_num_axes: The most axes.
        min_num_elements: The fewest elements.
        max_num_elements: The most elements.

    Returns:
        The shape, on the CPU.

    Raises:
        ValueError: If a minimum is too low, or above its maximum.
    """
    if not (2 <= min_num_axes <= max_num_axes and 0 <= min_num_elements <= max_num_elements):
        raise ValueError("the bounds must be in order, with at least 2 axes and 0 elements")
    size, layers = int(torch.randint(min_num_elements, max_num_elements + 1, ())), []
    for _ in range(int(torch.randint(min_num_axes, max_num_axes + 1, ())) - 1):
        rows = int(torch.randint(1, size // 2 + 2, ()))
        layers.append(flat.splits_from_sizes(torch.randint(rows, (size,)).bincount(minlength=rows)))
        size = rows
    return shape_from_splits(layers[::-1])


def create_ragged_shape2(
    row_splits: Tensor | None = None, row_ids: Tensor | None = None, cached_tot_size: int = -1
) -> RaggedShape:
    """Build a shape of two axes from its row splits or its row ids.

    Args:
        row_splits: An integer tensor (rows + 1,) that starts with 0 and never decreases. It holds
            where each row starts, and then the number of elements.
        row_ids: An integer tensor (elements,) that never decreases, with the row of each element.
            It is ignored if `row_splits` is given.
        cached_tot_size: The number of elements, or -1. It is only checked.

    Returns:
        The shape, on the device of the tensor.

    Raises:
        ValueError: If neither tensor is given, the tensor breaks its rules, or `cached_tot_size` is
            wrong.
    """
    name, given = ("row_ids", row_ids) if row_splits is None else ("row_splits", row_splits)
    if given is None:
        raise ValueError("give row_splits or row_ids")
    check_tensor(name, given, 1)
    given = as_integers(name, given)
    array = given.cpu().numpy()
    if (len(array) and array[0] < 0) or np.count_nonzero(array[1:] < array[:-1]):
        raise ValueError(f"{name} must not be negative or decrease")
    if row_splits is None:
        array = splits_of(np.bincount(array))
    elif not len(array) or array[0]:
        raise ValueError("row_splits must start with 0")
    flat.check_total(total := array.item(-1))
    if cached_tot_size not in (-1, total):
        raise ValueError(f"cached_tot_size is {cached_tot_size}, but there are {total} elements")
    return shape_from_splits([upload(array.astype(np.int32), given.device)])


def check_axis(axis: int, lowest: int, num_axes: int) -> None:
    if not lowest <= axis < num_axes:
        raise IndexError(f"axis must be from {lowest} to {num_axes - 1}, but is {axis}")


def shape_from_splits(splits: Sequence[Tensor]) -> RaggedShape:
    shape = object.__new__(RaggedShape)
    shape._splits = tuple(splits)
    return shape


def shape_from_sizes(sizes: Any) -> RaggedShape:
    """From a list or an array."""
    return shape_from_splits([torch.from_numpy(flat.array_splits(sizes))])


def pickled_state(shape: RaggedShape, values: Tensor) -> tuple[object, ...]:
    """k2's state for anything ragged: each axis's row splits and a marker, then the values."""
    layers = [(splits, f"row_ids{axis}") for axis, splits in enumerate(shape._splits, 1)]
    return *(item for layer in layers for item in layer), values


def read_pickled_state(state: tuple[Any, ...]) -> tuple[RaggedShape, Tensor]:
    """Checked, since it comes from a file and the kernels trust a shape."""
    parts = state[::2] if isinstance(state, tuple) and len(state) % 2 else ()
    if len(parts) < 2 or not all(isinstance(part, Tensor) and part.dim() for part in parts):
        raise ValueError("this is not the pickled state of a ragged tensor")
    for splits, size in zip(
        parts, [len(part) - 1 for part in parts[1:-1]] + [len(parts[-1])], strict=False
    ):
        ends = splits[:1].tolist() + splits[-1:].tolist()
        if splits.dtype != torch.int32 or ends != [0, size] or (splits.diff() < 0).any():
            raise ValueError("a pickled ragged tensor has row splits that do not fit its values")
    return shape_from_splits(parts[:-1]), parts[-1]


def shape_of_lists(lists: Sequence[Any]) -> tuple[RaggedShape, list[Any]]:
    """The shape of nested lists, as deep as their first leaf, and the items at that depth."""
    items = list(lists)
    splits: list[Tensor] = []
    while not splits or (items and isinstance(items[0], _LISTS)):
        if not all(issubclass(kind, _LISTS) for kind in set(map(type, items))):
            raise ValueError(_UNEVEN)
        splits.append(torch.from_numpy(flat.array_splits([*map(len, items)])))
        items = functools.reduce(operator.iadd, items, [])
    return shape_from_splits(splits), items


def leaf_types(items: list[Any]) -> set[type]:
    """Of the items from `shape_of_lists`, none of which may be a list."""
    kinds = set(map(type, items))
    if any(issubclass(kind, _LISTS) for kind in kinds):
        raise ValueError(_UNEVEN)
    return kinds


def parse_lists(text: str) -> list[Any]:
    """k2's `[ [ 1 2 ] [ ] ]` as nested lists of strings."""
    stack: list[list[Any]] = [[]]
    for token in text.replace("[", " [ ").replace("]", " ] ").split():
        if token == "[":
            stack.append([])
        elif len(stack) > 1:
            item = stack.pop() if token == "]" else token
            stack[-1].append(item)
        else:
            raise ValueError(f"{token!r} is outside the brackets in {text!r}")
    if len(stack) != 1 or len(stack[0]) != 1:
        raise ValueError(f"the brackets do not balance in {text!r}")
    lists: list[Any] = stack[0][0]
    return lists


def nest(shape: RaggedShape, leaves: list[Any]) -> list[Any]:
    for splits in reversed(shape._splits):
        leaves = [leaves[begin:end] for begin, end in pairwise(splits.tolist())]
    return leaves


def bracketed(item: object) -> str:
    return " ".join(["[", *map(bracketed, item), "]"]) if isinstance(item, list) else str(item)


def narrow(shape: RaggedShape, begin: int, end: int) -> tuple[RaggedShape, slice]:
    """The shape of rows `begin` to `end`, and where its elements lie."""
    narrowed = []
    for splits in shape._splits:
        part = splits[begin : end + 1]
        begin, end = int(part[0]), int(part[-1])
        narrowed.append(part - begin)
    return shape_from_splits(narrowed), slice(begin, end)
