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


@kernel
def reaches_all_finals(arcs: Array, state_splits: Array, arc_splits: Array) -> bool:
    """Whether each of some top-sorted graphs, none of them empty, has a complete path.

    Every exact search asks this. Sorted arcs need one pass, which is quicker than `reachable`.
    """
    for graph in range(len(state_splits) - 1):
        first, end = state_splits[graph], state_splits[graph + 1]
        is_reached = np.zeros(end - first, np.bool_)
        is_reached[0] = True
        for arc in range(arc_splits[first], arc_splits[end]):
            is_reached[arcs[arc, 1]] |= is_reached[arcs[arc, 0]]
        if not is_reached[-1]:
            return False
    return True
