"""Exact CTC and LF-MMI losses."""

import math

import torch
from torch import Tensor

from k2grad.autograd.fused import fetch_inputs, prepared_totals
from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.interface import Fsa
from k2grad.kernels.transfer import move
from k2grad.ops.checks import as_integers, check_floats, check_reduction
from k2grad.ops.function import eager_on_old_torch, is_compiling
from k2grad.ops.fused import Integers, ctc_totals, spans_of
from k2grad.ops.gpu_ctc import gpu_ctc_loss, has_gpu_shortcut
from k2grad.ops.short_ctc import short_ctc_loss

__all__ = ["ctc_loss", "lfmmi_loss"]


def _in_loss_dtype(loss: Tensor, log_probs: Tensor) -> Tensor:
    # A half type would round a loss to three digits, and float16 would overflow.
    return loss if log_probs.dtype == torch.float64 else loss.float()


def _flat(name: str, lengths: Integers) -> Tensor:
    values = as_integers(name, lengths)
    return values if values.dim() == 1 else values.reshape(-1)


@eager_on_old_torch
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """torch.nn.functional.ctc_loss: (T, N, C) or (T, C), and padded or concatenated targets.

    The values are torch's. The gradient is the true one for `log_probs`, which equals torch's
    once it has passed through a log_softmax. A row with no path has loss +inf and gradient 0.
    """
    check_reduction(reduction)
    options = (blank, reduction, zero_infinity)
    if is_compiling():
        return _ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
    loss = short_ctc_loss(
        _ctc_loss, log_probs, targets, input_lengths, target_lengths, blank, reduction
    )
    if loss is not None:
        return loss
    if has_gpu_shortcut(log_probs):
        frames = _flat("input_lengths", input_lengths)
        sizes = _flat("target_lengths", target_lengths)
        return gpu_ctc_loss(_ctc_loss, log_probs, targets, frames, sizes, *options)
    return _ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int,
    reduction: str,
    zero_infinity: bool = False,
) -> Tensor:
    check_floats("log_probs", log_probs)
    if log_probs.dim() not in (2, 3):
        raise ValueError(
            f"log_probs must have shape (T, N, C) or (T, C), but has {tuple(log_probs.shape)}"
        )
    is_batched = log_probs.dim() == 3
    tokens, sizes = as_integers("targets", targets), _flat("target_lengths", target_lengths)
    totals = ctc_totals(
        log_probs.transpose(0, 1) if is_batched else log_probs[None],
        tokens if is_batched or tokens.dim() != 1 else tokens[None],
        _flat("input_lengths", input_lengths),
        sizes,
        blank,
    )
    if zero_infinity:
        totals = totals.masked_fill(totals == -math.inf, 0.0)
    if reduction == "mean":
        loss = (totals / move(sizes.long().clamp(min=1).neg(), totals.device)).mean()
    else:
        loss = -totals if reduction == "none" and is_batched else -totals.sum()
    return _in_loss_dtype(loss, log_probs)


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
    """(N, T, C), a numerator for each row, and one denominator -> den_scale * den - num.

    Where either graph has no path, a row's loss is +inf (0 with `zero_infinity`) and its
    gradient is 0. "mean" divides the sum by the number of frames. `lengths` and `segments` are
    those of `intersect_tot_scores`.
    """
    check_reduction(reduction)
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    spans = spans_of(log_probs, lengths, segments)
    # Widened here, so that the two gradients cancel before they are rounded.
    widened = log_probs if log_probs.dtype == torch.float64 else log_probs.float()
    (spans,), graphs = fetch_inputs(widened, [spans], num_graphs=num_graphs, den_graph=den_graph)
    # The denominator first: a GPU sweeps it while the host lays out the numerators.
    den, num = (prepared_totals(g, widened, spans, log_semiring=True) for g in reversed(graphs))
    no_path = (num == -math.inf) | (den == -math.inf)
    losses = den_scale * den.masked_fill(no_path, 0.0) - num
    losses = losses.masked_fill(no_path, 0.0 if zero_infinity else math.inf)
    if reduction == "none":
        return _in_loss_dtype(losses, log_probs)
    loss = losses.sum()
    if reduction == "mean":
        loss = loss / (spans if spans.dim() == 1 else spans[:, 2]).sum().clamp(min=1)
    return _in_loss_dtype(loss, log_probs)
