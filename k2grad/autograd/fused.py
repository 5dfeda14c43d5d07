"""Totals of a dense intersection, with no lattice."""

import math

from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.interface import Arcs, Dense, Fsa
from k2grad.backend.lookup import backend_of
from k2grad.ops.ctc.graphs import ctc_graph_totals
from k2grad.ops.graph.totals import graph_totals, kernels
from k2grad.runtime.checks import Integers, check_floats, spans_of
from k2grad.runtime.devices import move, to_host
from k2grad.runtime.function import untransformed
from k2grad.runtime.versions import eager, eager_on_old_torch, is_transformed


@eager
def _read_graphs(
    log_probs: Tensor, integers: list[Tensor], graphs: dict[str, Fsa]
) -> tuple[list[Tensor], dict[str, PreparedGraphs]]:
    # Anew at every call: that costs about as much as checking a cached layout would.
    backends = {name: backend_of(name, fsa) for name, fsa in graphs.items()}
    options = log_probs.shape[2], kernels.name(log_probs.device) == "numba"
    # torch.func may hide the integers' memory, so then they wait their turn.
    along = [] if is_transformed() else integers

    def read() -> tuple[list[Tensor], dict[str, PreparedGraphs]]:
        parts = [part for name, fsa in graphs.items() for part in backends[name].read_arcs(fsa)]
        parts = to_host(*parts, *along)
        return parts[3 * len(graphs) :], {
            name: PreparedGraphs(Arcs(*parts[3 * i : 3 * i + 3]), fsa.scores, *options)
            for i, (name, fsa) in enumerate(graphs.items())
        }

    fetched, prepared = untransformed(read)
    return fetched or [tensor.cpu() for tensor in integers], prepared


def fetch_inputs(
    log_probs: Tensor, integers: list[Tensor], **graphs: Fsa | PreparedGraphs
) -> tuple[list[Tensor], list[PreparedGraphs]]:
    """Some integers and the named graphs, on the host after one wait for the device."""
    plain = {name: fsa for name, fsa in graphs.items() if not isinstance(fsa, PreparedGraphs)}
    if not plain:
        return [tensor.cpu() for tensor in integers], list(graphs.values())
    integers, prepared = _read_graphs(log_probs, integers, plain)
    return integers, list({**graphs, **prepared}.values())


def prepared_totals(
    graphs: PreparedGraphs, log_probs: Tensor, spans: Tensor, log_semiring: bool
) -> Tensor:
    arguments = graphs._scores, graphs._arcs.values, graphs._sizes, graphs._slots
    operation = ctc_graph_totals if graphs._is_ctc else graph_totals
    return operation(log_probs, *arguments, spans, bool(log_semiring))


def totals_over(
    name: str, graphs: Fsa | PreparedGraphs, log_probs: Tensor, spans: Tensor, log_semiring: bool
) -> Tensor:
    (spans,), (prepared,) = fetch_inputs(log_probs, [spans], **{name: graphs})
    return prepared_totals(prepared, log_probs, spans, log_semiring)


@eager_on_old_torch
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
    last_rows = (dense.row_splits[1:] - 1).long()[segments]
    finals = dense.scores[move(last_rows, dense.scores.device), 0]
    no_path = (totals == -math.inf) | (finals == -math.inf)
    return (totals + finals).masked_fill(no_path, -math.inf)
