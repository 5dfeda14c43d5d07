"""Exact CTC, LF-MMI and transducer losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.fused import fetch_inputs, prepared_totals
from k2grad.autograd.prepared import PreparedGraphs, unused_classes
from k2grad.ops.ctc import loss as ctc
from k2grad.ops.ctc.compact import compact_targets
from k2grad.ops.ctc.graphs import rehearsals
from k2grad.ops.ctc.targets import ctc_arguments, ctc_input
from k2grad.ops.transducer import inputs, joint, totals
from k2grad.ops.transducer.checks import Names, boundary_from_lengths, checked_durations
from k2grad.ops.transducer.operations import picked_scores
from k2grad.runtime import ahead
from k2grad.runtime.checks import (
    Integers,
    as_integers,
    check_floats,
    check_limits,
    check_reduction,
    kernel_input,
    spans_of,
)
from k2grad.runtime.devices import move, on_host
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.offsets import offsets_of, sum_over, without
from k2grad.runtime.scores import LARGE
from k2grad.runtime.versions import eager_on_old_torch, is_compiling, is_transformed

__all__ = ["ctc_loss", "joint_rnnt_loss", "lfmmi_loss", "rnnt_loss", "tdt_loss"]

_NAMES = Names("targets", "target_lengths", "logit_lengths")


def _in_loss_dtype(loss: Tensor, log_probs: Tensor) -> Tensor:
    # A half type would round a loss to three digits, and float16 would overflow.
    return loss if log_probs.dtype == torch.float64 else loss.float()


def _flat(name: str, lengths: Integers) -> Tensor:
    values = lengths if isinstance(lengths, Tensor) else as_integers(name, lengths)
    return values if values.dim() == 1 else values.reshape(-1)


def _own_log_probs(logits: Tensor, arguments: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """(T, N, C) logits -> the same problem on the log-probabilities of each row's own classes."""
    frames, rows, classes = logits.shape
    check_limits(frames, classes)
    columns, labels, *renamed = compact_targets(
        *arguments, [rows, frames, classes], is_compiling(), logits.device
    )
    picks = columns[:, None].expand(-1, frames, -1)
    given = logits.transpose(0, 1).unsqueeze(2), labels.unsqueeze(2), picks
    if logits.is_contiguous():  # the kernels are fastest in the order of memory
        (scores,) = picked_scores(*(x.transpose(0, 1) for x in given), arguments[3])
        return scores.squeeze(2), (*renamed, 0)
    return picked_scores(*given, arguments[3])[0].squeeze(2).transpose(0, 1), (*renamed, 0)


@eager_on_old_torch
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    fused_log_softmax: bool = False,
) -> Tensor:
    """(T, N, C) log-probabilities and their targets -> the CTC loss, with torch's values.

    The gradient is the true one for `log_probs`. It equals torch's once it has passed through a
    `log_softmax`. A row with no path has loss +inf and gradient 0.

    Args:
        log_probs: (T, N, C): frames, rows and classes. (T, C) is one utterance.
        targets: Integers, padded to (N, U) or concatenated in 1-D. They hold no blank.
        input_lengths: (N,): the frames of each row.
        target_lengths: (N,): the tokens of each row.
        blank: The class of the blank.
        reduction: "none", "sum" or "mean". "mean" first divides each loss by its target's length,
            where an empty target counts as 1.
        zero_infinity: Whether a row with no path has loss 0.
        fused_log_softmax: Whether `log_probs` holds logits, to which the loss applies the
            log-softmax. With many classes that is faster, and it keeps no copy of the logits, so
            do not edit them before backward.

    Returns:
        (N,) losses with "none", else one. They are float64 for float64 input, else float32.

    Raises:
        ValueError: A shape, a length or a label does not fit `log_probs`.
        TypeError: `log_probs` does not hold floats, or a length or target is no integer.

    Examples:
        Of the four paths over two frames, three spell the token 1:

        >>> import torch, k2grad
        >>> log_probs = torch.full((2, 1, 2), 0.5).log()
        >>> loss = k2grad.nn.functional.ctc_loss(log_probs, torch.tensor([[1]]), [2], [1])
        >>> round(loss.neg().exp().item(), 4)
        0.75
    """
    check_reduction(reduction)
    check_floats("log_probs", log_probs)
    if (rank := log_probs.dim()) == 2:
        tokens = as_integers("targets", targets)
        log_probs, targets = log_probs[:, None], tokens[None] if tokens.dim() == 1 else tokens
        reduction = "sum" if reduction == "none" else reduction
    elif rank != 3:
        raise ValueError(
            f"log_probs must have shape (T, N, C) or (T, C), but has {tuple(log_probs.shape)}"
        )
    lengths = _flat("input_lengths", input_lengths), _flat("target_lengths", target_lengths)
    arguments = ctc_arguments(log_probs.shape[1], targets, *lengths, blank)
    if fused_log_softmax:
        log_probs, arguments = _own_log_probs(log_probs, arguments)
    loss = ctc.loss(ctc_input(log_probs, 0, arguments), arguments, reduction, bool(zero_infinity))
    # A certain model's probabilities can round to a sum above 1.
    return loss - loss.detach().clamp(max=0.0) if fused_log_softmax else loss


@eager_on_old_torch
def lfmmi_loss(
    log_probs: Tensor,
    num_graphs: Fsa | PreparedGraphs,
    den_graph: Fsa | PreparedGraphs,
    lengths: Integers | None = None,
    *,
    segments: Integers | None = None,
    den_scale: float = 1.0,
    reduction: str = "sum",
    zero_infinity: bool = False,
) -> Tensor:
    """(N, T, C) log-probabilities and two sets of graphs -> the LF-MMI loss, with no pruning.

    A row's loss is `den_scale * den - num`, where `den` and `num` are its totals on the two graphs.
    Where either has no path, the loss is +inf and the gradient is 0. Gradients also reach the
    graphs' scores, if those require them.

    Args:
        log_probs: (N, T, C): rows, frames and classes. A graph's labels are these classes.
        num_graphs: The numerators: an FsaVec with a graph for each row.
        den_graph: The denominator, which all rows share. `prepare_graphs` lays it out only once.
        lengths: (N,): the frames of each row. By default, all.
        segments: (S, 3), in place of `lengths`: a row, a start and a duration for each numerator.
        den_scale: The weight of the denominator.
        reduction: "none", "sum" or "mean". "mean" divides the sum by the number of frames.
        zero_infinity: Whether a row with no path has loss 0.

    Returns:
        A loss for each row or segment with "none", else one. They are float64 for float64 input,
            else float32.

    Raises:
        ValueError: A graph has a label past the classes, or the graphs or lengths do not fit the
            rows.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> log_probs = torch.full((1, 2, 2), 0.5).log()
        >>> loss = k2grad.nn.functional.lfmmi_loss(log_probs, k2.ctc_graph([[1]]), k2.ctc_topo(1))
        >>> round(loss.neg().exp().item(), 4)
        0.75
    """
    check_reduction(reduction)
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    spans = spans_of(log_probs, lengths, segments)
    # Widened here, so that the two gradients cancel before they are rounded.
    widened = kernel_input(log_probs)
    (spans,), graphs = fetch_inputs(
        widened, [spans], spans.shape[0], num_graphs=num_graphs, den_graph=den_graph
    )

    def totals_of(values: Tensor) -> list[Tensor]:
        # The denominator first: a GPU sweeps it while the host lays out the numerators.
        return [prepared_totals(each, values, spans, log_semiring=True) for each in graphs[::-1]]

    # Huge totals would round their difference. Only a plain call on the host can see if they are.
    offsets, can_look = None, on_host(widened) and not (is_compiling() or is_transformed())
    if can_look:
        with ahead.expecting(lambda: rehearsals(widened.dtype)):  # most numerators are CTC's
            den, num = totals_of(widened)
    if not can_look or any(LARGE < abs(total) < math.inf for total in den.tolist()):
        offsets = offsets_of(widened, unused_classes(graphs, widened) if can_look else None)
        den, num = totals_of(without(widened, offsets))
    no_path = (num == -math.inf) | (den == -math.inf)
    losses = den_scale * den.masked_fill(no_path, 0.0) - num
    if offsets is not None and den_scale != 1:
        losses = losses + (den_scale - 1) * sum_over(offsets, move(spans, offsets.device))
    losses = losses.masked_fill(no_path, 0.0 if zero_infinity else math.inf)
    if reduction == "none":
        return _in_loss_dtype(losses, log_probs)
    loss = losses.sum()
    if reduction == "mean":
        loss = loss / (spans if spans.dim() == 1 else spans[:, 2]).sum().clamp(min=1)
    return _in_loss_dtype(loss, log_probs)


@eager_on_old_torch
def rnnt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """A joiner's (N, T, U + 1, C) logits -> the transducer loss, with torchaudio's arguments.

    It keeps no copy of the logits, so do not edit them before backward. A row with no path has loss
    +inf and gradient 0.

    Args:
        logits: (N, T, U + 1, C): rows, frames, tokens so far, and classes.
        targets: (N, U) integers, with anything as padding. They hold no blank.
        logit_lengths: (N,): the frames of each row.
        target_lengths: (N,): the tokens of each row.
        blank: The class of the blank. A negative one counts from the end.
        clamp: If positive, it bounds each entry of a row's gradient, before the incoming gradient
            scales that. There is then no second derivative.
        reduction: "none", "sum" or "mean", which is over the rows.
        fused_log_softmax: Whether to apply the log-softmax. If not, `logits` are log-probabilities.
        fastemit_lambda: FastEmit (Yu et al., 2021) multiplies the gradient of each token's
            log-probability by 1 + this, so that a streaming model learns to emit early. The loss
            stays the same, so its gradient is then not its derivative, and has no second one.

    Returns:
        (N,) losses with "none", else one. They are float64 for float64 input, else float32.

    Raises:
        ValueError: A shape, a length or a target does not fit `logits`.
        TypeError: `logits` does not hold floats, or a length or target is no integer.

    Examples:
        >>> import torch, k2grad
        >>> loss = k2grad.nn.functional.rnnt_loss(torch.zeros(1, 2, 2, 2), [[0]], [2], [1])
        >>> round(loss.neg().exp().item(), 4)
        0.25
    """
    check_floats("logits", logits, 4, "(N, T, U + 1, C)")
    boundary = boundary_from_lengths(_NAMES, target_lengths, logit_lengths, logits)
    options = totals.checked_options("regular", 0.0, reduction)
    given = inputs.of_logits(
        logits,
        targets,
        blank,
        boundary,
        normalize=fused_log_softmax,
        clamp=clamp,
        names=_NAMES,
        fastemit_lambda=fastemit_lambda,
    )
    return totals.loss(given, options)[0]


@eager_on_old_torch
def tdt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    durations: Integers,
    *,
    blank: int = -1,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """A joiner's (N, T, U + 1, C + D) logits -> the token-and-duration transducer (TDT) loss.

    As in Xu et al., 2023, each cell (t, u) has one log-softmax over its C tokens and another over
    its D durations, and an arc's score is the sum of the two. For a duration d, the next target
    leads to (t + d, u + 1) if t + d < T, and the blank to (t + d, u) if d > 0. A path ends with a
    blank that lands exactly on (T, U). A row with no path has loss +inf and gradient 0.

    It keeps no copy of the logits, so do not edit them before backward.

    Args:
        logits: (N, T, U + 1, C + D): rows, frames, tokens so far, and tokens then durations.
        targets: (N, U) integers, with anything as padding. They hold no blank.
        logit_lengths: (N,): the frames of each row.
        target_lengths: (N,): the tokens of each row.
        durations: The D distinct numbers of frames, from 0 up, that the last logits stand for.
        blank: The blank among the C tokens. A negative one counts from their end.
        sigma: What is taken from each token's log-probability, the blank's too. It favours paths
            of few arcs, and so long durations.
        fastemit_lambda: As in `rnnt_loss`. It leaves the gradient of the durations alone.
        reduction: "none", "sum" or "mean", which is over the rows.

    Returns:
        (N,) losses with "none", else one. They are float64 for float64 input, else float32.

    Raises:
        ValueError: A shape, a length or a target does not fit `logits`, a duration is negative or
            repeated, or `sigma` or `fastemit_lambda` is negative.
        TypeError: `logits` does not hold floats, or a length, target or duration is no integer.

    Examples:
        Two frames of silence take one blank of duration 2, or two of duration 1:

        >>> import torch, k2grad
        >>> logits, targets = torch.zeros(1, 2, 1, 2 + 2), torch.zeros(1, 0, dtype=torch.int64)
        >>> loss = k2grad.nn.functional.tdt_loss(logits, targets, [2], [0], durations=[1, 2])
        >>> round(loss.neg().exp().item(), 4)
        0.3125
    """
    check_floats("logits", logits, 4, "(N, T, U + 1, C + D)")
    boundary = boundary_from_lengths(_NAMES, target_lengths, logit_lengths, logits)
    options = totals.checked_options("regular", 0.0, reduction, sigma=sigma)
    given = inputs.of_logits(
        logits, targets, blank, boundary,
        names=_NAMES, durations=checked_durations(durations), fastemit_lambda=fastemit_lambda,
    )  # fmt: skip
    return totals.loss(given, options)[0]


@eager_on_old_torch
def joint_rnnt_loss(
    encoder_out: Tensor,
    decoder_out: Tensor,
    joiner: Callable[[Tensor, Tensor], Tensor],
    targets: Integers,
    input_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int,
    durations: Integers | None = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    rnnt_type: str = "regular",
    reduction: str = "mean",
    piece_cells: int | None = None,
) -> Tensor:
    """(N, T, E), (N, U + 1, D) and any joiner -> the exact transducer loss, in little memory.

    It equals `rnnt_loss` of `joiner(encoder_out[:, :, None], decoder_out[:, None])`, but never
    holds all those logits. The joiner runs on pieces that leave out the padding, and again in
    backward, with the same autocast state, and the same random numbers from torch and `random`.

    Args:
        encoder_out: (N, T, E).
        decoder_out: (N, U + 1, D).
        joiner: Takes (n, t, 1, E) and (n, 1, u, D), and returns (n, t, u, C) logits. Those of one
            frame and position must not depend on the others, so batch norm must be in eval mode.
        targets: (N, U) integers, with anything as padding. They hold no blank.
        input_lengths: (N,): the frames of each row.
        target_lengths: (N,): the tokens of each row.
        blank: The class of the blank. A negative one counts from the end.
        durations: With these, the joiner returns C + D logits, and the loss is `tdt_loss`.
        sigma: As in `tdt_loss`. It needs `durations`.
        fastemit_lambda: As in `rnnt_loss`.
        delay_penalty: As in `k2grad.rnnt_loss`.
        rnnt_type: As in `k2grad.rnnt_loss`. With `durations` it must be "regular".
        reduction: "none", "sum" or "mean", which is over the rows.
        piece_cells: The most that `n * t * u` may be. By default 2,048 on a CPU, else 32,768.

    Returns:
        (N,) losses with "none", else one. They are float64 for float64 logits, else float32.

    Raises:
        ValueError: A shape, a length or a target does not fit, or the joiner returns another shape
            or has a batch norm in training mode.
        RuntimeError: In backward, if the joiner has changed.

    Examples:
        >>> import torch, k2grad
        >>> layer = torch.nn.Linear(8, 5)
        >>> encoded, decoded = torch.randn(2, 30, 8), torch.randn(2, 3, 8)
        >>> joiner = lambda x, y: layer((x + y).tanh())
        >>> loss = k2grad.nn.functional.joint_rnnt_loss(
        ...     encoded, decoded, joiner, [[1, 2], [4, 0]], [30, 9], [2, 1], blank=0
        ... )
        >>> loss.backward()
        >>> layer.weight.grad.shape
        torch.Size([5, 8])
    """
    options = totals.checked_options(rnnt_type, delay_penalty, reduction, sigma=sigma)
    if durations is None and sigma:
        raise ValueError("sigma belongs to the TDT loss, so it needs durations")
    if durations is not None and rnnt_type != "regular":
        raise ValueError(f"with durations, rnnt_type must be 'regular', not {rnnt_type!r}")
    steps = [] if durations is None else checked_durations(durations)
    lengths = target_lengths, input_lengths
    found = joint.of_joiner(
        encoder_out,
        decoder_out,
        joiner,
        targets,
        lengths,
        blank,
        piece_cells,
        steps,
        fastemit_lambda,
    )
    return totals.of_bands(found, options)[0]
