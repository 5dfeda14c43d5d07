"""The losses as torch modules."""

import torch
from torch import Tensor

from k2grad.autograd.prepared import PreparedGraphs, prepare_graphs
from k2grad.nn.functional import ctc_loss, lfmmi_loss, rnnt_loss, tdt_loss
from k2grad.ops.transducer.checks import checked_durations, checked_weight
from k2grad.runtime.checks import Integers, check_reduction
from k2grad.runtime.k2_types import Fsa


class CTCLoss(torch.nn.Module):
    """(T, N, C) log-probabilities and their targets -> the CTC loss, in place of torch.nn.CTCLoss.

    Args:
        blank: The class of the blank.
        reduction: "none", "sum" or "mean". "mean" first divides each loss by its target's length.
        zero_infinity: Whether a row with no path has loss 0, and not +inf.
        fused_log_softmax: Whether the input is logits, to which the loss applies the log-softmax.

    Raises:
        ValueError: The reduction is unknown.

    Examples:
        >>> import torch, k2grad
        >>> criterion = k2grad.nn.CTCLoss(reduction="none")
        >>> log_probs = torch.full((2, 2, 2), 0.5).log()
        >>> losses = criterion(log_probs, torch.tensor([[1, 0], [1, 1]]), [2, 2], [1, 2])
        >>> [round(loss, 4) for loss in losses.tolist()]  # two equal tokens need three frames
        [0.2877, inf]
    """

    fused_log_softmax = False  # for a stored module that has none

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        fused_log_softmax: bool = False,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity
        self.fused_log_softmax = fused_log_softmax

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        """Compute `k2grad.nn.functional.ctc_loss`, which has the details.

        Args:
            log_probs: (T, N, C), or (T, C) for one utterance.
            targets: Padded (N, U), or concatenated.
            input_lengths: (N,): the frames of each row.
            target_lengths: (N,): the tokens of each row.

        Returns:
            (N,) losses with the reduction "none", else one.

        Raises:
            ValueError: A shape, a length or a label does not fit `log_probs`.
            TypeError: `log_probs` does not hold floats, or a length or target is no integer.
        """
        options = (self.blank, self.reduction, self.zero_infinity, self.fused_log_softmax)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)


class LFMMILoss(torch.nn.Module):
    """(N, T, C) log-probabilities and numerators -> the LF-MMI loss against one denominator.

    The module has its own copy of the denominator, which it lays out once.

    Args:
        den_graph: The denominator: one graph.
        den_scale: The weight of the denominator.
        reduction: "none", "sum" or "mean". "mean" divides the sum by the number of frames.
        zero_infinity: Whether a row with no path has loss 0, and not +inf.
        learn_den: Whether the denominator's scores are trained.

    Attributes:
        den_scores: (arcs,): the denominator's scores. A Parameter with `learn_den`, else a buffer.

    Raises:
        ValueError: `den_graph` holds several graphs, or the reduction is unknown.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> criterion = k2grad.nn.LFMMILoss(k2.ctc_topo(2), learn_den=True)
        >>> log_probs = torch.randn(2, 9, 3).log_softmax(-1)
        >>> criterion(log_probs, k2.ctc_graph([[1, 2], [2]]), [9, 6]).backward()
        >>> tuple(criterion.den_scores.grad.shape)
        (12,)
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
        """Compute `k2grad.nn.functional.lfmmi_loss`, which has the details.

        Args:
            log_probs: (N, T, C): rows, frames and classes.
            num_graphs: The numerators: an FsaVec with a graph for each row.
            lengths: (N,): the frames of each row. By default, all.
            segments: (S, 3), in place of `lengths`: a row, start and duration for each numerator.

        Returns:
            A loss for each row or segment with the reduction "none", else one.

        Raises:
            ValueError: A graph has a label past the classes, or the graphs or lengths do not fit
                the rows.
        """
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


class RNNTLoss(torch.nn.Module):
    """(N, T, U + 1, C) logits -> the transducer loss, in place of torchaudio's RNNTLoss.

    Args:
        blank: The class of the blank. A negative one counts from the end.
        clamp: If positive, it bounds each entry of a row's gradient.
        reduction: "none", "sum" or "mean", which is over the rows.
        fused_log_softmax: Whether to apply the log-softmax.
        fastemit_lambda: FastEmit's weight, as in `k2grad.nn.functional.rnnt_loss`.

    Raises:
        ValueError: The reduction is unknown, or `fastemit_lambda` is negative.
    """

    fastemit_lambda = 0.0  # for a stored module that has none

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank, self.clamp, self.reduction = blank, clamp, reduction
        self.fused_log_softmax = fused_log_softmax
        self.fastemit_lambda = checked_weight("fastemit_lambda", fastemit_lambda)

    def forward(
        self, logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        """Compute `k2grad.nn.functional.rnnt_loss`, which has the details.

        Args:
            logits: (N, T, U + 1, C).
            targets: (N, U), padded.
            logit_lengths: (N,): the frames of each row.
            target_lengths: (N,): the tokens of each row.

        Returns:
            (N,) losses with the reduction "none", else one.

        Raises:
            ValueError: A shape, a length or a target does not fit `logits`.
            TypeError: `logits` does not hold floats, or a length or target is no integer.
        """
        options = (self.blank, self.clamp, self.reduction, self.fused_log_softmax)
        given = logits, targets, logit_lengths, target_lengths
        return rnnt_loss(*given, *options, fastemit_lambda=self.fastemit_lambda)


class TDTLoss(torch.nn.Module):
    """(N, T, U + 1, C + D) logits -> the token-and-duration transducer loss.

    Args:
        durations: The D distinct numbers of frames, from 0 up, that the last logits stand for.
        blank: The blank among the C tokens. A negative one counts from their end.
        sigma: What is taken from each token's log-probability.
        fastemit_lambda: FastEmit's weight, as in `k2grad.nn.functional.rnnt_loss`.
        reduction: "none", "sum" or "mean", which is over the rows.

    Raises:
        ValueError: The reduction is unknown, a duration is negative or repeated, or `sigma` or
            `fastemit_lambda` is negative.
        TypeError: A duration is no integer.
    """

    def __init__(
        self,
        durations: Integers,
        *,
        blank: int = -1,
        sigma: float = 0.0,
        fastemit_lambda: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.durations, self.blank, self.reduction = checked_durations(durations), blank, reduction
        self.sigma = checked_weight("sigma", sigma)
        self.fastemit_lambda = checked_weight("fastemit_lambda", fastemit_lambda)

    def forward(
        self, logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        """Compute `k2grad.nn.functional.tdt_loss`, which has the details.

        Args:
            logits: (N, T, U + 1, C + D).
            targets: (N, U), padded.
            logit_lengths: (N,): the frames of each row.
            target_lengths: (N,): the tokens of each row.

        Returns:
            (N,) losses with the reduction "none", else one.

        Raises:
            ValueError: A shape, a length or a target does not fit `logits`.
            TypeError: `logits` does not hold floats, or a length or target is no integer.
        """
        return tdt_loss(
            logits, targets, logit_lengths, target_lengths, self.durations, blank=self.blank,
            sigma=self.sigma, fastemit_lambda=self.fastemit_lambda, reduction=self.reduction,
        )  # fmt: skip
