"""Totals of a dense intersection, with no lattice."""

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from k2grad.autograd.copies import first_of_copies, laid_out_once
from k2grad.autograd.prepared import PreparedGraphs, sizes_of
from k2grad.backend.arcs import rescored, shares_scores
from k2grad.backend.checks import check_splits
from k2grad.backend.interface import Arcs, Dense
from k2grad.backend.lookup import backend_of
from k2grad.ops.ctc.graphs import ctc_graph_totals, recognise
from k2grad.ops.ctc.totals import graph_target_totals
from k2grad.ops.graph.totals import graph_totals, kernels
from k2grad.runtime.checks import Integers, check_floats, kernel_input, spans_of
from k2grad.runtime.devices import move, to_host
from k2grad.runtime.function import needs_autograd, untransformed
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import eager, eager_on_old_torch, is_transformed
from k2grad.runtime.waits import Question, ask


class CtcTargets(NamedTuple):
    """CTC graphs with no scores, as their targets: one for each row."""

    tokens: Tensor
    lengths: Tensor


Fetched: TypeAlias = PreparedGraphs | CtcTargets


def _as_targets(arcs: Arcs, num_classes: int) -> CtcTargets | None:
    if not arcs.has_right_types:
        return None
    values, *splits = (part.contiguous().numpy() for part in arcs)
    check_splits(values, *splits)
    targets = recognise(values, sizes_of(*splits), any_scores=False)
    if targets is None or targets.tokens.max(initial=0) >= num_classes:
        return None
    return CtcTargets(torch.from_numpy(targets.tokens), torch.from_numpy(targets.lengths))


class _Fetch:
    """What the kernels of a GPU need of one Fsa.

    Of copies, only the first is fetched. Graphs that only look like copies cost a second wait.
    """

    def __init__(self, arcs: Arcs, scores: Tensor, rows: int | None, by_triton: bool) -> None:
        self._arcs, self._scores, self._are_copies = arcs, scores, None
        self._may_be_ctc = False
        if arcs.num_graphs == rows:
            if copies := first_of_copies(arcs, scores):
                arcs, self._are_copies = copies
            elif by_triton and not needs_autograd(scores):
                self._may_be_ctc = True
                arcs = arcs if shares_scores(arcs.values, scores) else rescored(arcs, scores)
        self._fetched = Question(Arcs, *arcs)
        self.questions = filter(None, [self._fetched, self._are_copies])

    def graphs(self, num_classes: int) -> Fetched:
        arcs, scores = self._fetched.answer, self._scores
        if self._may_be_ctc and (found := _as_targets(arcs, num_classes)):
            return found
        if self._are_copies and self._are_copies.answer:
            scores = scores[: len(arcs.values)]
        elif self._are_copies:
            arcs = self._arcs
        return laid_out_once(arcs, scores, num_classes)


@eager
def _read_graphs(
    log_probs: Tensor, integers: list[Tensor], rows: int | None, graphs: dict[str, Fsa]
) -> tuple[list[Tensor], dict[str, Fetched]]:
    backends = {name: backend_of(name, fsa) for name, fsa in graphs.items()}
    num_classes, chosen = log_probs.shape[2], kernels.name(log_probs.device)
    # torch.func may hide the memory of integers and scores, so then the integers wait their turn.
    is_hidden = is_transformed()
    along, prepare = ([], PreparedGraphs) if is_hidden else (integers, laid_out_once)

    def read_whole() -> tuple[list[Tensor], dict[str, Fetched]]:
        parts = [part for name, fsa in graphs.items() for part in backends[name].read_arcs(fsa)]
        parts, options = to_host(*parts, *along), (num_classes, chosen == "numba")
        return parts[3 * len(graphs) :], {
            name: prepare(Arcs(*parts[3 * i : 3 * i + 3]), fsa.scores, *options)
            for i, (name, fsa) in enumerate(graphs.items())
        }

    # Numba's kernels find copies and CTC graphs themselves, and there is nothing to fetch.
    if chosen == "numba" or is_hidden:
        fetched, prepared = untransformed(read_whole)
        return fetched or [tensor.cpu() for tensor in integers], prepared
    fetches = {
        name: _Fetch(backends[name].read_arcs(fsa), fsa.scores, rows, chosen == "triton")
        for name, fsa in graphs.items()
    }
    others = Question(lambda *parts: list(parts), *integers)
    ask(*(question for each in fetches.values() for question in each.questions), others)
    return others.answer, {name: each.graphs(num_classes) for name, each in fetches.items()}


def fetch_inputs(
    log_probs: Tensor, integers: list[Tensor], rows: int | None, **graphs: Fsa | PreparedGraphs
) -> tuple[list[Tensor], list[Any]]:
    """Some integers and the named graphs, on the host after one wait for the device.

    With no `rows`, the graphs are prepared ones with all their arcs. Otherwise that many graphs
    may come back in a shorter form, which is good only for `prepared_totals` in the log semiring.
    """
    plain = {name: fsa for name, fsa in graphs.items() if not isinstance(fsa, PreparedGraphs)}
    if not plain:
        return [tensor.cpu() for tensor in integers], list(graphs.values())
    integers, prepared = _read_graphs(log_probs, integers, rows, plain)
    return integers, list({**graphs, **prepared}.values())


def prepared_totals(
    graphs: Fetched, log_probs: Tensor, spans: Tensor, log_semiring: bool
) -> Tensor:
    if isinstance(graphs, CtcTargets):
        by_time = kernel_input(log_probs).transpose(0, 1)
        return graph_target_totals(by_time, graphs.tokens, spans, graphs.lengths, 0)
    arguments = graphs._scores, graphs._arcs.values, graphs._sizes, graphs._slots
    values, _, arc_splits = graphs._arcs
    is_sparse = 2 * values.shape[0] < 5 * arc_splits.shape[0]  # as CTC's graphs are
    operation = ctc_graph_totals if is_sparse else graph_totals
    return operation(log_probs, *arguments, spans, bool(log_semiring))


def totals_over(
    name: str, graphs: Fsa | PreparedGraphs, log_probs: Tensor, spans: Tensor, log_semiring: bool
) -> Tensor:
    rows = spans.shape[0] if log_semiring else None
    (spans,), (prepared,) = fetch_inputs(log_probs, [spans], rows, **{name: graphs})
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
