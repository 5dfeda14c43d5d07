"""Arrays that grow, for algorithms that learn their output's size as they go."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import helper

_MAX_ROWS = 2**31 - 1


@helper
def with_room(array: Array, rows: int) -> Array:
    """`array`, or a longer copy if it has fewer than `rows` rows."""
    if rows <= len(array):
        return array
    if rows > _MAX_ROWS:
        raise ValueError("the result would have 2 ** 31 states or arcs, which is over the limit")
    longer = np.empty((2 * rows,) + array.shape[1:], array.dtype)  # noqa: RUF005 - for Numba
    old, new = array.reshape(-1), longer.reshape(-1)
    for i in range(len(old)):
        new[i] = old[i]
    return longer
