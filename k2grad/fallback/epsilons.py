"""Epsilon removal, in the tropical semiring: of parallel epsilon paths, the best one stays."""

from typing import NamedTuple

import numpy as np
import torch

from k2grad.fallback import fsa_properties, ragged
from k2grad.fallback.algorithms import add_epsilon_self_loops
from k2grad.fallback.fsa import Fsa
from k2grad.fallback.ragged import RaggedTensor
from k2grad.fallback.ragged_maps import derive_sums, ragged_map
from k2grad.fallback.wiring import Wiring, assemble, label_order, matches, splits_of
from k2grad.kernels.cpu.epsilons import best_epsilon_paths
from k2grad.kernels.cpu.jit import Array
from k2grad.ops.function import eager

MAX_EPSILON_PATH_ARCS = 2**28


class _Paths(NamedTuple):
    start: Array
    end: Array
    arcs: RaggedTensor


class _Joined(NamedTuple):
    """New arcs, each a labelled arc between two epsilon paths, where -1 is none."""

    source: Array
    dest: Array
    before: Array
    arc: Array
    after: Array


def _best_paths(old: Wiring, starts: Array) -> _Paths:
    epsilons = np.flatnonzero(old.labels == 0)
    splits = splits_of(np.bincount(old.source[epsilons], minlength=old.num_states))
    rows, arcs, fault = best_epsilon_paths(
        starts, splits, old.dest[epsilons], old.scores[epsilons], MAX_EPSILON_PATH_ARCS
    )
    if fault == -2:
        raise ValueError(f"the epsilon paths have over {MAX_EPSILON_PATH_ARCS} arcs, the limit")
    if fault >= 0:
        graph = np.searchsorted(old.state_splits, fault, "right") - 1
        raise ValueError(
            f"graph {graph} has an epsilon cycle with a positive score, so no best path"
        )
    return _Paths(rows[:, 0], rows[:, 1], ragged_map(rows[:, 2], epsilons[arcs]))


def _follow(old: Wiring, labelled: Array, paths: _Paths, chosen: Array) -> _Joined:
    """Each chosen path with each labelled arc after it."""
    path, place = matches(old.source[labelled], paths.end[chosen], old.num_states)
    path, arc = chosen[path], labelled[place]
    return _Joined(paths.start[path], old.dest[arc], path, arc, np.full(len(arc), -1))


def _join_acyclic(old: Wiring, labelled: Array, kept: Array) -> tuple[_Paths, _Joined]:
    paths = _best_paths(old, np.flatnonzero(kept))
    return paths, _follow(old, labelled, paths, np.arange(len(paths.start)))


def _join_cyclic(old: Wiring, labelled: Array, kept: Array) -> tuple[_Paths, _Joined]:
    """A path joins the arcs before it or those after it, whichever are fewer."""
    kept[old.source[labelled]] = True
    paths = _best_paths(old, np.flatnonzero(kept))
    useful = kept[paths.end] & (paths.start != paths.end)
    leaving, entering = (
        np.bincount(x[labelled], minlength=old.num_states) for x in (old.source, old.dest)
    )
    forward = np.isin(paths.start, old.starts) | (leaving[paths.end] < entering[paths.start])
    nothing = np.full(len(labelled), -1)
    plain = _Joined(old.source[labelled], old.dest[labelled], nothing, labelled, nothing)
    followed = _follow(old, labelled, paths, np.flatnonzero(useful & forward))
    both = _Joined(*map(np.concatenate, zip(plain, followed, strict=True)))
    backward = np.flatnonzero(useful & ~forward)
    path, arc = matches(both.dest, paths.start[backward], old.num_states)
    preceded = _Joined(
        both.source[arc], paths.end[backward[path]], both.before[arc], both.arc[arc], backward[path]
    )
    joined = _Joined(*map(np.concatenate, zip(followed, preceded, plain, strict=True)))
    order = label_order(joined.source, joined.dest, old.labels[joined.arc])
    return paths, _Joined(*(column[order] for column in joined))


def _remove(fsa: Fsa, remove_filler: bool, add_loops: bool) -> Fsa:
    old = Wiring(fsa)
    labelled, kept = np.flatnonzero(old.labels != 0), np.zeros(old.num_states, bool)
    kept[old.dest[labelled]] = kept[old.starts] = kept[old.finals] = True
    # k2 has two methods, which keep different states.
    is_acyclic = fsa.properties & fsa_properties.TOPSORTED_AND_ACYCLIC
    paths, new = (_join_acyclic if is_acyclic else _join_cyclic)(old, labelled, kept)
    if add_loops:
        states = np.setdiff1d(np.flatnonzero(kept), old.finals)
        loops = (states, states, *np.full((3, len(states)), -1))
        new = _Joined(*map(np.concatenate, zip(loops, new, strict=True)))
    numbers, state_splits = old.renumbering(kept)
    labels = np.r_[old.labels, 0][new.arc]
    arcs, order = assemble(numbers[new.source], numbers[new.dest], labels, state_splits)
    before, after = (paths.arcs[torch.from_numpy(x[order])] for x in (new.before, new.after))
    middle = new.arc[order]
    arc_map = ragged.cat([before, ragged_map(middle >= 0, middle[middle >= 0]), after], axis=1)
    return derive_sums(fsa, arcs, arc_map, remove_filler)


@eager
def remove_epsilon(fsa: Fsa) -> Fsa:
    """A graph with no label 0, in which each label sequence has the same best score."""
    result = _remove(fsa, remove_filler=True, add_loops=False)
    outputs = getattr(result, "aux_labels", None)
    if isinstance(outputs, RaggedTensor):
        result.aux_labels = outputs.remove_values_eq(0)
    return result


@eager
def remove_epsilon_and_add_self_loops(fsa: Fsa, remove_filler: bool = True) -> Fsa:
    if fsa.properties & fsa_properties.EPSILON_FREE:
        looped: Fsa = add_epsilon_self_loops(fsa)
        return looped
    return _remove(fsa, remove_filler, add_loops=True)
