"""The best epsilon paths between states."""

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64, is_set

# The counters. The fault is 1 more than a state on a cycle with a positive score.
_STARTS, PATHS, ARCS, FAULT, _VISIT = range(5)


@inlined
def _push(heap: Array, size: int, item: int) -> int:
    hole = size
    while hole and heap[(hole - 1) // 2] > item:
        heap[hole], hole = heap[(hole - 1) // 2], (hole - 1) // 2
    heap[hole] = item
    return size + 1


@inlined
def _pop(heap: Array, size: int) -> tuple[int, int]:
    """The least item, and the new size."""
    least, hole, size = heap[0], 0, size - 1
    while 2 * hole + 1 < size:
        child = 2 * hole + 1 + (heap[2 * hole + 2] < heap[2 * hole + 1])
        if heap[child] >= heap[size]:
            break
        heap[hole], hole = heap[child], child
    heap[hole] = heap[size]
    return least, size


@borrowing_kernel
def best_epsilon_paths(
    stop: Array,
    starts: Array,
    is_wanted: Array,
    graph: tuple[Array, Array, Array],
    best: Array,
    scratch: Array,
    limit: int,
    counters: Array,
    buffers: tuple[Array, Array],
    wanted: Array,
) -> bool:
    """For `run_growing`: each start's best path to each wanted state, the empty path included.

    `graph` is the epsilon arcs' splits by source, destinations and scores. `scratch` is 7 rows of
    zeros, as long as the states. The buffers get rows of (start, end, length), and the paths' arcs.
    """
    (splits, dests, scores), (rows, arcs) = graph, buffers
    entering, before, length, seen_in = scratch[0], scratch[1], scratch[2], scratch[3]
    is_queued, queue, reached = scratch[4], scratch[5], scratch[6]
    while counters[_STARTS] < len(starts):
        start, visit = starts[counters[_STARTS]], counters[_VISIT] + 1
        seen_in[start], best[start], length[start], counters[_VISIT] = visit, 0.0, 0, visit
        queue[0], reached[0], num_queued, num_reached = start, start, 1, 1
        while num_queued and not is_set(stop):
            # A sorted graph takes one round, and no graph more rounds than it has states.
            key, num_queued = _pop(queue, num_queued)
            round_, state = key >> 32, key & 0xFFFFFFFF
            is_queued[state] = False
            for arc in range(splits[state], splits[state + 1]):
                dest, score = int64(dests[arc]), best[state] + scores[arc]
                if seen_in[dest] != visit:
                    seen_in[dest], num_reached = visit, _push(reached, num_reached, dest)
                elif not score > best[dest]:
                    continue
                best[dest], entering[dest], before[dest] = score, arc, state
                length[dest] = length[state] + 1
                if length[dest] >= num_reached:
                    counters[FAULT] = dest + 1
                    return True
                if not is_queued[dest]:
                    is_queued[dest] = True
                    num_queued = _push(queue, num_queued, (round_ + (dest <= state)) << 32 | dest)
        num_rows, num_arcs = counters[PATHS], counters[ARCS]
        while num_reached and num_arcs <= limit and not is_set(stop):
            end, num_reached = _pop(reached, num_reached)
            if not is_wanted[end]:
                continue
            state, steps = end, 0
            while state != start:
                state, steps = before[state], steps + 1
            if num_rows < len(rows) and num_arcs + steps <= len(arcs):
                rows[num_rows, 0], rows[num_rows, 1], rows[num_rows, 2] = start, end, steps
                for step in range(steps - 1, -1, -1):
                    arcs[num_arcs + step], end = entering[end], before[end]
            num_rows, num_arcs = num_rows + 1, num_arcs + steps
        wanted[0], wanted[1] = num_rows, num_arcs
        if num_rows > len(rows) or num_arcs > min(len(arcs), limit) or is_set(stop):
            return False
        counters[PATHS], counters[ARCS] = num_rows, num_arcs
        counters[_STARTS] += 1
    return True
