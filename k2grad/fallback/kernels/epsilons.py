"""The best epsilon paths between states."""

import heapq

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.growth import with_room
from k2grad.runtime.numba.jit import int64, is_set, kernel


@kernel
def best_epsilon_paths(
    stop: Array,
    starts: Array,
    is_wanted: Array,
    splits: Array,
    dests: Array,
    scores: Array,
    limit: int,
) -> tuple[Array, Array, int]:
    """From each of `starts`, the best path to each wanted state, the empty path included.

    `splits` groups the epsilon arcs by source. Returns rows of (start, end, path length), the
    paths' arcs, and a fault: a state on a cycle with a positive score, -2 past `limit`, or -1.
    """
    num_states = len(splits) - 1
    best, entering = np.zeros(num_states), np.zeros(num_states, np.int64)
    before, length = np.zeros(num_states, np.int64), np.zeros(num_states, np.int64)
    seen_from, is_queued = np.full(num_states, -1), np.zeros(num_states, np.bool_)
    rows, arcs = np.empty((64, 3), np.int32), np.empty(64, np.int32)
    num_rows = num_arcs = 0
    queue, reached = [int64(0)][:0], [int64(0)][:0]
    for start in starts:
        seen_from[start], best[start], length[start] = start, 0.0, 0
        queue.append(int64(start))
        reached.append(int64(start))
        while queue:
            if is_set(stop):
                return rows[:0], arcs[:0], -2
            # A sorted graph takes one round, and no graph more rounds than it has states.
            round_, state = divmod(heapq.heappop(queue), num_states)
            is_queued[state] = False
            for arc in range(splits[state], splits[state + 1]):
                dest, score = int64(dests[arc]), best[state] + scores[arc]
                if seen_from[dest] != start:
                    seen_from[dest] = start
                    heapq.heappush(reached, dest)
                elif not score > best[dest]:
                    continue
                best[dest], entering[dest], before[dest] = score, arc, state
                length[dest] = length[state] + 1
                if length[dest] >= len(reached):
                    return rows[:0], arcs[:0], dest
                if not is_queued[dest]:
                    is_queued[dest] = True
                    heapq.heappush(queue, (round_ + (dest <= state)) * num_states + dest)
        while reached:
            end = state = heapq.heappop(reached)
            if not is_wanted[end]:
                continue
            steps = 0
            while state != start:
                state, steps = before[state], steps + 1
            if num_arcs + steps > limit or is_set(stop):
                return rows[:0], arcs[:0], -2
            if num_rows == len(rows) or num_arcs + steps > len(arcs):
                rows, arcs = with_room(rows, num_rows + 1), with_room(arcs, num_arcs + steps)
            rows[num_rows, 0], rows[num_rows, 1], rows[num_rows, 2] = start, end, steps
            for step in range(steps - 1, -1, -1):
                arcs[num_arcs + step], end = entering[end], before[end]
            num_rows, num_arcs = num_rows + 1, num_arcs + steps
    return rows[:num_rows], arcs[:num_arcs], -1
