"""NumPy arrays, in which the kernels and the host work."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


def splits_of(sizes: Any) -> Array:
    """The int64 prefix sums: where each of some rows starts, and then where the last one ends."""
    splits = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=splits[1:], dtype=np.int64)
    return splits
