"""NumPy arrays, in which the kernels and the host work."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


def splits_of(sizes: Any) -> Array:
    """The int64 prefix sums: where each of some rows starts, and then where the last one ends."""
    splits = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=splits[1:], dtype=np.int64)
    return splits


def ranges_of(sizes: Array, starts: Array | int = 0) -> Array:
    """For each row in turn, the `size` integers from its start."""
    splits = splits_of(sizes)
    ranges: Array = np.repeat(starts - splits[:-1], sizes)
    ranges += np.arange(splits[-1])
    return ranges


def row_of(index: Any, sizes: Array) -> int:
    """Which of the rows of these sizes holds an entry."""
    return int(np.searchsorted(splits_of(sizes)[1:], index, side="right"))
