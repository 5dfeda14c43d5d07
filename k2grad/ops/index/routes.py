"""Runs the index ops on checked arguments, by Numba, `_k2` or torch.

The tensors alone decide which: K2GRAD_KERNELS is for the fused operations.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.index import k2_kernels, torch_kernels
from k2grad.runtime.devices import has_numba, on_host
from k2grad.runtime.versions import is_transformed
from k2grad.runtime.waits import Question, ask, is_trusted

NUMBA_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@functools.cache
def _numba(module: str = "numba_kernels") -> Any:
    """Late, so that CUDA tensors never need Numba."""
    return importlib.import_module(f"{__package__}.{module}") if has_numba() else None


def row_kernels(data: Tensor) -> Any:
    """`numba_rows`, or None where torch must do their work. torch.func hides a tensor's memory."""
    is_plain = on_host(data) and data.dtype in NUMBA_TYPES and not is_transformed()
    return _numba("numba_rows") if is_plain else None


def _kernels(data: Tensor, index: Tensor) -> Any:
    if on_host(data):
        return (data.dtype in NUMBA_TYPES and _numba()) or torch_kernels
    return k2_kernels if k2_kernels.can_take(data, index) else torch_kernels


def _refuse_first(kernels: Any, name: str, index: Tensor, size: int) -> None:
    if (position := kernels.first_out_of_range(index, size)) >= 0:
        raise IndexError(
            f"{name}[{position}] is {int(index[position])}, but it must be from -1 to {size - 1}"
        )


def range_question(name: str, index: Tensor, size: int) -> Question[None]:
    """`check_range`, to be asked of a device along with other things."""

    def read(*extremes: Tensor) -> None:
        if not all(-1 <= int(extreme) < size for extreme in extremes):
            _refuse_first(torch_kernels, name, index, size)

    return Question(read, *(index.aminmax() if index.numel() else ()))


def check_range(name: str, index: Tensor, size: int) -> None:
    if on_host(index):
        _refuse_first(_numba() or torch_kernels, name, index, size)
    elif not is_trusted():
        ask(range_question(name, index, size))


def checked_copy(name: str, index: Tensor, size: int) -> Tensor:
    """A copy for a Function to keep: the caller may edit `index`, and kernels trust it."""
    if on_host(index) and index.numel():  # NumPy's copy wakes no threads
        copy = torch.from_numpy(index.numpy().copy())
    else:
        copy = index.clone(memory_format=torch.contiguous_format)
    check_range(name, copy, size)
    return copy


def sum_rows(index: Tensor, value: Tensor, size: int) -> Tensor:
    """`add`, into `size` rows of zeros."""
    if on_host(value) and value.ndim == 1 and value.dtype in NUMBA_TYPES and _numba():
        sums: Tensor = _numba().sum_rows(index, value, size)
        return sums
    out = value.new_zeros((size, *value.shape[1:]))
    add(index, value, out)
    return out


def add(index: Tensor, value: Tensor, out: Tensor) -> None:
    """out[index[i]] += value[i], for a contiguous `out` that shares no memory with the others."""
    if not value.numel() or not out.numel():
        return
    if out.dtype in (torch.float16, torch.bfloat16):
        wide = out.float()
        add(index, value.float(), wide)
        out.copy_(wide)
    else:
        _kernels(out, index).add(index, value, out)


def select(src: Tensor, index: Tensor, default: float) -> Tensor:
    """src[index[i]], and `default` where index[i] is -1."""
    if not src.numel() or not index.numel():
        return src.new_full((*index.shape, *src.shape[1:]), default)
    rows: Tensor = _kernels(src, index).select(src, index, default)
    return rows
