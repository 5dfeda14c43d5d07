"""Swoosh in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.swoosh import torch_kernels
from k2grad.runtime.triton.launch import Kernel

_TILE = tl.constexpr(1024)
_LEAK = tl.constexpr(torch_kernels.LEAK)


@Kernel
def swoosh(
    out: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    size: tl.int64,
    SHIFT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Grid (tiles). With no OFFSET it gives the slopes, times the factors if there are any."""
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    kind: tl.constexpr = x.dtype.element_ty
    given, leak = tl.load(x + at, at < size, 0.0), tl.full((), _LEAK, kind)
    shifted = given - SHIFT
    small = tl.exp(-tl.abs(shifted))
    if OFFSET is None:
        result = tl.where(shifted > 0.0, 1.0, small) / (1.0 + small) - leak
        if factors is not None:
            result *= tl.load(factors + at, at < size, 0.0)
    else:
        result = tl.maximum(shifted, 0.0) + tl.log(1.0 + small) - leak * given
        result -= tl.full((), OFFSET, kind)
    tl.store(out + at, result, at < size)


def _launch(x: Tensor, factors: Tensor | None, shift: float, offset: float | None) -> Tensor:
    out = torch.empty_like(x)
    swoosh(-(-x.numel() // _TILE.value), out, x, factors, x.numel(), shift, offset)
    return out


def values(x: Tensor, shift: float, offset: float) -> Tensor:
    return _launch(x, None, shift, offset)


def slopes(x: Tensor, shift: float, factors: Tensor | None) -> Tensor:
    return _launch(x, factors, shift, None)
