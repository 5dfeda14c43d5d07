"""Epsilon removal, in the tropical semiring: of parallel epsilon paths, the best one stays."""

from typing import NamedTuple

import numpy as np
import torch

from k2grad.fallback.algorithms.ragged_maps import derive_sums, ragged_map
from k2grad.fallback.algorithms.unary import add_epsilon_self_loops
from k2grad.fallback.algorithms.wiring import Wiring, arc_limit, assemble, expand, label_order
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels.connect import reachable
from k2grad.fallback.kernels.epsilons import best_epsilon_paths
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.numba.threads import off_main, stoppably
from k2grad.runtime.versions import eager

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


def _too_long() -> ValueError:
    return ValueError(f"the epsilon paths have over {MAX_EPSILON_PATH_ARCS} arcs, the limit")


def _matches(old: Wiring, states: Array, wanted: Array) -> tuple[Array, Array]:
    """Every pair (i, j) with wanted[i] == states[j], ordered by i and then j."""
    splits = splits_of(np.bincount(states, minlength=old.num_states))
    sizes, limit = splits[wanted + 1] - splits[wanted], arc_limit(len(old.arcs))
    if sizes.sum() > limit:
        raise ValueError(
            f"the result would have over {limit} arcs, the limit for an input of {len(old.arcs)}"
        )
    rows, positions = expand(sizes)
    return rows, np.argsort(states, kind="stable")[splits[wanted][rows] + positions]


def _best_paths(old: Wiring, starts: Array, ends: Array) -> _Paths:
    """Between the states of two masks."""
    epsilons = np.flatnonzero(old.labels == 0)
    backward = old.dest[epsilons], old.source[epsilons]
    leads_to_end = reachable(*backward, np.flatnonzero(ends).astype(np.int32), old.num_states)
    epsilons = epsilons[leads_to_end[old.dest[epsilons]]]
    splits = splits_of(np.bincount(old.source[epsilons], minlength=old.num_states))
    graph = splits, old.dest[epsilons], old.scores[epsilons]
    arguments = np.flatnonzero(starts), ends, *graph, MAX_EPSILON_PATH_ARCS
    rows, arcs, fault = off_main(lambda: stoppably(best_epsilon_paths, *arguments))
    if fault == -2:
        raise _too_long()
    if fault >= 0:
        number = np.searchsorted(old.state_splits, fault, "right") - 1
        raise ValueError(
            f"graph {number} has an epsilon cycle with a positive score, so no best path"
        )
    return _Paths(rows[:, 0], rows[:, 1], ragged_map(rows[:, 2], epsilons.astype(np.int32)[arcs]))


def _follow(old: Wiring, labelled: Array, paths: _Paths, chosen: Array) -> _Joined:
    """Each chosen path with each labelled arc after it."""
    path, index = _matches(old, old.source[labelled], paths.end[chosen])
    path, arc = chosen[path], labelled[index]
    return _Joined(paths.start[path], old.dest[arc], path, arc, np.full(len(arc), -1))


def _join_acyclic(old: Wiring, labelled: Array, kept: Array) -> tuple[_Paths, _Joined]:
    paths = _best_paths(old, kept, np.bincount(old.source[labelled], minlength=len(kept)) > 0)
    return paths, _follow(old, labelled, paths, np.arange(len(paths.start)))


def _join_cyclic(old: Wiring, labelled: Array, kept: Array) -> tuple[_Paths, _Joined]:
    """A path joins the arcs before it or those after it, whichever are fewer."""
    kept[old.source[labelled]] = True
    paths = _best_paths(old, kept, kept)
    useful = paths.start != paths.end
    leaving, entering = (
        np.bincount(x[labelled], minlength=old.num_states) for x in (old.source, old.dest)
    )
    forward = np.isin(paths.start, old.starts) | (leaving[paths.end] < entering[paths.start])
    nothing = np.full(len(labelled), -1)
    plain = _Joined(old.source[labelled], old.dest[labelled], nothing, labelled, nothing)
    followed = _follow(old, labelled, paths, np.flatnonzero(useful & forward))
    both = _Joined(*map(np.concatenate, zip(plain, followed, strict=True)))
    backward = np.flatnonzero(useful & ~forward)
    path, arc = _matches(old, both.dest, paths.start[backward])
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
    lengths = np.append(np.diff(paths.arcs.shape.row_splits(1).numpy()), 0)
    if lengths[new.before].sum() + lengths[new.after].sum() > MAX_EPSILON_PATH_ARCS:
        raise _too_long()
    if add_loops:
        states = np.setdiff1d(np.flatnonzero(kept), old.finals)
        loops = (states, states, *np.full((3, len(states)), -1))
        new = _Joined(*map(np.concatenate, zip(loops, new, strict=True)))
    numbers, state_splits = old.renumbering(kept)
    labels = np.append(old.labels, 0)[new.arc]
    arcs, order = assemble(numbers[new.source], numbers[new.dest], labels, state_splits)
    before, after = (paths.arcs[torch.from_numpy(x[order])] for x in (new.before, new.after))
    middle = new.arc[order]
    arc_map = ragged.cat([before, ragged_map(middle >= 0, middle[middle >= 0]), after], axis=1)
    return derive_sums(fsa, arcs, arc_map, remove_filler)


@eager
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
    result = _remove(fsa, remove_filler=True, add_loops=False)
    outputs = getattr(result, "aux_labels", None)
    if isinstance(outputs, RaggedTensor):
        result.aux_labels = outputs.remove_values_eq(0)
    return result


@eager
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
    if fsa.properties & fsa_properties.EPSILON_FREE:
        looped: Fsa = add_epsilon_self_loops(fsa)
        return looped
    return _remove(fsa, remove_filler, add_loops=True)


remove_epsilon_iterative_tropical = remove_epsilon
"""An older name for `remove_epsilon`."""
