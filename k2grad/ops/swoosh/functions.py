"""The operations, and k2's six functions on them."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from k2grad.ops.swoosh import torch_kernels
from k2grad.runtime.checks import check_tensor
from k2grad.runtime.devices import KernelChoice
from k2grad.runtime.fused import Tensors
from k2grad.runtime.paired import PairedOperation
from k2grad.runtime.versions import eager_on_old_torch


class Kernels(Protocol):
    """Each module of kernels. Tensors are contiguous, in float32 or float64."""

    def values(self, x: Tensor, shift: float, offset: float) -> Tensor: ...

    def slopes(self, x: Tensor, shift: float, factors: Tensor | None) -> Tensor: ...


kernels = KernelChoice[Kernels](__package__)


class _Curve(NamedTuple):
    shift: float
    offset: float


_LEFT, _RIGHT = _Curve(4.0, 0.035), _Curve(1.0, 0.313261687)


def _widened(x: Tensor) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return x.to(dtype).contiguous().resolve_neg()


class _Values(PairedOperation):
    """It widens its input inside, so that a half type is what waits for backward."""

    num_inputs = num_tensors = num_outputs = 1
    num_notes = 0
    schema = "Tensor x, float shift, float offset"

    def forward(self, *arguments: Any) -> Tensors:
        x, shift, offset = arguments
        return [kernels(x.device).values(_widened(x), shift, offset)]

    def fake(self, *arguments: Any) -> Tensors:
        return [torch.empty_like(_widened(arguments[0]))]

    def backward(self, *given: Any) -> Tensors:
        grad, x, shift, _ = given
        return [kernels(x.device).slopes(_widened(x), shift, _widened(grad)).to(x.dtype)]

    def formula(self, *arguments: Any) -> Tensors:
        return [torch_kernels.values(_widened(arguments[0]), *arguments[1:])]


class _Slopes(_Values):
    def forward(self, *arguments: Any) -> Tensors:
        x, shift, _ = arguments
        return [kernels(x.device).slopes(_widened(x), shift, None)]

    def backward(self, *given: Any) -> Tensors:
        grad, x, shift, _ = given
        share = torch.sigmoid(_widened(x) - shift)
        return [(share * (1 - share) * _widened(grad)).to(x.dtype)]

    def formula(self, *arguments: Any) -> Tensors:
        return [torch_kernels.slopes(_widened(arguments[0]), arguments[1], None)]


_values, _slopes = _Values("swoosh"), _Slopes("swoosh_slopes")


def _swoosh(x: Tensor, curve: _Curve, dropout_prob: float = 0.0) -> Tensor:
    check_tensor("x", x)
    if x.is_complex():
        raise TypeError(f"x must hold real numbers, not {x.dtype}")
    if not 0.0 <= dropout_prob <= 1.0:
        raise ValueError(f"dropout_prob must be from 0 to 1, not {dropout_prob}")
    (y,) = _values(x, *curve)
    return torch.dropout(y, dropout_prob, True) if dropout_prob and x.requires_grad else y


@eager_on_old_torch
def swoosh_l(x: Tensor, dropout_prob: float = 0.0) -> Tensor:
    """Any shape -> `log(1 + exp(x - 4)) - 0.08 * x - 0.035`, with dropout.

    Args:
        x: The input.
        dropout_prob: The share of results to drop. As in k2, it counts only if `x` requires grad.

    Returns:
        A tensor of that shape: float64 for float64 input, else float32.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
        ValueError: `dropout_prob` is not from 0 to 1.
    """
    return _swoosh(x, _LEFT, dropout_prob)


@eager_on_old_torch
def swoosh_l_forward(x: Tensor) -> Tensor:
    """Any shape -> `swoosh_l` with no dropout.

    Args:
        x: The input.

    Returns:
        The values, in that shape.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
    """
    return _swoosh(x, _LEFT)


@eager_on_old_torch
def swoosh_l_forward_and_deriv(x: Tensor) -> tuple[Tensor, Tensor]:
    """Any shape -> `swoosh_l` with no dropout, and its derivative.

    Args:
        x: The input.

    Returns:
        The values and the derivative at each entry, both in that shape.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
    """
    return _swoosh(x, _LEFT), _slopes(x, *_LEFT)[0]


@eager_on_old_torch
def swoosh_r(x: Tensor, dropout_prob: float = 0.0) -> Tensor:
    """Any shape -> `log(1 + exp(x - 1)) - 0.08 * x - 0.313261687`, with dropout.

    Args:
        x: The input.
        dropout_prob: The share of results to drop. As in k2, it counts only if `x` requires grad.

    Returns:
        A tensor of that shape: float64 for float64 input, else float32.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
        ValueError: `dropout_prob` is not from 0 to 1.
    """
    return _swoosh(x, _RIGHT, dropout_prob)


@eager_on_old_torch
def swoosh_r_forward(x: Tensor) -> Tensor:
    """Any shape -> `swoosh_r` with no dropout.

    Args:
        x: The input.

    Returns:
        The values, in that shape.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
    """
    return _swoosh(x, _RIGHT)


@eager_on_old_torch
def swoosh_r_forward_and_deriv(x: Tensor) -> tuple[Tensor, Tensor]:
    """Any shape -> `swoosh_r` with no dropout, and its derivative.

    Args:
        x: The input.

    Returns:
        The values and the derivative at each entry, both in that shape.

    Raises:
        TypeError: `x` is not a tensor of real numbers.
    """
    return _swoosh(x, _RIGHT), _slopes(x, *_RIGHT)[0]
