"""Gathers and scatters along the first axis, where index -1 means "no source".

Callers refuse an index that is out of range. One that has been edited since reads as -1 here.
"""

from typing import Any

import numpy as np
from numba import carray
from numba.core import cgutils, types
from numba.extending import intrinsic

from k2grad.kernels.cpu.jit import Array, inlined, int64, kernel


@kernel
def first_out_of_range(index: Array, size: int) -> int:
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


def _lower_as_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], cgutils.voidptr_t)


_as_pointer: Any = intrinsic(lambda _, address: (types.voidptr(address), _lower_as_pointer))


@kernel
def copy_index(address: int, size: int, out: Array) -> bool:
    """Fill `out` from memory, which is quicker than making an array of it. True if in range."""
    index = carray(_as_pointer(address), len(out), out.dtype)
    for i in range(len(out)):
        out[i] = index[i]
    return first_out_of_range(out, size) < 0


@inlined
def _is_row(entry: int, rows: int) -> Any:
    return np.uint64(int64(entry)) < np.uint64(rows)


@kernel
def add_rows(index: Array, values: Array, width: int, out: Array) -> None:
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


@kernel
def select_rows(index: Array, values: Array, width: int, default: Any, out: Array) -> None:
    """out[i] = values[index[i]], on flat arrays that hold `width` values a row."""
    rows = len(values) // width
    if width == 1:
        for i in range(len(index)):
            out[i] = values[np.uint64(index[i])] if _is_row(index[i], rows) else default
        return
    for i in range(len(index)):
        is_row = _is_row(index[i], rows)
        for j in range(width):
            out[i * width + j] = values[index[i] * width + j] if is_row else default
