"""Swoosh in one launch, which reads each input and writes each result once, in its own type."""

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.swoosh import torch_kernels
from k2grad.ops.swoosh.functions import kernels as choice
from k2grad.runtime.triton.launch import Kernel, bits_of, from_bits, helper

TILE = tl.constexpr(1024)
_LEAK = tl.constexpr(torch_kernels.LEAK)


@helper
def _tile(
    x: tl.tensor,
    values: tl.tensor,
    derivative: tl.tensor,
    grad: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    shift: tl.tensor,
    offset: tl.tensor,
) -> None:
    kind: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    given, leak = tl.load(x + at, inside).to(kind), tl.full((), _LEAK, kind)
    shifted = given - from_bits(shift).to(kind)
    small = tl.exp(-tl.abs(shifted))
    is_positive = shifted > 0.0
    if values is not None:  # softplus(t) = max(t, 0) + log(1 + exp(-|t|))
        softplus = tl.where(is_positive, shifted, 0.0) + tl.log(1.0 + small)
        tl.store(values + at, softplus - leak * given - from_bits(offset).to(kind), inside)
    if derivative is not None:  # sigmoid(t) - LEAK
        result = tl.where(is_positive, 1.0, small) / (1.0 + small) - leak
        if grad is not None:
            result *= tl.load(grad + at, inside)
        tl.store(derivative + at, result, inside)


@Kernel
def swoosh(
    x: tl.tensor,
    values: tl.tensor,
    derivative: tl.tensor,
    grad: tl.tensor,
    size: tl.int64,
    shift: tl.int64,
    offset: tl.int64,
) -> None:
    """Grid (tiles). It writes the results that are not None, the derivative times any `grad`."""
    first = tl.program_id(0).to(tl.int64) * TILE
    at = first + tl.arange(0, TILE)
    if first + TILE <= size:  # with no mask, the loads and stores are of vectors
        _tile(x, values, derivative, grad, at, None, shift, offset)
    else:
        _tile(x, values, derivative, grad, at, at < size, shift, offset)


def forward(x: Tensor, shift: float, offset: float, with_derivative: bool) -> list[Tensor]:
    if not choice.passes(x.device, x.dtype, not x.data_ptr() & 15, True):
        return torch_kernels.forward(x, shift, offset, with_derivative)
    values = torch.empty_like(x, dtype=torch_kernels.result_type(x))
    derivative, size = torch.empty_like(values) if with_derivative else None, x.numel()
    tiles = -(-size // TILE.value)
    swoosh(tiles, x, values, derivative, None, size, bits_of(shift), bits_of(offset))
    return [values] if derivative is None else [values, derivative]


def backward(grad: Tensor, x: Tensor, shift: float) -> Tensor:
    if not choice.passes(x.device, x.dtype, not x.data_ptr() & 15, not grad.data_ptr() & 15):
        return torch_kernels.backward(grad, x, shift)
    out, size = torch.empty_like(x), x.numel()
    swoosh(-(-size // TILE.value), x, None, out, grad, size, bits_of(shift), 0)
    return out
