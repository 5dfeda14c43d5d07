"""k2.determinize."""

import enum
from functools import partial

import numpy as np
import torch

from k2grad.autograd.attributes import check_determinize_gradient
from k2grad.fallback.algorithms.ragged_maps import derive_sums, ragged_map
from k2grad.fallback.algorithms.wiring import Wiring, assemble
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels import determinize as kernel
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.numba.threads import off_main, stoppably
from k2grad.runtime.versions import eager

# The working memory, in arcs and path ends: this many, and this many more for each input arc.
_BUDGET, _BUDGET_PER_ARC = 20_000_000, 30


class DeterminizeWeightPushingType(enum.IntEnum):
    """How `determinize` spreads a path's score over its arcs. Path totals are the same in all."""

    kTropicalWeightPushing = kernel.TROPICAL_PUSHING
    """Move scores earlier, by the best of the paths that a new state merges."""
    kLogWeightPushing = kernel.LOG_PUSHING
    """Move scores earlier, by the log-sum of the paths that a new state merges."""
    kNoWeightPushing = kernel.NO_PUSHING
    """Give each new arc the sum of the old arcs that it stands for. Only this has a gradient."""

    def __bool__(self) -> bool:
        return True  # as in k2, also for the one whose number is 0

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


_NO_PUSHING = DeterminizeWeightPushingType.kNoWeightPushing


def _with_final_last(ends: Array, labels: Array, num_states: int) -> int:
    """Move the final state to the end, or add one. Returns the number of states."""
    if not (labels == -1).any():
        return num_states + 1
    final, last = ends[labels == -1, 1][0], num_states - 1
    ends[:] = np.where(ends == final, last, ends - (ends > final))
    return num_states


@eager
def determinize(fsa: Fsa, weight_pushing_type: DeterminizeWeightPushingType = _NO_PUSHING) -> Fsa:
    """Build a graph with one path for each label sequence, which has that sequence's best score.

    Label 0 is a label like any other, so call `remove_epsilon` first if it stands for epsilon. Each
    new arc stands for a list of old ones. Float attributes add up over that list, and integer ones,
    such as `aux_labels`, become ragged.

    Args:
        fsa: A single Fsa or an FsaVec.
        weight_pushing_type: Whether to move scores to earlier arcs. By default they are not moved.
            With weight pushing there is no gradient.

    Returns:
        A graph in which no state has two arcs with the same label. It may not be arc-sorted. An
            input that is already arc-sorted and deterministic is returned itself.

    Raises:
        ValueError: If weights are pushed while the scores need a gradient, or if the work passes
            the limit of 20 million arcs and path ends plus 30 for each input arc. A graph with no
            deterministic form does that, as when disambiguation symbols are missing.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fsa = k2.Fsa.from_str('''
        ...     0 1 1 0.5
        ...     0 2 1 1.5
        ...     1 3 -1 0
        ...     2 3 -1 0
        ...     3
        ... ''')
        >>> result = k2.determinize(fsa)
        >>> result.labels.tolist(), result.scores.sum().item()
        ([1, -1], 1.5)
    """
    old, pushing = Wiring(fsa), DeterminizeWeightPushingType(weight_pushing_type).value
    if fsa.properties & fsa_properties.ARC_SORTED_AND_DETERMINISTIC:
        return fsa
    check_determinize_gradient(fsa, pushing != kernel.NO_PUSHING)
    ranked, scores = old.values.copy(), old.scores
    distinct, ranked[:, 3] = np.unique(old.labels, return_inverse=True)
    budget, sizes, parts = _BUDGET + _BUDGET_PER_ARC * len(ranked), np.zeros_like(old.sizes), []
    for graph in np.flatnonzero(old.sizes):
        splits = old.arc_splits[old.state_splits[graph] : old.state_splits[graph + 1] + 1]
        arguments = ranked, scores, splits, len(distinct), pushing, budget
        part = off_main(partial(stoppably, kernel.determinize, *arguments))
        if part.num_states < 0:
            raise ValueError(
                f"determinizing graph {graph} passed the limit of {budget} arcs and path ends; it "
                "may have no deterministic form, as when disambiguation symbols are missing"
            )
        sizes[graph] = _with_final_last(part.arcs[:, :2], part.arcs[:, 2], part.num_states)
        part.arcs[:, :2] += sizes[:graph].sum()
        parts.append(part)
    rows, new_scores, sources = (np.concatenate([part[i] for part in parts]) for i in range(3))
    arcs, order = assemble(rows[:, 0], rows[:, 1], rows[:, 2], splits_of(sizes))
    result = derive_sums(fsa, arcs, ragged_map(rows[:, 3], sources)[torch.from_numpy(order)])
    if pushing != kernel.NO_PUSHING:
        result.scores = torch.from_numpy(new_scores[order]).to(fsa.device, torch.float32)
    return result
