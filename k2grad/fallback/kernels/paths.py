"""Which states paths reach, and paths drawn from acyclic graphs."""

import numpy as np

from k2grad.fallback.kernels.growing import STEPS_AT_ONCE
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64


@borrowing_kernel
def _mark(
    tail: Array, head: Array, seeds: Array, seen: Array, work: Array, next_arc: Array
) -> None:
    first_arc, stack = work[0], work[1]
    first_arc[:] = -1
    for arc in range(len(tail)):
        next_arc[arc] = first_arc[tail[arc]]
        first_arc[tail[arc]] = arc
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
    _mark(tail, head, seeds, seen, np.empty((2, num_states), np.int32), np.empty_like(tail))
    return seen


@inlined
def _log_add(x: float, y: float, least: float) -> float:
    high, gap = max(x, y), -abs(x - y)
    return high + np.log1p(np.exp(gap)) if gap >= least else high


@borrowing_kernel
def share_states(
    order: Array,
    source: Array,
    dest: Array,
    state_splits: Array,
    arc_splits: Array,
    scores: Array,
    least: float,
    sweeps: Array,
    out: Array,
    has_path: Array,
) -> None:
    """Write each arc's share of its source's paths, and the sum of the shares before it.

    A draw at a tie turns on the last bit, so each step is rounded as k2 rounds it, in the dtype of
    `scores`. `order` has the arcs in topological order, and `least` is the log of the precision.
    """
    forward, backward, shares, below = sweeps[0], sweeps[1], out[0], out[1]
    number = scores.dtype.type
    forward[:] = backward[:] = -np.inf
    for graph in range(len(has_path)):
        if state_splits[graph] < state_splits[graph + 1]:
            forward[state_splits[graph]] = backward[state_splits[graph + 1] - 1] = 0
    for arc in order:
        forward[dest[arc]] = _log_add(forward[dest[arc]], forward[source[arc]] + scores[arc], least)
    for i in range(len(order) - 1, -1, -1):
        state = source[order[i]]
        if order[i] == arc_splits[state]:  # a state's own arcs are added from the first
            for arc in range(order[i], arc_splits[state + 1]):
                onward = backward[dest[arc]] + scores[arc]
                backward[state] = _log_add(backward[state], onward, least)
    for graph in range(len(has_path)):
        first, final = state_splits[graph], state_splits[graph + 1] - 1
        has_path[graph] = first < final and np.isfinite(backward[first])
        for state in range(first, final + 1):
            total = number(0.5) * forward[final] + number(0.5) * backward[first]
            leaving = range(arc_splits[state], arc_splits[state + 1])
            whole, passed = number(-np.inf), number(0)
            for arc in leaving:
                shares[arc] = scores[arc] + forward[state] + backward[dest[arc]] - total
                whole = _log_add(whole, shares[arc], least)
            for arc in leaving:
                shares[arc], below[arc] = np.exp(shares[arc] - whole), passed
                passed += shares[arc]
            for arc in leaving:
                below[arc] *= number(1) / passed


@borrowing_kernel
def sample_paths(
    dest: Array,
    arc_splits: Array,
    shared: Array,
    starts: Array,
    num_paths: int,
    splits: Array,
    counters: Array,
    buffers: tuple[Array],
    wanted: Array,
) -> bool:
    """For `run_growing`: the paths at evenly spaced points of each graph's distribution."""
    number, shares, below, paths = shared.dtype.type, shared[0], shared[1], buffers[0]
    steps = 0
    for path in range(counters[0], len(splits) - 1):
        state, point = starts[path // num_paths], number(path % num_paths + 0.5) / number(num_paths)
        count, is_due = int64(splits[path]), steps > STEPS_AT_ONCE
        while True:
            chosen, above = -1, number(1)
            for arc in range(arc_splits[state], arc_splits[state + 1]):
                if below[arc] > point:
                    above = below[arc]
                    break
                if shares[arc] > 0:
                    chosen = arc
            if chosen < 0:
                break
            if count < len(paths):
                paths[count] = chosen
            steps += chosen + 1 - arc_splits[state]
            count, state, width = count + 1, dest[chosen], above - below[chosen]
            point = (point - below[chosen]) / width if width > 0 else number(0.5)
        if count > len(paths) or is_due:
            counters[0], wanted[0] = path, count
            return False
        splits[path + 1], steps = count, steps + 1
    return True
