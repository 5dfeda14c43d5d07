"""The Triton kernels, behind the interface. Second derivatives take the plain torch sweeps."""

import torch
from torch import Tensor

from k2grad.kernels.cuda import ctc_sweeps
from k2grad.kernels.cuda import spread as spreading
from k2grad.kernels.cuda.graph_sweeps import TritonPass
from k2grad.kernels.interface import Array, Pass, Request, Targets, Topology
from k2grad.kernels.plain import route as plain


def sum_ctc(request: Request, targets: Targets) -> Pass:
    if request.direction is not None:
        return plain.sum_ctc(request, targets)
    if ctc_sweeps.fits(targets):
        return ctc_sweeps.sum_ctc(request, targets)
    return TritonPass.of_targets(request, targets, log_semiring=True).sums()


def sum_graphs(request: Request, graphs: Topology, scores: Tensor, log_semiring: bool) -> Pass:
    if request.direction is not None:
        return plain.sum_graphs(request, graphs, scores, log_semiring)
    return TritonPass(request, graphs, scores, log_semiring).sums()


def weighted_counts(
    request: Request, graph: Topology, scores: Tensor, log_semiring: bool, weights: Tensor
) -> Tensor:
    return TritonPass.weighted_counts(request, graph, scores, log_semiring, weights)


def align(log_probs: Tensor, segments: Array, targets: Targets) -> tuple[Tensor, Tensor]:
    run = ctc_sweeps.align if len(segments) else plain.align
    return run(log_probs, segments, targets)


def spread(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> Tensor | None:
    if torch.are_deterministic_algorithms_enabled():
        return None  # where segments overlap, the kernel's sums have no fixed order
    return spreading.spread(posteriors, weights, columns, segments, like)
