"""Swoosh in one pass over its input."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from k2grad.ops.swoosh.torch_kernels import LEAK
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import KERNEL_TYPES
from k2grad.runtime.numba import lanes
from k2grad.runtime.numba.frames import tensors_like
from k2grad.runtime.numba.jit import borrowing_kernel, inlined
from k2grad.runtime.numba.threads import run_in_parts

_JOB = 1 << 19
_NEGLIGIBLE = -40.0  # exp of less changes no float64 result, and its powers would be denormal


@inlined
def _exp_of_minus_abs(x: Any) -> Any:
    return lanes.exp(lanes.if_above(x, 0.0, 0.0 - x, x), _NEGLIGIBLE)


@borrowing_kernel
def _values(x: Array, out: Array, begin: int, end: int, shift: float, offset: float) -> None:
    for at in range(begin, end, lanes.width(x)):
        given = lanes.load_until(x, at, end, 0.0)
        softplus = lanes.maximum(given - shift, 0.0) + lanes.log1p(_exp_of_minus_abs(given - shift))
        lanes.store_until(out, at, end, softplus - LEAK * given - offset)


@borrowing_kernel
def _derivative(x: Array, out: Array, begin: int, end: int, shift: float, grad: Array) -> None:
    for at in range(begin, end, lanes.width(x)):
        shifted = lanes.load_until(x, at, end, 0.0) - shift
        small = _exp_of_minus_abs(shifted)
        result = lanes.if_above(shifted, 0.0, 1.0, small) / (1.0 + small) - LEAK
        if len(grad):
            result = result * lanes.load_until(grad, at, end, 0.0)
        lanes.store_until(out, at, end, result)


def _run(work: Callable[..., None], x: Tensor, *rest: object) -> Tensor:
    flat = x.numpy(force=True).ravel()
    out = np.empty_like(flat)
    run_in_parts(lambda begin, end: work(flat, out, begin, end, *rest), len(flat), len(flat), _JOB)
    return tensors_like(x, out.reshape(x.shape))[0]


def forward(x: Tensor, shift: float, offset: float, with_derivative: bool) -> list[Tensor]:
    x = x if x.dtype in KERNEL_TYPES else x.float()
    results = [_run(_values, x, shift, offset)]
    if with_derivative:
        results.append(_run(_derivative, x, shift, np.empty(0, f"f{x.element_size()}")))
    return results


def backward(grad: Tensor, x: Tensor, shift: float) -> Tensor:
    found = _run(_derivative, x.to(grad.dtype), shift, grad.numpy(force=True).ravel())
    return found.to(x.dtype)
