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

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._values.requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | None:
        return self._values.grad

    def requires_grad_(self, requires_grad: bool = True) -> "Self":
        self._values.requires_grad_(requires_grad)
        return self

    def numel(self) -> int:
        return len(self._values)

    def tot_size(self, axis: int) -> int:
        return self._shape.tot_size(axis)

    def tolist(self) -> list[Any]:
        return shapes.nest(self._shape, self._values.tolist())

    def _rows(self) -> Rows:
        return Rows(self._shape, self._values)

    def sum(self, initial_value: float = 0) -> Tensor:
        """The sum of each innermost list. This and the next four reductions are differentiable."""
        return self._rows().sum(self._values) + initial_value

    def logsumexp(self, initial_value: float = -math.inf) -> Tensor:
        return self._rows().logsumexp(initial_value)

    def max(self, initial_value: float | None = None) -> Tensor:
        return self._rows().best(True, initial_value)[0]

    def min(self, initial_value: float | None = None) -> Tensor:
        return self._rows().best(False, initial_value)[0]

    def argmax(self, initial_value: float | None = None) -> Tensor:
        """Where in `values` each list's last maximum is; -1 if it is below `initial_value`."""
        return self._rows().best(True, initial_value)[1]

    def sort_(self, descending: bool = False, need_new2old_indexes: bool = False) -> Any:
        """Sort each innermost list in place. If asked, returns each value's old place."""
        order = self._rows().order(descending)
        if self.requires_grad:  # a copy, so that gradients follow the values
            self._values = index_select(self._values, order)
        else:
            self._values.copy_(gather(self._values, order))
        return order if need_new2old_indexes else None

    def pad(self, mode: str, padding_value: float) -> Tensor:
        """A 2-D tensor. "replicate" repeats a row's last value, and "constant" does not."""
        if mode not in ("constant", "replicate") or self.num_axes != 2:
            raise ValueError(
                "pad needs a ragged tensor of 2 axes, and mode 'constant' or 'replicate'"
            )
        return self._rows().padded(mode == "replicate", padding_value)

    def __getstate__(self) -> tuple[Any, ...]:
        return shapes.pickled_state(self._shape, self._values)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._shape, self._values = shapes.read_pickled_state(state)

    def to_str_simple(self) -> str:
        """The printed form on one line."""
        return re.sub(r"\s+", " ", repr(self))

    def __repr__(self) -> str:
        def show(item: Any, indent: int) -> str:
            if not isinstance(item, list):
                return f"{item:g}" if isinstance(item, float) else str(item)
            gap = ",\n" + " " * indent if item and isinstance(item[0], list) else ", "
            return "[" + gap.join(show(part, indent + 1) for part in item) + "]"

        device = "" if self._values.is_cpu else f"device='{self.device}', "
        return f"RaggedTensor({show(self.tolist(), 14)}, {device}dtype={self.dtype})"
