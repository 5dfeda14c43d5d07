"""Orders of states, and paths drawn from acyclic graphs."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import is_set, kernel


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


@kernel
def sample_paths(
    stop: Array, dest: Array, arc_splits: Array, shares: Array, starts: Array, num_paths: int
) -> tuple[Array, Array]:
    """The paths at evenly spaced points of each graph's distribution, and their lengths.

    `shares` holds each arc's probability, given its source. A state where they are 0 ends a path.
    """
    lengths, paths, count = np.zeros(len(starts) * num_paths, np.int64), np.empty(64, np.int32), 0
    for path in range(len(lengths)):
        if is_set(stop):
            break
        state, point = starts[path // num_paths], (path % num_paths + 0.5) / num_paths
        while True:
            chosen, below, passed = -1, 0.0, 0.0
            for arc in range(arc_splits[state], arc_splits[state + 1]):
                if shares[arc] > 0.0 and passed <= point:
                    chosen, below = arc, passed
                    passed += shares[arc]
            if chosen < 0:
                break
            if count == len(paths):
                paths = with_room(paths, count + 1)
            paths[count], count, state = chosen, count + 1, dest[chosen]
            point = min((point - below) / shares[chosen], 1.0)
            lengths[path] += 1
    return paths[:count].copy(), lengths
