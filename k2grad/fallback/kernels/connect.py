"""Which states lie on a path."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import kernel


@kernel
def _mark(tail: Array, head: Array, seeds: Array, seen: Array) -> None:
    num_states = len(seen)
    first_arc, next_arc = np.full(num_states, -1, np.int32), np.empty(len(tail), np.int32)
    for arc in range(len(tail)):
        next_arc[arc] = first_arc[tail[arc]]
        first_arc[tail[arc]] = arc
    stack = np.empty(num_states, np.int32)
    for seed in seeds:
        seen[seed], stack[0], count = True, seed, 1
        while count:
            count -= 1
            arc = first_arc[stack[count]]
            while arc >= 0:
                if not seen[head[arc]]:
                    seen[head[arc]], stack[count] = True, head[arc]
                    count += 1
                arc = next_arc[arc]


def reachable(tail: Array, head: Array, seeds: Array, num_states: int) -> Array:
    """A mask of the states that arcs lead to from the `seeds`."""
    seen = np.zeros(num_states, np.bool_)
    _mark(tail, head, seeds, seen)
    return seen
