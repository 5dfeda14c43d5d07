"""k2's CTC loss: exact and with no lattice, or pruned as k2 prunes it."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.dense import as_segments
from k2grad.autograd.fused import fetch_inputs, prepared_totals, with_final_scores
from k2grad.autograd.intersect import MAX_ARCS, MAX_STATES, exact_lattice
from k2grad.autograd.prepared import PreparedGraphs
from k2grad.autograd.requests import exact_search, make_request, paired_segments, read_dense
from k2grad.autograd.scores import log_totals
from k2grad.backend.arcs import graph_of_arcs, row_ids
from k2grad.backend.interface import Arcs, Dense
from k2grad.backend.lookup import backend_of, backend_of_dense
from k2grad.ops.ctc.totals import ctc_reduction
from k2grad.ops.graph.totals import is_worth_fusing
from k2grad.runtime.checks import check_reduction, check_tensor
from k2grad.runtime.devices import move, on_host
from k2grad.runtime.k2_types import DenseFsaVec, Fsa
from k2grad.runtime.offsets import offsets_of, sum_over, without
from k2grad.runtime.scores import LARGE_OFFSET
from k2grad.runtime.versions import eager


def starts_token(graph: Fsa) -> Tensor:
    """Which arcs emit a token for the first time, and so pay the delay penalty."""
    if hasattr(graph, "_is_repeat_token_"):
        starts: Tensor = (graph.labels > 0) & ~graph._is_repeat_token_.bool()
        return starts
    outputs = getattr(graph, "aux_labels", None)
    if not isinstance(outputs, Tensor):
        raise ValueError(
            "delay_penalty needs an Fsa with a tensor of aux_labels or of _is_repeat_token_, "
            "to tell where tokens start"
        )
    labels: Tensor = graph.labels
    return (outputs != 0) & (outputs != -1) & (labels != -1)


def _delayed(
    graphs: PreparedGraphs, starts: Tensor, dense: Dense, delay_penalty: float
) -> tuple[PreparedGraphs, Tensor]:
    """Move the arcs that start a token to a second set of classes, which carry the penalty."""
    log_probs, spans = as_segments(dense)
    arcs, classes = graphs._arcs, log_probs.shape[2]
    values = arcs.values.clone()
    values[:, 2] += starts * classes
    middles = (spans[:, 1] + (spans[:, 2] >> 1))[row_ids(dense.row_splits)]
    penalty = delay_penalty * move(middles - torch.arange(len(middles)), log_probs.device).float()
    widened = torch.cat([log_probs, log_probs + penalty[:, None]], dim=2)
    return PreparedGraphs(arcs._replace(values=values), graphs.scores, 2 * classes), widened


def _without_offsets(graphs: Arcs, dense: Dense) -> tuple[Dense, Tensor | None]:
    """For scores that are added in float32. Also returns what each segment's total then lacks."""
    device, (rows, columns), count = dense.scores.device, dense.scores.shape, graphs.num_graphs
    if not count or columns < 2:
        return dense, None
    if on_host(dense.scores):  # the blank tells, though it has -inf at the end of each segment
        is_huge = abs(dense.scores.detach().numpy()[:, 1]) >= LARGE_OFFSET
        if np.count_nonzero(is_huge) < len(dense.row_splits):
            return dense, None
    is_unused = graphs.values.new_ones(count * columns, dtype=torch.bool)
    is_unused.index_fill_(
        0, graph_of_arcs(graphs).long() * columns + graphs.values[:, 2] + 1, False
    )
    owners = move(row_ids(dense.row_splits, rows) % count, device)
    by_frame = move(is_unused, device).view(count, columns)[:, 1:].index_select(0, owners)
    finals, frames = dense.scores.split([1, columns - 1], 1)
    offsets = offsets_of(frames, by_frame)
    lacking = sum_over(offsets[None], move(as_segments(dense)[1], device))
    return dense._replace(scores=torch.cat([finals, without(frames, offsets)], 1)), lacking


def check_loss_arguments(reduction: str, target_lengths: Tensor | None) -> None:
    check_reduction(reduction)
    if reduction == "mean":
        if target_lengths is None:
            raise ValueError("reduction='mean' needs target_lengths")
        check_tensor("target_lengths", target_lengths)


def _loss_of(
    totals: Tensor, reduction: str, target_lengths: Tensor | None, dense: DenseFsaVec
) -> Tensor:
    if reduction == "mean" and target_lengths is not None:
        if target_lengths.numel() not in (1, len(totals)) or (target_lengths < 0).any():
            raise ValueError(
                f"target_lengths must have a length of 0 or more for each of the {len(totals)} "
                f"segments, but is {target_lengths.tolist()}"
            )
        target_lengths = target_lengths.reshape(-1).expand(len(totals))
    return ctc_reduction(reduction, target_lengths, False, dense.scores).loss(totals)


@eager
def ctc_loss(
    decoding_graph: Fsa | PreparedGraphs,
    dense_fsa_vec: DenseFsaVec,
    output_beam: float = 10,
    delay_penalty: float = 0.0,
    reduction: str = "sum",
    use_double_scores: bool = True,
    target_lengths: Tensor | None = None,
) -> Tensor:
    """S graphs and S segments -> the CTC loss, with the arguments of `k2.ctc_loss`.

    Unlike k2's, it builds no lattice and prunes nothing.

    Args:
        decoding_graph: A graph for each segment, as `ctc_graph` makes them, or one for all.
        dense_fsa_vec: The segments' log-probabilities, in any order.
        output_beam: Has no effect.
        delay_penalty: Above 0, favours the paths that emit their tokens early.
        reduction: "none", "sum" or "mean". "mean" first divides each loss by its target's length,
            where an empty target counts as 1.
        use_double_scores: Has no effect: sums are in float64.
        target_lengths: (S,): the tokens of each segment. Only "mean" needs them.

    Returns:
        (S,) float32 losses with "none", else one. A segment with no path has +inf.

    Raises:
        ValueError: The graphs do not fit the segments or their classes, "mean" has no lengths, or
            a penalty is asked of a graph that has no tensor of `aux_labels`.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> segments = torch.tensor([[0, 0, 2]], dtype=torch.int32)
        >>> dense = k2.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), segments)
        >>> round(k2grad.ctc_loss(k2.ctc_graph([[1]]), dense).item(), 4)
        0.2877
    """
    check_loss_arguments(reduction, target_lengths)
    if isinstance(decoding_graph, PreparedGraphs):
        backend = backend_of_dense("dense_fsa_vec", dense_fsa_vec)
    else:
        backend = backend_of("decoding_graph", decoding_graph)
    dense = read_dense(backend, "dense_fsa_vec", dense_fsa_vec)
    log_probs, spans = as_segments(dense)
    unused = torch.empty(0)
    sizes = target_lengths if reduction == "mean" and target_lengths is not None else unused
    starts = starts_token(cast(Fsa, decoding_graph)) if delay_penalty > 0.0 else unused
    rows = None if delay_penalty > 0.0 else len(spans)
    (sizes, starts), (graphs,) = fetch_inputs(
        log_probs, [sizes, starts], rows, decoding_graph=decoding_graph
    )
    offsets = None
    if delay_penalty > 0.0:
        shifted, offsets = _without_offsets(graphs._arcs, dense)
        graphs, log_probs = _delayed(graphs, starts, shifted, delay_penalty)
    totals = prepared_totals(graphs, log_probs, spans, log_semiring=True)
    totals = totals if offsets is None else totals + offsets
    return _loss_of(with_final_scores(totals, dense, slice(None)), reduction, sizes, dense_fsa_vec)


@eager
def lattice_ctc_loss(
    self: Any,
    decoding_graph: Fsa,
    dense_fsa_vec: DenseFsaVec,
    delay_penalty: float = 0.0,
    target_lengths: Tensor | None = None,
) -> Tensor:
    """S graphs and S segments -> the CTC loss on their pruned lattices: a CtcLoss's forward method.

    Args:
        decoding_graph: A graph for each segment, or one for all.
        dense_fsa_vec: The segments' log-probabilities.
        delay_penalty: Above 0, favours the paths that emit their tokens early.
        target_lengths: (S,): the tokens of each segment. Only the reduction "mean" needs them.

    Returns:
        (S,) float32 losses with the reduction "none", else one.

    Raises:
        ValueError: The graphs do not fit the segments or their classes, or "mean" has no lengths.
    """
    check_loss_arguments(self.reduction, target_lengths)
    frame_name = "_k2grad_frame" if delay_penalty > 0.0 else None
    sizes = target_lengths if self.reduction == "mean" else None
    request = make_request(decoding_graph, dense_fsa_vec, None, frame_name, integers=sizes)
    limits = exact_search(self.output_beam, MAX_STATES, MAX_ARCS)
    segments, dense, offsets = paired_segments(request, None), request.dense, None
    if not request.magnitude or request.magnitude.largest >= LARGE_OFFSET:
        dense, offsets = _without_offsets(request.graphs, dense)
    lattice = exact_lattice(request._replace(dense=dense), segments, limits)
    if frame_name:
        rows = graph_of_arcs(request.backend.read_arcs(lattice))
        middles = (request.dense.row_splits.diff() - 1) >> 1
        lead = move(middles, rows.device)[rows] - getattr(lattice, frame_name)
        lattice.scores = lattice.scores + delay_penalty * lead * starts_token(lattice)
    penalty = max(delay_penalty, 0.0) * len(request.dense.scores)
    totals = log_totals(lattice, self.use_double_scores, request.largest_score + penalty)
    totals = totals if offsets is None else totals + offsets
    return _loss_of(totals, self.reduction, request.integers, dense_fsa_vec)


@eager
def fused_ctc_loss(
    self: Any,
    decoding_graph: Fsa,
    dense_fsa_vec: DenseFsaVec,
    delay_penalty: float = 0.0,
    target_lengths: Tensor | None = None,
) -> Tensor:
    """The same, but exact wherever there are compiled kernels to make that fast."""
    backend_of_dense("dense_fsa_vec", dense_fsa_vec)
    if not is_worth_fusing(dense_fsa_vec.scores.device):
        return lattice_ctc_loss(self, decoding_graph, dense_fsa_vec, delay_penalty, target_lengths)
    options = delay_penalty, self.reduction, self.use_double_scores, target_lengths
    return ctc_loss(decoding_graph, dense_fsa_vec, self.output_beam, *options)
