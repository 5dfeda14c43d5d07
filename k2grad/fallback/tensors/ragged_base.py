"""The methods of a RaggedTensor that make no other ragged tensor."""

import math
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from k2grad.fallback.missing import PartOfK2
from k2grad.fallback.tensors import shape as shapes
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.ops.index.functions import gather, index_select
from k2grad.ops.index.rows import Rows

if TYPE_CHECKING:
    from typing_extensions import Self


class RaggedBase(PartOfK2):
    """The sizes, reductions and printing of a `RaggedTensor`, which is its only subclass."""

    _shape: RaggedShape
    _values: Tensor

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

    def requires_grad_(self, requires_grad: bool = True) -> "Self":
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
        return self._rows().sum(self._values) + initial_value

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
        return self._rows().best(True, initial_value)[0]

    def min(self, initial_value: float | None = None) -> Tensor:
        """Find the minimum of each innermost list, differentiably.

        Args:
            initial_value: A number that counts as one more value of every list, so that an empty
                list gives it. None stands for the dtype's highest finite value.

        Returns:
            A 1-D tensor with an entry for each innermost list.
        """
        return self._rows().best(False, initial_value)[0]

    def argmax(self, initial_value: float | None = None) -> Tensor:
        """Find where in `values` the maximum of each innermost list is. The last of a tie wins.

        Args:
            initial_value: The least that a maximum must be. None stands for the dtype's lowest
                finite value.

        Returns:
            A 1-D int32 tensor with an entry for each innermost list. It is -1 where the list is
                empty, or its maximum is below `initial_value`.
        """
        return self._rows().best(True, initial_value)[1]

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
