"""Runs kernels that learn the size of their output as they go.

Such a kernel works in buffers that it is given, and keeps its counters in an array. When it needs
more room, and after `STEPS_AT_ONCE`, it returns False and is called again. So it allocates
nothing, needs no thread of its own, and a Ctrl-C can land between its calls.
"""

from collections.abc import Callable

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import end_if_called_off

FIRST_ROWS, STEPS_AT_ONCE = 4096, 1 << 21


def run_growing(
    kernel: Callable[..., bool], buffers: list[Array], check: Callable[[Array], None]
) -> None:
    """Call `kernel(buffers, wanted)` until it is done. It writes the rows that each buffer needs.

    `check(wanted)` refuses a result that is too large, before there is room for it.
    """
    wanted = np.zeros(len(buffers), np.int64)
    while not kernel(tuple(buffers), wanted):
        end_if_called_off()
        check(wanted)
        for i, rows in enumerate(wanted.tolist()):
            if rows > len(old := buffers[i]):
                buffers[i] = np.empty((2 * rows, *old.shape[1:]), old.dtype)
                buffers[i][: len(old)] = old
    check(wanted)


def shortened(array: Array, rows: int) -> Array:
    """Give back the memory after the first rows, of an array that has no views."""
    if rows < len(array):
        array.resize((rows, *array.shape[1:]), refcheck=False)
    return array
