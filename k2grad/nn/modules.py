"""The losses as torch modules."""

import torch
from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs, prepare_graphs
from k2grad.backend.interface import Fsa
from k2grad.nn.functional import ctc_loss, lfmmi_loss
from k2grad.runtime.checks import Integers, check_reduction


class CTCLoss(torch.nn.Module):
    """torch.nn.CTCLoss, on `k2grad.nn.functional.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)


class LFMMILoss(torch.nn.Module):
    """`k2grad.nn.functional.lfmmi_loss` with its own copy of the denominator, laid out once.

    `den_scores` holds the denominator's scores: a Parameter with `learn_den`, else a buffer.
    """

    den_scores: Tensor

    def __init__(
        self,
        den_graph: Fsa | PreparedGraphs,
        *,
        den_scale: float = 1.0,
        reduction: str = "sum",
        zero_infinity: bool = False,
        learn_den: bool = False,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        graph = prepare_graphs(den_graph)
        if len(graph) != 1:
            raise ValueError(f"den_graph must be one graph, but holds {len(graph)}")
        scores = graph.scores.detach().clone(memory_format=torch.contiguous_format)
        self._den_graph = graph.with_scores(scores)
        if learn_den:
            self.den_scores = torch.nn.Parameter(scores)
        else:
            self.register_buffer("den_scores", scores)
        self.den_scale, self.reduction, self.zero_infinity = den_scale, reduction, zero_infinity

    def forward(
        self,
        log_probs: Tensor,
        num_graphs: Fsa | PreparedGraphs,
        lengths: Integers | None = None,
        *,
        segments: Integers | None = None,
    ) -> Tensor:
        return lfmmi_loss(
            log_probs,
            num_graphs,
            self._den_graph.with_scores(self.den_scores),
            lengths,
            segments=segments,
            den_scale=self.den_scale,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
        )
