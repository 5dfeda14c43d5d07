"""The shape of a ragged tensor."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.fallback.missing import PartOfK2
from k2grad.ops.index.functions import check_index, gather
from k2grad.ops.index.routes import checked_copy


class RaggedShape(PartOfK2):
    """Nested lists' structure: for each axis after the first, where every row starts in it."""

    _splits: tuple[Tensor, ...]

    def __init__(self, s: str) -> None:
        self._splits = shape_of_lists(parse_lists(s))[0]._splits

    @property
    def num_axes(self) -> int:
        return len(self._splits) + 1

    @property
    def dim0(self) -> int:
        return len(self._splits[0]) - 1

    @property
    def device(self) -> torch.device:
        return self._splits[0].device

    def row_splits(self, axis: int) -> Tensor:
        check_axis(axis, 1, self.num_axes)
        return self._splits[axis - 1]

    def row_ids(self, axis: int) -> Tensor:
        return flat.row_ids(self.row_splits(axis)).int()

    def tot_size(self, axis: int) -> int:
        return int(self.row_splits(axis)[-1]) if axis else self.dim0

    def tot_sizes(self) -> tuple[int, ...]:
        return tuple(self.tot_size(axis) for axis in range(self.num_axes))

    def numel(self) -> int:
        return int(self._splits[-1][-1])

    def max_size(self, axis: int) -> int:
        sizes = self.row_splits(axis).diff()
        return int(sizes.max()) if len(sizes) else 0

    def to(self, device: torch.device | str) -> "RaggedShape":
        return shape_from_splits([splits.to(device) for splits in self._splits])

    def get_layer(self, layer: int) -> "RaggedShape":
        return shape_from_splits([self.row_splits(layer + 1)])

    def compose(self, other: "RaggedShape") -> "RaggedShape":
        """The shape in which each element of this one is a row of `other`."""
        if self.numel() != other.dim0:
            raise ValueError(f"a shape of {self.numel()} elements cannot hold {other.dim0} rows")
        return shape_from_splits(self._splits + other._splits)

    def remove_axis(self, axis: int) -> "RaggedShape":
        check_axis(axis, 0, self.num_axes)
        if self.num_axes == 2:
            raise ValueError("a ragged shape must keep at least 2 axes")
        splits = list(self._splits)
        if 0 < axis < len(splits):
            splits[axis - 1] = splits[axis][splits[axis - 1].long()]
        del splits[min(axis, len(splits) - 1)]
        return shape_from_splits(splits)

    def index(
        self, axis: int, indexes: Tensor, need_value_indexes: bool = True
    ) -> tuple["RaggedShape", Tensor | None]:
        """The shape with only these items of an axis, and where its elements come from.

        On axis 0, -1 gives an empty row. On others, the items must keep the order of their rows.
        """
        check_axis(axis, 0, self.num_axes)
        check_index("indexes", indexes, "the shape", self._splits[0])
        sources, splits = (
            checked_copy("indexes", indexes, self.tot_size(axis)).int(),
            list(self._splits),
        )
        if axis:
            rows = gather(self.row_ids(axis), sources, -1)
            if (rows < 0).any() or (rows.diff() < 0).any():
                raise ValueError(
                    f"on axis {axis}, indexes cannot be -1 or go back to an earlier row"
                )
            splits[axis - 1] = flat.splits_from_sizes(
                torch.bincount(rows, minlength=self.tot_size(axis - 1))
            )
        for layer in range(axis, len(splits)):
            splits[layer], sources = flat.select_rows(splits[layer], sources)
        return shape_from_splits(splits), sources if need_value_indexes else None

    def __getitem__(self, i: int) -> "RaggedShape":
        if not 0 <= i < self.dim0:
            raise IndexError(f"row {i} is not among {self.dim0}")
        return narrow(self, i, i + 1)[0].remove_axis(0)

    @staticmethod
    def regular_ragged_shape(dim0: int, dim1: int) -> "RaggedShape":
        if dim0 < 0 or dim1 < 0:
            raise ValueError(f"sizes cannot be negative, but are {dim0} and {dim1}")
        return shape_from_sizes(torch.full((dim0,), dim1))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedShape)
            and self.num_axes == other.num_axes
            and all(map(torch.equal, self._splits, other._splits))
        )

    def __repr__(self) -> str:
        return bracketed(nest(self, ["x"] * self.numel()))


def check_axis(axis: int, lowest: int, num_axes: int) -> None:
    if not lowest <= axis < num_axes:
        raise IndexError(f"axis must be from {lowest} to {num_axes - 1}, but is {axis}")


def shape_from_splits(splits: Sequence[Tensor]) -> RaggedShape:
    shape = object.__new__(RaggedShape)
    shape._splits = tuple(splits)
    return shape


def shape_from_sizes(sizes: Any) -> RaggedShape:
    return shape_from_splits([flat.splits_from_sizes(torch.as_tensor(sizes))])


def pickled_state(shape: RaggedShape, values: Tensor) -> tuple[Any, ...]:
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
    """The shape of nested lists, and their leaves."""
    items = list(lists)
    splits: list[Tensor] = []
    while not splits or any(isinstance(item, list | tuple) for item in items):
        if not all(isinstance(item, list | tuple) for item in items):
            raise ValueError("a ragged tensor needs lists of lists, all nested equally deep")
        splits.append(
            flat.splits_from_sizes(torch.tensor(list(map(len, items)), dtype=torch.int64))
        )
        items = [leaf for item in items for leaf in item]
    return shape_from_splits(splits), items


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


def bracketed(item: Any) -> str:
    return " ".join(["[", *map(bracketed, item), "]"]) if isinstance(item, list) else str(item)


def narrow(shape: RaggedShape, begin: int, end: int) -> tuple[RaggedShape, slice]:
    """The shape of rows `begin` to `end`, and where its elements lie."""
    narrowed = []
    for splits in shape._splits:
        narrowed.append(splits[begin : end + 1] - splits[begin])
        begin, end = int(splits[begin]), int(splits[end])
    return shape_from_splits(narrowed), slice(begin, end)
