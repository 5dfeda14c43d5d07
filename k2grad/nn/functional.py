"""Exact CTC and LF-MMI losses."""

import math

import torch
from torch import Tensor

from k2grad.autograd.fused import fetch_inputs, prepared_totals
from k2grad.autograd.prepared import PreparedGraphs
from k2grad.backend.interface import Fsa
from k2grad.ops.ctc.targets import ctc_arguments
from k2grad.ops.ctc.totals import ctc_reduction, ctc_totals
from k2grad.runtime.checks import (
    Integers,
    as_integers,
    check_floats,
    check_reduction,
    kernel_input,
    spans_of,
)
from k2grad.runtime.versions import eager_on_old_torch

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
    check_floats("log_probs", log_probs)
    if log_probs.dim() not in (2, 3):
        raise ValueError(
            f"log_probs must have shape (T, N, C) or (T, C), but has {tuple(log_probs.shape)}"
        )
    is_batched = log_probs.dim() == 3
    tokens, sizes = as_integers("targets", targets), _flat("target_lengths", target_lengths)
    values = kernel_input(log_probs if is_batched else log_probs[:, None], time_axis=0)
    arguments = ctc_arguments(
        values.shape[1],
        tokens if is_batched or tokens.dim() != 1 else tokens[None],
        _flat("input_lengths", input_lengths),
        sizes,
        blank,
    )
    kind = "sum" if reduction == "none" and not is_batched else reduction
    return ctc_totals(
        values, *arguments, reduction=ctc_reduction(kind, sizes, zero_infinity, values)
    )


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
