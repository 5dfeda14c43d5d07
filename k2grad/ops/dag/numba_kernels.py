"""Sweeps over acyclic graphs.

A sweep visits arcs in `order`, each from its `tail` to its `head`. Reversing the order and
swapping the two ends gives the backward sweep.
"""

import math

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, kernel
from k2grad.runtime.scores import LARGE


@borrowing_kernel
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


@borrowing_kernel
def _sort(
    dest: Array, splits: Array, order: Array, depths: Array, waiting: Array, ready: Array
) -> None:
    count = placed = 0
    for state in range(len(waiting)):
        for arc in range(splits[state], splits[state + 1]):
            waiting[dest[arc]] += dest[arc] != state
    for state in range(len(waiting)):
        if waiting[state] == 0:
            ready[count], count = state, count + 1
    while count:
        state, count = ready[count - 1], count - 1
        for arc in range(splits[state], splits[state + 1]):
            order[placed], placed, head = arc, placed + 1, dest[arc]
            if head != state:
                depths[head] = max(depths[head], depths[state] + 1)
                waiting[head] -= 1
                if waiting[head] == 0:
                    ready[count], count = head, count + 1


def topological_order(dest: Array, arc_splits: Array) -> tuple[Array, Array, Array]:
    """The arcs in topological order, the most arcs on a path to each state, and a mask of the
    states on or behind a cycle. Self-loops do not count.
    """
    depths, waiting, ready = np.zeros((3, len(arc_splits) - 1), np.int32)
    _sort(dest, arc_splits, order := np.empty_like(dest), depths, waiting, ready)
    return order, depths, waiting > 0


@kernel
def log_sweep(
    order: Array, tail: Array, head: Array, weights: Array, scores: Array, shares: Array
) -> None:
    """Extend `scores` from the states where it is 0, and write any arcs' shares of their heads."""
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
    for arc in range(len(shares)):
        if scores[tail[arc]] != -np.inf and weights[arc] != -np.inf:
            shares[arc] = math.exp(scores[tail[arc]] + weights[arc] - scores[head[arc]])


@borrowing_kernel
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


@borrowing_kernel
def flow(order: Array, tail: Array, head: Array, shares: Array, amounts: Array) -> None:
    """amounts[head] += shares * amounts[tail], where zero times anything is zero."""
    for arc in order:
        if shares[arc] != 0.0 and amounts[tail[arc]] != 0.0:
            amounts[head[arc]] += shares[arc] * amounts[tail[arc]]


@borrowing_kernel
def trace_paths(
    chosen: Array, source: Array, finals: Array, arcs: Array, out: tuple[Array, Array, Array, Array]
) -> int:
    """Write the best paths as arcs, two row splits and an arc map. Returns the arcs' count."""
    (values, state_splits, arc_splits, path), end = out, 0
    for graph in range(len(finals)):
        state, begin, first = finals[graph], end, state_splits[graph]
        while state >= 0 and chosen[state] >= 0:
            path[end], state, end = chosen[state], source[chosen[state]], end + 1
        for i in range((end - begin) // 2):
            path[begin + i], path[end - 1 - i] = path[end - 1 - i], path[begin + i]
        for i in range(end - begin):
            new = values[begin + i]
            new[0], new[1], new[2], new[3] = i, i + 1, arcs[path[begin + i], 2], 0
            arc_splits[first + i + 1] = begin + i + 1
        state_splits[graph + 1] = first + end - begin + (end > begin)
        arc_splits[state_splits[graph + 1]] = end
    return end


@borrowing_kernel
def is_large(scores: Array) -> bool:
    """Whether some finite score is too far from 0 to tell the paths that reach it apart."""
    found = False
    for score in scores:
        found |= LARGE < abs(score) < np.inf
    return found
