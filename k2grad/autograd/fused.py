"""Totals of a dense intersection, with no lattice."""

import math

from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.interface import Arcs, Dense
from k2grad.backend.lookup import backend_of
from k2grad.ops.ctc.graphs import ctc_graph_totals
from k2grad.ops.graph.totals import graph_totals, kernels
from k2grad.runtime.checks import Integers, check_floats, spans_of
from k2grad.runtime.devices import move, to_host
from k2grad.runtime.function import untransformed
from k2grad.runtime.k2_types import Fsa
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
    """Graphs and (N, T, C) log-probabilities -> (N,) total scores, with no lattice and no pruning.

    A path takes one arc for each frame, and then a final arc. Its score is the sum of those arcs'
    scores and of the log-probabilities of their labels. Gradients reach both.

    Args:
        graphs: One graph for all rows, or an FsaVec with one for each.
        log_probs: (N, T, C): rows, frames and classes. A graph's labels are these classes.
        lengths: (N,): the frames of each row. By default, all.
        segments: (S, 3), in place of `lengths`. Each has a row, a start and a duration, and gets
            a total of its own.
        log_semiring: True for the log-sum of all paths' scores, and False for the best one's.

    Returns:
        (N,) or (S,) totals in float64, on the device of `log_probs`. With no path, a total is -inf.

    Raises:
        ValueError: A graph has a label past the classes, or the graphs, lengths or segments do not
            fit `log_probs`.
        TypeError: `graphs` is no Fsa, or `log_probs` does not hold floats.

    Examples:
        The gradient is the probability that a frame has each class:

        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> log_probs = torch.full((1, 2, 2), 0.5).log().requires_grad_()
        >>> total = k2grad.intersect_tot_scores(k2.ctc_graph([[1]]), log_probs)
        >>> total.sum().backward()
        >>> [round(p, 3) for p in log_probs.grad[0, 0].tolist()]
        [0.333, 0.667]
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
