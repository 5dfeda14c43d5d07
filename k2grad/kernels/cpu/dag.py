"""Sweeps over acyclic graphs.

A sweep visits arcs in `order`, each from its `tail` to its `head`. Reversing the order and
swapping the two ends gives the backward sweep.
"""

import math

import numpy as np

from k2grad.kernels.cpu.growth import with_room
from k2grad.kernels.cpu.jit import Array, is_set, kernel


@kernel
def _number_ends(
    arcs: Array, state_splits: Array, arc_splits: Array, source: Array, dest: Array
) -> bool:
    onward = True
    for graph in range(len(state_splits) - 1):
        first = state_splits[graph]
        for arc in range(arc_splits[first], arc_splits[state_splits[graph + 1]]):
            source[arc] = first + arcs[arc, 0]
            dest[arc] = first + arcs[arc, 1]
            onward &= arcs[arc, 0] < arcs[arc, 1]
    return onward


def global_ends(arcs: Array, state_splits: Array, arc_splits: Array) -> tuple[Array, Array, bool]:
    """Each arc's source and destination, numbered across graphs, and whether all point onward."""
    source, dest = np.empty(len(arcs), np.int32), np.empty(len(arcs), np.int32)
    return source, dest, _number_ends(arcs, state_splits, arc_splits, source, dest)


@kernel
def topological_order(dest: Array, arc_splits: Array, order: Array) -> int:
    """Write the arcs in topological order. Returns a state on or behind a cycle, or -1."""
    num_states = len(arc_splits) - 1
    waiting = np.zeros(num_states, np.int32)
    for state in dest:
        waiting[state] += 1
    ready = np.empty(num_states, np.int32)
    count = 0
    for state in range(num_states):
        if waiting[state] == 0:
            ready[count] = state
            count += 1
    placed = 0
    while count:
        count -= 1
        state = ready[count]
        for arc in range(arc_splits[state], arc_splits[state + 1]):
            order[placed] = arc
            placed += 1
            waiting[dest[arc]] -= 1
            if waiting[dest[arc]] == 0:
                ready[count] = dest[arc]
                count += 1
    for state in range(num_states):
        if waiting[state]:
            return state
    return -1


@kernel
def log_sweep(
    order: Array, tail: Array, head: Array, weights: Array, scores: Array, shares: Array
) -> None:
    """Extend `scores` from the states where it is 0, and add each arc's share of its head."""
    mass = np.ones(len(scores))  # until it is settled, a state's score is scores + log(mass)
    for arc in order:
        state, target = tail[arc], head[arc]
        if mass[state] != 1.0:
            scores[state] += math.log(mass[state])
            mass[state] = 1.0
        if scores[state] == -np.inf or weights[arc] == -np.inf:
            continue
        arrival, best = scores[state] + weights[arc], scores[target]
        if best == -np.inf:
            scores[target] = arrival
        elif arrival > best:
            mass[target] = mass[target] * math.exp(best - arrival) + 1.0
            scores[target] = arrival
        else:
            mass[target] += math.exp(arrival - best)
    for state in range(len(scores)):
        if mass[state] != 1.0:
            scores[state] += math.log(mass[state])
    for arc in range(len(weights)):
        if scores[tail[arc]] != -np.inf and weights[arc] != -np.inf:
            shares[arc] = math.exp(scores[tail[arc]] + weights[arc] - scores[head[arc]])


@kernel
def best_arcs(
    order: Array, tail: Array, head: Array, weights: Array, scores: Array, chosen: Array
) -> None:
    """The tropical sweep. Each state's best arc replaces a -1; as in k2, the last wins a tie.

    Sums are rounded to the dtype of `scores`, since that decides the ties.
    """
    for arc in order:
        target = head[arc]
        if scores[tail[arc]] == -np.inf or weights[arc] == -np.inf:
            continue
        arrival, best = scores.dtype.type(scores[tail[arc]] + weights[arc]), scores[target]
        if arrival > best or math.isnan(arrival) or (arrival == best and arc > chosen[target]):
            scores[target] = arrival
            chosen[target] = arc


@kernel
def flow(order: Array, tail: Array, head: Array, shares: Array, amounts: Array) -> None:
    """amounts[head] += shares * amounts[tail], where zero times anything is zero."""
    for arc in order:
        if shares[arc] != 0.0 and amounts[tail[arc]] != 0.0:
            amounts[head[arc]] += shares[arc] * amounts[tail[arc]]


@kernel
def trace_paths(chosen: Array, source: Array, finals: Array, path: Array, splits: Array) -> None:
    """Write the arcs of each graph's best path, start first, and their row splits."""
    splits[0] = end = 0
    for graph in range(len(finals)):
        state = finals[graph]
        while state >= 0 and chosen[state] >= 0:
            path[end] = chosen[state]
            state = source[chosen[state]]
            end += 1
        begin = splits[graph]
        for i in range((end - begin) // 2):
            path[begin + i], path[end - 1 - i] = path[end - 1 - i], path[begin + i]
        splits[graph + 1] = end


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
