"""Finds the same graph again, as a denominator is: in each row of a vector, and in each call."""

from collections.abc import Iterable

import torch
from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.arcs import shares_scores
from k2grad.backend.edits import Record
from k2grad.backend.interface import Arcs
from k2grad.runtime.function import needs_autograd
from k2grad.runtime.waits import Question

# Smaller graphs cost little to read whole, and are often of one size without being copies.
MIN_ARCS_EACH = 1 << 12
# The layouts of the last single graphs, such as a denominator, newest first.
_recent: list[Record[PreparedGraphs]] = []
_MAX_RECENT, _MAX_RECENT_ARCS = 2, 1 << 21


def _repeats(values: Tensor, count: int) -> Tensor:
    rows = values.reshape(count, values.numel() // count)
    return (rows.amin(0) == rows.amax(0)).all()


def first_of_copies(
    arcs: Arcs, scores: Tensor, attributes: Iterable[object] = ()
) -> tuple[Arcs, Question[bool]] | None:
    """The first graph, which is not checked, and whether it can stand for them all.

    None where the sizes already say no, or where each copy needs a gradient of its own.
    """
    count = arcs.num_graphs
    if count < 2 or scores.shape[0] < count * MIN_ARCS_EACH or not arcs.has_right_types:
        return None
    values, state_splits, arc_splits = arcs
    (size, odd_arcs), (states, odd_states) = (
        divmod(total, count) for total in (len(values), len(arc_splits) - 1)
    )
    given = list(attributes)
    tensors = [x for x in given if isinstance(x, Tensor) and x.dim() == 1 and not x.is_complex()]
    if odd_arcs or odd_states or states < 1 or len(tensors) < len(given):
        return None
    if any(map(needs_autograd, (scores, *tensors))):
        return None
    tensors += [values, state_splits.diff(), arc_splits.diff()]
    if not shares_scores(values, scores):
        tensors.append(scores)
    first = Arcs(values[:size], state_splits[:2], arc_splits[: states + 1])
    return first, Question(bool, torch.stack([_repeats(x, count) for x in tensors]).all())


def laid_out_once(
    arcs: Arcs, scores: Tensor, num_classes: int, by_numba: bool = False
) -> PreparedGraphs:
    """Graphs on the host for one call, with the layouts of a recent call on the same graph."""
    if arcs.num_graphs != 1 or len(arcs.values) > _MAX_RECENT_ARCS:
        return PreparedGraphs(arcs, scores, num_classes, by_numba)
    recent = list(_recent)
    same = (x for x in recent if x.kept._slots == num_classes and x.describes(arcs).answer)
    if (found := next(same, None)) is None:
        graphs = PreparedGraphs(arcs, torch.empty(0), num_classes, by_numba)
        found = Record(graphs._arcs, graphs)
    _recent[:] = [found, *(x for x in recent if x is not found)][:_MAX_RECENT]
    return found.kept.with_scores(scores)
