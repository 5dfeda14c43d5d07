"""Epsilon removal, in the tropical semiring: of parallel epsilon paths, the best one stays."""

from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from k2grad.backend.arcs import MAX_INT32, array_splits
from k2grad.backend.interface import HostArcs
from k2grad.fallback.algorithms.ragged_maps import chosen_lists, derive_sums
from k2grad.fallback.algorithms.unary import add_epsilon_self_loops
from k2grad.fallback.algorithms.wiring import (
    Columns,
    arc_limit,
    assemble,
    copied,
    label_order,
)
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels import epsilons as kernel
from k2grad.fallback.kernels.arcs import ADD_LOOPS, NO_EDIT
from k2grad.fallback.kernels.growing import FIRST_ROWS, run_growing
from k2grad.fallback.kernels.paths import reachable
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.arrays import Array, ranges_of, splits_of
from k2grad.runtime.numba.threads import run_one, stoppably

MAX_EPSILON_PATH_ARCS = 2**28


# A new arc is a labelled arc between two epsilon paths, where -1 is none. These are its columns.
_SOURCE, _DEST, _BEFORE, _ARC, _AFTER = range(5)


class _Paths(NamedTuple):
    start: Array
    end: Array
    length: Array
    arcs: Array  # of all the paths in turn


def _check_length(count: int) -> None:
    if count > MAX_EPSILON_PATH_ARCS:
        raise ValueError(f"the epsilon paths have over {MAX_EPSILON_PATH_ARCS} arcs, the limit")


def _table(*columns: Array | int) -> Array:
    table = np.empty((len(np.asarray(columns[_ARC])), len(columns)), np.int32)
    for i, column in enumerate(columns):
        table[:, i] = column
    return table


def _pairs(old: Columns, counts: Array, wanted: Array) -> tuple[Array, Array]:
    """Items are grouped by state, with these counts. Each index i with each item of wanted[i]."""
    sizes, limit = counts[wanted], arc_limit(len(old.values))
    if sizes.sum() > limit:
        raise ValueError(
            f"the result would have over {limit} arcs, the limit for an input of {len(old.values)}"
        )
    return np.arange(len(sizes)).repeat(sizes), ranges_of(sizes, counts.cumsum()[wanted] - sizes)


def _best_paths(old: Columns, starts: Array, ends: Array) -> _Paths:
    """Between the states of two masks."""
    epsilons = old.arcs[old.labels == 0]
    source, dest = old.source[epsilons], old.dest[epsilons]
    leads_to_end = reachable(dest, source, ends.nonzero()[0].astype(np.int32), old.num_states)
    epsilons = epsilons[leads_to_end[dest]]
    splits = splits_of(np.bincount(old.source[epsilons], minlength=old.num_states))
    graph = splits, old.dest[epsilons], old.scores[epsilons]
    scratch, counters = np.zeros((7, old.num_states), np.int64), np.zeros(5, np.int64)
    best, limit = np.empty(old.num_states), MAX_EPSILON_PATH_ARCS
    arguments = starts.nonzero()[0], ends, graph, best, scratch, limit, counters
    buffers = [np.empty((FIRST_ROWS, 3), np.int32), np.empty(FIRST_ROWS, np.int32)]
    search = partial(cast(Any, stoppably), kernel.best_epsilon_paths, *arguments)
    worst = len(epsilons) ** 2
    run_one(run_growing, search, buffers, lambda wanted: _check_length(wanted[1]), work=worst)
    rows, arcs = buffers[0][: counters[kernel.PATHS]], buffers[1][: counters[kernel.ARCS]]
    if counters[kernel.FAULT]:
        number = old.state_splits.searchsorted(counters[kernel.FAULT] - 1, "right") - 1
        raise ValueError(
            f"graph {number} has an epsilon cycle with a positive score, so no best path"
        )
    return _Paths(rows[:, 0], rows[:, 1], rows[:, 2], epsilons[arcs])


def _follow(old: Columns, labelled: Array, leaving: Array, paths: _Paths, chosen: Array) -> Array:
    """Each chosen path with each labelled arc after it."""
    path, index = _pairs(old, leaving, paths.end[chosen])
    path, arc = chosen[path], labelled[index]
    return _table(paths.start[path], old.dest[arc], path, arc, -1)


def _join_cyclic(
    old: Columns, labelled: Array, leaving: Array, kept: Array
) -> tuple[_Paths, Array]:
    """A path joins the arcs before it or those after it, whichever are fewer."""
    has_epsilons = old.arc_splits[1:] - old.arc_splits[:-1] > leaving
    paths = _best_paths(old, kept & has_epsilons, kept)
    useful, dests = paths.start != paths.end, old.dest[labelled]
    entering = np.bincount(dests, minlength=old.num_states)
    entering[old.starts] = MAX_INT32  # a path from the start has no arc before it
    forward = leaving[paths.end] < entering[paths.start]
    followed = _follow(old, labelled, leaving, paths, (useful & forward).nonzero()[0])
    plain, backward = _table(old.source[labelled], dests, -1, labelled, -1), useful & ~forward
    is_start = np.bincount(paths.start[backward], minlength=old.num_states) > 0
    before = np.concatenate([each[is_start[each[:, _DEST]]] for each in (plain, followed)])
    counts = np.bincount(before[:, _DEST], minlength=old.num_states)
    path, index = _pairs(old, counts, paths.start[backward])
    preceded = before[before[:, _DEST].argsort(kind="stable")[index]]
    path = backward.nonzero()[0][path]
    preceded[:, _DEST], preceded[:, _AFTER] = paths.end[path], path
    return paths, np.concatenate([followed, preceded, plain])


def _new_arcs(old: Columns, add_loops: bool) -> tuple[HostArcs, RaggedTensor]:
    labelled, kept = old.arcs[old.labels != 0], np.zeros(old.num_states, bool)
    kept[old.dest[labelled]] = kept[old.starts] = kept[old.finals] = True
    leaving = np.bincount(old.source[labelled], minlength=old.num_states)
    # k2 has two methods, which keep different states.
    if is_acyclic := old.properties & fsa_properties.TOPSORTED_AND_ACYCLIC:
        paths = _best_paths(old, kept, leaving > 0)
        new = _follow(old, labelled, leaving, paths, np.arange(len(paths.start)))
    else:
        kept |= leaving > 0
        paths, new = _join_cyclic(old, labelled, leaving, kept)
    lengths = np.concatenate([paths.length, np.ones(len(old.values), np.int32), [0]])
    _check_length(lengths[new[:, [_BEFORE, _AFTER]]].sum())
    numbers, labels = array_splits(kept), old.labels[new[:, _ARC]]
    arcs, order = assemble(
        numbers[new[:, _SOURCE]], numbers[new[:, _DEST]], labels, numbers[old.state_splits]
    )
    new[:, _ARC] += len(paths.length)  # each old arc is a list of its own, after the paths
    lists = new[:, _BEFORE:].take(order, 0)
    if add_loops or not is_acyclic:
        order = np.arange(len(lists), dtype=np.int32) if is_acyclic else label_order(*arcs[::2])
        arcs, order = copied(arcs, order, ADD_LOOPS if add_loops else NO_EDIT)
        lists = np.concatenate([lists, [[-1] * 3]], dtype=np.int32).take(order, 0)
    return arcs, chosen_lists(lengths, np.concatenate([paths.arcs, old.arcs]), lists)


def remove_epsilon(fsa: Fsa) -> Fsa:
    """Remove the arcs with label 0, so that each label sequence keeps its best score.

    Of parallel epsilon paths only the best one stays, so totals in the log semiring can fall. Each
    new arc stands for a run of old ones. Their scores and float attributes add up. Integer
    attributes, such as `aux_labels`, become ragged, without their fillers and the final arcs' -1.

    Args:
        fsa: A single Fsa or an FsaVec. It can be cyclic.

    Returns:
        A graph with no label 0. It may have states that are on no path, which `connect` removes.

    Raises:
        ValueError: If an epsilon cycle has a positive score, if the result would have more arcs
            than 30 million plus 20 for each input arc, or if the epsilon paths have over 2^28 arcs
            in all.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fst = k2.Fsa.from_str('''
        ...     0 1 0 7 0.5
        ...     1 2 1 8 1
        ...     2 3 -1 -1 0
        ...     3
        ... ''', acceptor=False)
        >>> result = k2.remove_epsilon(fst)
        >>> result.labels.tolist(), result.scores.tolist(), result.aux_labels.tolist()
        ([1, -1], [1.5, 0.0], [[7, 8], []])
    """
    result = derive_sums(fsa, *_new_arcs(Columns(fsa, label_limit=MAX_INT32), add_loops=False))
    if isinstance(
        fsa._tensor_attr.get("aux_labels"), RaggedTensor
    ):  # plain ones have lost their 0s
        result.aux_labels = result._tensor_attr["aux_labels"].remove_values_eq(0)
    return result


def remove_epsilon_and_add_self_loops(fsa: Fsa, remove_filler: bool = True) -> Fsa:
    """Remove the epsilon arcs, and then give every state but the final one an epsilon self-loop.

    Args:
        fsa: A single Fsa or an FsaVec.
        remove_filler: Whether to drop fillers, and the final arcs' -1, from the integer attributes
            that become ragged.

    Returns:
        A graph whose only epsilon arcs are the loops. Attributes change as in `remove_epsilon`,
            unless `fsa` had no epsilons, in which case they stay plain.

    Raises:
        ValueError: As in `remove_epsilon`.
    """
    old = Columns(fsa, label_limit=MAX_INT32)
    if old.properties & fsa_properties.EPSILON_FREE:
        looped: Fsa = add_epsilon_self_loops(fsa)
        return looped
    return derive_sums(fsa, *_new_arcs(old, add_loops=True), remove_filler)


remove_epsilon_iterative_tropical = remove_epsilon
"""An older name for `remove_epsilon`."""
