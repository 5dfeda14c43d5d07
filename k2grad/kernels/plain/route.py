"""The plain torch sweeps, behind the interface."""

from torch import Tensor

from k2grad.kernels.interface import Array, Pass, Request, Targets, Topology
from k2grad.kernels.plain.graph_sweeps import PlainPass


def sum_ctc(request: Request, targets: Targets) -> Pass:
    return PlainPass.of_targets(request, targets, log_semiring=True).sums()


def sum_graphs(request: Request, graphs: Topology, scores: Tensor, log_semiring: bool) -> Pass:
    return PlainPass(request, graphs, scores, log_semiring).sums()


def weighted_counts(
    request: Request, graph: Topology, scores: Tensor, log_semiring: bool, weights: Tensor
) -> Tensor:
    return PlainPass.weighted_counts(request, graph, scores, log_semiring, weights)


def align(log_probs: Tensor, segments: Array, targets: Targets) -> tuple[Tensor, Tensor]:
    request = Request(log_probs, segments, 0, 0, posteriors=False, counts=False)
    return PlainPass.of_targets(request, targets, log_semiring=False).best_labels()


def spread(
    posteriors: Tensor, weights: Tensor, columns: Tensor, segments: Tensor, like: Tensor
) -> None:
    return None
