"""Gathers and scatters along the first axis, where index -1 means "no source".

Callers refuse an index that is out of range. One that has been edited since reads as -1 here.
"""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64


@borrowing_kernel
def _first_out_of_range(index: Array, size: int) -> int:
    """The position of the first entry outside -1 to size - 1, or -1."""
    low = high = index.dtype.type(-1)
    for i in range(len(index)):  # no early exit, so that it vectorises
        low = min(low, index[i])
        high = max(high, index[i])
    if low < -1 or high >= size:
        for i in range(len(index)):
            if index[i] < -1 or index[i] >= size:
                return i
    return -1


@inlined
def _is_row(entry: int, rows: int) -> np.bool_:
    return np.uint64(int64(entry)) < np.uint64(rows)


@borrowing_kernel
def _add_rows(index: Array, values: Array, width: int, out: Array) -> None:
    """out[index[i]] += values[i], on flat arrays that hold `width` values a row."""
    rows, count = len(out) // width, min(len(index), len(values) // width)
    if width == 1:
        for i in range(count):
            if _is_row(index[i], rows):
                out[np.uint64(index[i])] += values[i]
        return
    for i in range(count):
        if _is_row(index[i], rows):
            source, target = values[i * width :], out[index[i] * width :]
            for j in range(width):
                target[j] += source[j]


@borrowing_kernel
def _select_rows(index: Array, values: Array, width: int, default: float, out: Array) -> None:
    """out[i] = values[index[i]], on flat arrays that hold `width` values a row."""
    rows = len(values) // width
    if width == 1:
        for i in range(len(index)):
            out[i] = values[np.uint64(index[i])] if _is_row(index[i], rows) else default
        return
    for i in range(len(index)):
        target = out[i * width : (i + 1) * width]
        if _is_row(index[i], rows):
            source = values[index[i] * width :]
            for j in range(width):
                target[j] = source[j]
        else:
            target[:] = default


def _flat(data: Tensor) -> Array:
    array = (data.detach() if data.requires_grad else data).numpy()
    return array if array.ndim == 1 else array.ravel()


def first_out_of_range(index: Tensor, size: int) -> int:
    return _first_out_of_range(index.numpy(), size)


def add(index: Tensor, value: Tensor, out: Tensor) -> None:
    _add_rows(_flat(index), _flat(value), math.prod(out.shape[1:]), _flat(out))


def sum_rows(index: Tensor, value: Tensor, size: int) -> Tensor:
    """`add` of 1-D values into zeros, which NumPy makes for less than torch does."""
    values = _flat(value)
    _add_rows(_flat(index), values, 1, out := np.zeros(size, values.dtype))
    return torch.from_numpy(out) if size else value.new_empty(0)


def select(src: Tensor, index: Tensor, default: float) -> Tensor:
    values, entries = _flat(src), index.numpy()
    if src.ndim == entries.ndim == 1:
        rows = np.empty(len(entries), values.dtype)
        _select_rows(entries, values, 1, values.dtype.type(default), rows)
    else:
        rows, width = np.empty(index.shape + src.shape[1:], values.dtype), src.shape[1:].numel()
        _select_rows(entries.ravel(), values, width, values.dtype.type(default), rows.ravel())
    return torch.from_numpy(rows)
