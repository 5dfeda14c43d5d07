"""Sweeps over acyclic graphs.

A sweep visits arcs in `order`, each from its `tail` to its `head`. Reversing the order and
swapping the two ends gives the backward sweep.
"""

import math

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import kernel
from k2grad.runtime.scores import LARGE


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
def is_large(scores: Array) -> bool:
    """Whether some finite score is too far from 0 to tell the paths that reach it apart."""
    found = False
    for score in scores:
        found |= LARGE < abs(score) < np.inf
    return found
