"""Totals of a dense intersection, with no lattice."""

import math

from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.interface import Dense, Fsa, check_score_count
from k2grad.backend.lookup import backend_of
from k2grad.ops.checks import check_floats
from k2grad.ops.function import eager, untransformed
from k2grad.ops.fused import Integers, graph_totals, spans_of


@eager
def _lay_out(name: str, graphs: Fsa, num_classes: int) -> PreparedGraphs:
    # Anew at every call: that costs about as much as checking a cached layout would.
    backend = backend_of(name, graphs)
    return untransformed(
        lambda: PreparedGraphs(backend.read_arcs(graphs), graphs.scores, num_classes)
    )


def totals_over(
    name: str, graphs: Fsa | PreparedGraphs, log_probs: Tensor, spans: Tensor, log_semiring: bool
) -> Tensor:
    if not isinstance(graphs, PreparedGraphs):
        graphs = _lay_out(name, graphs, log_probs.shape[2])
    check_score_count(graphs.scores, graphs._num_arcs)
    laid_out = (graphs._layout, graphs._table, graphs._slots)
    return graph_totals(log_probs, graphs.scores, *laid_out, spans, bool(log_semiring))


def intersect_tot_scores(
    graphs: Fsa | PreparedGraphs,
    log_probs: Tensor,
    lengths: Integers | None = None,
    *,
    segments: Integers | None = None,
    log_semiring: bool = True,
) -> Tensor:
    """(N, T, C) -> (N,) float64: the totals of the unpruned intersection; -inf with no path.

    `graphs` is one graph for all rows, or one for each. Gradients reach it and `log_probs`.
    Row i has `lengths[i]` frames, by default all. With `segments` (S, 3), each of them
    (row, start, duration), there is a total for each segment instead.
    """
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    spans = spans_of(log_probs, lengths, segments)
    return totals_over("graphs", graphs, log_probs, spans, log_semiring)


def with_final_scores(totals: Tensor, dense: Dense, segments: Tensor | slice) -> Tensor:
    """Add each segment's score for the final label, which is 0 unless it has been edited."""
    finals = dense.scores[(dense.row_splits[1:] - 1).long()[segments], 0]
    no_path = (totals == -math.inf) | (finals == -math.inf)
    return (totals + finals).masked_fill(no_path, -math.inf)
