"""Runs index_add and index_select on checked arguments, by Numba, `_k2` or torch."""

import functools
import importlib
import math
import os
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.kernel_choice import has_numba

# For tests: "k2" or "torch" sends CPU tensors down the route that CUDA tensors take.
_forced_route = os.environ.get("_K2GRAD_INDEX_ROUTE")

_NUMBA_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_K2_TYPES = (torch.float32, torch.float64, torch.int32)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_MAX_INT32 = 2**31 - 1


def _native_k2() -> Any:
    """`_k2`, if the program has imported real k2. Importing a broken one could end the process."""
    is_real = getattr(sys.modules.get("k2"), "__name__", None) == "k2"
    return sys.modules.get("_k2") if is_real else None


@functools.cache
def _numba() -> Any:
    """Late, so that CUDA tensors never need Numba."""
    return importlib.import_module("k2grad.kernels.cpu.index") if has_numba() else None


def cpu_kernels() -> ModuleType | None:
    """The Numba kernels, unless there are none or CPU tensors are being sent elsewhere."""
    return None if _forced_route else _numba()


def _route(data: Tensor, index: Tensor) -> str:
    if data.is_cpu and cpu_kernels():
        return "numba" if data.dtype in _NUMBA_TYPES else "torch"
    wanted = _forced_route == "k2" if _forced_route else data.is_cuda
    if (
        wanted
        and data.dtype in _K2_TYPES
        and max(len(data), len(index)) * _width(data) <= _MAX_INT32
        and not torch.are_deterministic_algorithms_enabled()  # k2 adds atomically
        and _native_k2() is not None
        and (data.is_cpu or _native_k2().version.with_cuda)
    ):
        return "k2"
    return "torch"


def _width(data: Tensor) -> int:
    return math.prod(data.shape[1:])


def _flat(data: Tensor) -> Any:
    array = (data.detach() if data.requires_grad else data).numpy()
    return array if array.ndim == 1 else array.ravel()


def _for_k2(data: Tensor) -> Tensor:
    # Through 1-D, since k2 also reads the strides of axes of length 1.
    flat = data.detach().contiguous().as_strided((data.numel(),), (1,))
    return flat if data.dim() == 1 else flat.view(len(data), -1)


def check_range(name: str, index: Tensor, size: int) -> None:
    if index.is_cpu and cpu_kernels():
        position = _numba().first_out_of_range(index.numpy(), size)
    else:
        bad = ((index < -1) | (index > min(size - 1, torch.iinfo(index.dtype).max))).nonzero()
        position = int(bad[0]) if len(bad) else -1
    if position >= 0:
        raise IndexError(
            f"{name}[{position}] is {int(index[position])}, but it must be from -1 to {size - 1}"
        )


def checked_copy(name: str, index: Tensor, size: int) -> Tensor:
    """A copy for a Function to keep: the caller may edit `index`, and kernels trust it."""
    if index.is_cpu and cpu_kernels():
        array = index.numpy().copy()
        if _numba().first_out_of_range(array, size) < 0:
            return torch.from_numpy(array)
    check_range(name, index, size)
    return index.clone(memory_format=torch.contiguous_format)


def sum_rows(index: Tensor, value: Tensor, size: int) -> Tensor:
    """`add`, into `size` rows of zeros."""
    if value.dim() == 1 and _route(value, index) == "numba":  # NumPy's calls cost less
        values = _flat(value)
        sums = np.zeros(size, values.dtype)
        _numba().add_rows(index.numpy(), values, 1, sums)
        return torch.from_numpy(sums)
    out = value.new_zeros((size, *value.shape[1:]))
    add(index, value, out)
    return out


def add(index: Tensor, value: Tensor, out: Tensor) -> None:
    """out[index[i]] += value[i], for a contiguous `out` that shares no memory with the others."""
    if not value.numel() or not out.numel():
        return
    if out.dtype in _HALF_TYPES:
        wide = out.float()
        add(index, value.float(), wide)
        out.copy_(wide)
        return
    route = _route(out, index)
    if route == "numba":
        _numba().add_rows(_flat(index), _flat(value), _width(out), _flat(out))
    elif route == "k2":
        _native_k2().index_add(_for_k2(index.int()), _for_k2(value), _for_k2(out))
    else:  # zeros in place of the dropped rows, since selecting the others would wait for a GPU
        kept = value.masked_fill((index < 0).view(-1, *[1] * (value.dim() - 1)), 0)
        out.index_add_(0, index.clamp(min=0).long(), kept)


def select(src: Tensor, index: Tensor, default: float) -> Tensor:
    """src[index[i]], and `default` where index[i] is -1."""
    shape = (*index.shape, *src.shape[1:])
    if not src.numel() or not shape[0]:
        return src.new_full(shape, default)
    route = _route(src, index)
    if route == "numba":
        values = _flat(src)
        rows = np.empty(shape, values.dtype)
        _numba().select_rows(
            _flat(index), values, _width(src), rows.dtype.type(default), rows.ravel()
        )
        return torch.from_numpy(rows)
    if route == "k2":
        out: Tensor = _native_k2().index_select(_for_k2(src), _for_k2(index.int()), default)
        out = out.view(shape).detach()
        if src.dim() == 1 or default == 0:  # the cases in which k2 applies the default
            return out
    else:
        out = src.index_select(0, index.clamp(min=0).long())
    return out.masked_fill_((index < 0).view(-1, *[1] * (src.dim() - 1)), default)
