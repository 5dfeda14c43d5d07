"""Orders of states, and paths drawn from acyclic graphs."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import inlined, is_set, kernel


@kernel
def sorted_states(dest: Array, state_splits: Array, arc_splits: Array, order: Array) -> int:
    """Write a breadth-first topological order, finals last. Returns a graph with none, or -1."""
    waiting = np.zeros(len(arc_splits), np.int32)
    for state in range(len(arc_splits) - 1):
        for arc in range(arc_splits[state], arc_splits[state + 1]):
            waiting[dest[arc]] += dest[arc] != state
    for graph in range(len(state_splits) - 1):
        first, final = state_splits[graph], state_splits[graph + 1] - 1
        done = end = first
        for state in range(first, final):
            if waiting[state] == 0:
                order[end], end = state, end + 1
        batch_end = end
        while done < end:
            if done == batch_end:
                order[done:end].sort()
                batch_end = end
            state, done = order[done], done + 1
            for target in dest[arc_splits[state] : arc_splits[state + 1]]:
                waiting[target] -= target != state
                if waiting[target] == 0 and target != state and target != final:
                    order[end], end = target, end + 1
        if final > first and (end < final or order[first] != first):
            return graph
        if final >= first:
            order[final] = final
    return -1


@inlined
def _log_add(x: float, y: float, least: float) -> float:
    high, gap = max(x, y), -abs(x - y)
    return high + np.log1p(np.exp(gap)) if gap >= least else high


@kernel
def share_states(
    order: Array, dest: Array, arc_splits: Array, scores: Array, ends: Array, least: float
) -> tuple[Array, Array, Array]:
    """Each arc's share of its source's paths, the shares before it, and the backward scores.

    A draw at a tie turns on the last bit, so each step is rounded as k2 rounds it, in the dtype of
    `scores`. `order` has the states with arcs in topological order, `ends` the start and the final
    state of each state's graph, and `least` the log of the dtype's precision.
    """
    number = scores.dtype.type
    forward = np.full(len(ends), -np.inf, scores.dtype)
    backward = forward.copy()
    for state in range(len(ends)):
        forward[ends[state, 0]] = backward[ends[state, 1]] = 0
    for state in order:
        for arc in range(arc_splits[state], arc_splits[state + 1]):
            forward[dest[arc]] = _log_add(forward[dest[arc]], forward[state] + scores[arc], least)
    for state in order[::-1]:
        for arc in range(arc_splits[state], arc_splits[state + 1]):
            backward[state] = _log_add(backward[state], backward[dest[arc]] + scores[arc], least)
    shares, below = np.empty_like(scores), np.empty_like(scores)
    for state in order:
        total = number(0.5) * (forward[ends[state, 1]] + backward[ends[state, 0]])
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
    return shares, below, backward


@kernel
def sample_paths(
    stop: Array,
    dest: Array,
    arc_splits: Array,
    shares: Array,
    below: Array,
    starts: Array,
    num_paths: int,
) -> tuple[Array, Array]:
    """The paths at evenly spaced points of each graph's distribution, and their lengths."""
    lengths, paths, count = np.zeros(len(starts) * num_paths, np.int64), np.empty(64, np.int32), 0
    number = shares.dtype.type
    for path in range(len(lengths)):
        if is_set(stop):
            break
        state, point = starts[path // num_paths], number(path % num_paths + 0.5) / number(num_paths)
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
            if count == len(paths):
                paths = with_room(paths, count + 1)
            paths[count], count, state = chosen, count + 1, dest[chosen]
            width = above - below[chosen]
            point = (point - below[chosen]) / width if width > 0 else number(0.5)
            lengths[path] += 1
    return paths[:count].copy(), lengths
