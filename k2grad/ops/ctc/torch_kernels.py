"""The torch kernels: those of any graph, on the targets' graphs."""

from k2grad.ops.ctc.graphs import as_graphs, without_counts
from k2grad.ops.ctc.targets import CtcSums, Targets
from k2grad.ops.graph.torch_kernels import TorchPass
from k2grad.runtime.frames import Request, spread_by_torch
from k2grad.runtime.function import Tensors

spread = spread_by_torch


def sums(request: Request, targets: Targets) -> CtcSums:
    return without_counts(TorchPass(as_graphs(request, targets)).sums())


def align(request: Request, targets: Targets) -> Tensors:
    return TorchPass(as_graphs(request, targets, log_semiring=False)).best_labels()
