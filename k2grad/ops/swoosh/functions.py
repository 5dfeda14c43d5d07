"""The operations, and k2's six functions on them."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from k2grad.ops.swoosh import torch_kernels
from k2grad.ops.swoosh.torch_kernels import result_type
from k2grad.runtime.checks import check_tensor
from k2grad.runtime.devices import KernelChoice
from k2grad.runtime.function import Tensors, needs_autograd
from k2grad.runtime.paired import PairedOperation
from k2grad.runtime.versions import eager_on_old_torch, is_compiling


class Kernels(Protocol):
    """Each module of kernels. Tensors are contiguous floats, and `grad` has the results' type."""

    def forward(
        self, x: Tensor, shift: float, offset: float, with_derivative: bool
    ) -> list[Tensor]: ...

    def backward(self, grad: Tensor, x: Tensor, shift: float) -> Tensor: ...


kernels = KernelChoice[Kernels](__package__)


class _Curve(NamedTuple):
    shift: float
    offset: float


_LEFT, _RIGHT = _Curve(4.0, 0.035), _Curve(1.0, 0.313261687)
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_jit: Any = torch.jit


def _plain(x: Tensor) -> Tensor:
    """As the kernels take it. A float keeps its type, so this is seldom a copy."""
    return (x if x.dtype in _FLOATS else x.float()).contiguous().resolve_neg()


class _Swoosh(PairedOperation):
    """It widens its input inside, so that a half type is what waits for backward."""

    num_inputs = num_tensors = num_outputs = 1
    num_notes = 0
    schema = "Tensor x, float shift, float offset"

    def forward(self, *arguments: Any) -> Tensors:
        x, shift, offset = arguments
        return kernels(x.device).forward(_plain(x), shift, offset, self.num_outputs == 2)

    def fake(self, *arguments: Any) -> Tensors:
        x = arguments[0]
        return [x.new_empty(x.shape, dtype=result_type(x)) for _ in range(self.num_outputs)]

    def backward(self, *given: Any) -> Tensors:
        grad, x, shift, _ = given
        return [kernels(x.device).backward(_plain(grad), _plain(x), shift)]

    def formula(self, *arguments: Any) -> Tensors:
        x, shift, offset = arguments
        return torch_kernels.forward(_plain(x), shift, offset, self.num_outputs == 2)


class _WithDerivative(_Swoosh):
    num_outputs = 2

    def backward(self, *given: Any) -> Tensors:
        grad, derivative_grad, x, shift, _ = given
        sigmoid = torch.sigmoid(x.to(result_type(x)) - shift)
        found = (sigmoid - torch_kernels.LEAK) * grad + sigmoid * (1 - sigmoid) * derivative_grad
        return [found.to(x.dtype).contiguous()]


_values, _with_derivative = _Swoosh("swoosh"), _WithDerivative("swoosh_and_derivative")


def _run(operation: _Swoosh, x: Tensor, curve: _Curve) -> Tensors:
    check_tensor("x", x)
    if x.is_complex():
        raise TypeError(f"x must hold real numbers, not {x.dtype}")
    if is_compiling() or needs_autograd(x) or _jit.is_tracing():
        return operation(x, *curve)
    # icefall calls these within a Function of its own, where ours would double the host's time.
    return operation.forward(x, *curve)


def _swoosh(x: Tensor, curve: _Curve, dropout_prob: float = 0.0) -> Tensor:
    if not 0.0 <= dropout_prob <= 1.0:
        raise ValueError(f"dropout_prob must be from 0 to 1, not {dropout_prob}")
    (y,) = _run(_values, x, curve)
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
    values, derivative = _run(_with_derivative, x, _LEFT)
    return values, derivative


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
    values, derivative = _run(_with_derivative, x, _RIGHT)
    return values, derivative
