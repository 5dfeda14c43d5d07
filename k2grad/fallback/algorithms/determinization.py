"""k2.determinize."""

import enum
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from k2grad.autograd.attributes import check_determinize_gradient
from k2grad.backend.arcs import MAX_INT32
from k2grad.fallback.algorithms.ragged_maps import chosen_lists, derive_sums
from k2grad.fallback.algorithms.wiring import Wiring, assemble
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.kernels import determinize as kernel
from k2grad.fallback.kernels.growing import run_growing
from k2grad.runtime.arrays import Array, splits_of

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


def _determinized(old: Wiring, pushing: int) -> Iterator[tuple[Array, Array, Array, int]]:
    """For each graph, the kernel's three results and the number of states."""
    ranks = old.labels + 1
    if ranks.max() > 4 * len(ranks):
        ranks = np.unique(ranks, return_inverse=True)[1].astype(np.int32)
    group_of, index_of = (np.full(n, -1, np.int32) for n in (ranks.max() + 1, old.num_states))
    budget, scores, first = _BUDGET + _BUDGET_PER_ARC * len(ranks), old.scores, 0

    def check(wanted: Array) -> None:
        used = wanted[3] + counters[kernel.ARCS] + counters[kernel.SOURCES]
        if used + counters[kernel.STEPS] // 8 > min(budget, MAX_INT32):
            raise ValueError(
                f"determinizing graph {graph} passed the limit of {budget} arcs and path ends; it "
                "may have no deterministic form, as when disambiguation symbols are missing"
            )

    for graph in range(old.num_graphs):
        splits = old.arc_splits[old.state_splits[graph] : old.state_splits[graph + 1] + 1]
        buffers, counters = kernel.first_buffers()
        if len(splits) == 1:
            yield buffers[0][:0], buffers[1][:0], buffers[2][:0], 0
            continue
        arguments = (old.values, ranks, splits, group_of), scores, index_of, pushing, counters
        run_growing(partial(kernel.determinize, *arguments), buffers, check)
        count, size = counters[kernel.ARCS], counters.item(kernel.STATES)
        rows = buffers[0][:count]
        finals = rows[rows[:, 2] == -1, 1]  # that state moves to the end, or else one is added
        numbers = np.arange(first, first + size, dtype=np.int32)
        if len(finals):
            numbers[finals[0] :] -= 1
            numbers[finals[0]] = first + size - 1
        rows[:, 0], rows[:, 1] = numbers[rows[:, 0]], numbers[rows[:, 1]]
        first += (size := size + (not len(finals)))
        yield rows, buffers[1][:count], buffers[2][: counters[kernel.SOURCES]], size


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
    old = Wiring(fsa, label_limit=MAX_INT32)
    pushing = int(DeterminizeWeightPushingType(weight_pushing_type))
    if old.properties & fsa_properties.ARC_SORTED_AND_DETERMINISTIC:
        return fsa
    check_determinize_gradient(fsa, pushing != kernel.NO_PUSHING)
    *parts, sizes = zip(*_determinized(old, pushing), strict=True)
    rows, new_scores, sources = (np.concatenate(parts.pop(0)) for _ in range(3))
    arcs, order = assemble(rows[:, 0], rows[:, 1], rows[:, 2], splits_of(sizes))
    result = derive_sums(fsa, arcs, chosen_lists(rows[:, 3], sources, order[:, None]))
    if pushing != kernel.NO_PUSHING:
        result.scores = torch.from_numpy(new_scores[order]).to(fsa.device)
    return result
