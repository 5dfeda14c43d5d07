"""k2's ctc_loss, exact and with no lattice."""

import torch
from torch import Tensor

from k2grad.autograd.dense import as_segments
from k2grad.autograd.fused import totals_over
from k2grad.autograd.intersect import read_dense
from k2grad.autograd.prepared import PreparedGraphs, check_arcs
from k2grad.backend.arcs import row_ids
from k2grad.backend.interface import Dense, DenseFsaVec, Fsa
from k2grad.backend.lookup import backend_of, backend_of_dense
from k2grad.ops.checks import check_reduction, check_tensor
from k2grad.ops.function import eager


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


def _delayed(graph: Fsa, dense: Dense, delay_penalty: float) -> tuple[PreparedGraphs, Tensor]:
    """Move the arcs that start a token to a second set of classes, which carry the penalty."""
    starts = starts_token(graph)
    log_probs, spans = as_segments(dense)
    arcs, classes = backend_of("decoding_graph", graph).read_arcs(graph), log_probs.shape[2]
    check_arcs(arcs, classes)
    values = arcs.values.clone()
    values[:, 2] += starts * classes
    middles = (spans[:, 1] + (spans[:, 2] >> 1))[row_ids(dense.row_splits)]
    penalty = delay_penalty * (middles - torch.arange(len(middles))).to(log_probs)
    widened = torch.cat([log_probs, log_probs + penalty[:, None]], dim=2)
    return PreparedGraphs(arcs._replace(values=values), graph.scores), widened


def check_loss_arguments(reduction: str, target_lengths: Tensor | None) -> None:
    check_reduction(reduction)
    if reduction == "mean":
        if target_lengths is None:
            raise ValueError("reduction='mean' needs target_lengths")
        check_tensor("target_lengths", target_lengths)


def reduce_losses(losses: Tensor, reduction: str, target_lengths: Tensor | None) -> Tensor:
    if reduction == "mean" and target_lengths is not None:
        if target_lengths.numel() not in (1, len(losses)) or (target_lengths < 0).any():
            raise ValueError(
                f"target_lengths must have a length of 0 or more for each of the {len(losses)} "
                f"segments, but is {target_lengths.tolist()}"
            )
        losses = (losses / target_lengths.reshape(-1).to(losses).clamp(min=1)).mean()
    return (losses.sum() if reduction == "sum" else losses).float()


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
    """The negated totals of the graphs over the segments, in float32.

    Nothing is pruned and sums are in float64, so `output_beam` and `use_double_scores` have no
    effect. A positive `delay_penalty` favours paths that emit their tokens early. "mean" divides
    each loss by its target's length, where an empty target counts as 1.
    """
    check_loss_arguments(reduction, target_lengths)
    if isinstance(decoding_graph, PreparedGraphs):
        backend = backend_of_dense("dense_fsa_vec", dense_fsa_vec)
    else:
        backend = backend_of("decoding_graph", decoding_graph)
    dense = read_dense(backend, "dense_fsa_vec", dense_fsa_vec)
    log_probs, spans = as_segments(dense)
    if delay_penalty > 0.0:
        decoding_graph, log_probs = _delayed(decoding_graph, dense, delay_penalty)
    totals = totals_over("decoding_graph", decoding_graph, log_probs, spans, log_semiring=True)
    return reduce_losses(-totals, reduction, target_lengths)
