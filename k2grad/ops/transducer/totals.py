"""From a loss's checked arguments to the loss, and to occupancies in k2's layout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer import bands, checks
from k2grad.ops.transducer.bands import Bands
from k2grad.ops.transducer.inputs import Logits, Smoothed
from k2grad.ops.transducer.lattice import Options, eager_triton
from k2grad.ops.transducer.operations import lattice_totals
from k2grad.runtime.checks import check_reduction
from k2grad.runtime.function import Tensors
from k2grad.runtime.fused import Reduction
from k2grad.runtime.scores import LOWEST


def checked_options(
    rnnt_type: str,
    delay_penalty: float,
    reduction: str,
    with_occupancies: bool = False,
    sigma: float = 0.0,
) -> Options:
    checks.check_rnnt_type(rnnt_type)
    check_reduction(reduction)
    penalty = float(delay_penalty) if delay_penalty > 0.0 else 0.0
    return Options(
        rnnt_type, penalty, reduction, bool(with_occupancies), checks.checked_weight("sigma", sigma)
    )


def constrained(emit: Tensor, blank: Tensor) -> Tensor:
    """Emit arcs that also pay for the blank of the position that they reach, in their own frame."""
    following = pad(blank[:, :, 1:], (0, 1), value=-math.inf)
    # -inf absorbs NaN, as in the sweeps.
    return (emit + following).masked_fill((emit < LOWEST) | (following < LOWEST), -math.inf)


def by_position(band: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous (B, R, T) copy."""
    return band.transpose(1, 2).to(dtype, copy=True, memory_format=torch.contiguous_format)


def of_bands(found: Bands, options: Options) -> Tensors:
    """The loss, and then px and py if the options ask for them."""
    emit, blank, starts, boundary, symbols, dtype, durations = found
    if options.rnnt_type == "constrained":
        emit = constrained(emit, blank)
    if options.delay_penalty:
        middles = (boundary[:, 3:].to(emit.dtype) - 1) / 2
        earliness = middles - torch.arange(emit.shape[1], device=emit.device)
        gains = (options.delay_penalty * earliness)[:, :, None]
        emit = emit + (gains[..., None] if durations else gains)
    if options.sigma:
        emit, blank = emit - options.sigma, blank - options.sigma
    is_regular, reduction = options.rnnt_type == "regular", Reduction(options.reduction, dtype)
    lattice = emit, blank, starts, boundary, symbols, is_regular, dtype == torch.float64, durations
    if not options.with_occupancies:
        return [lattice_totals(*lattice, reduction=reduction)]
    totals, emit, blank = lattice_totals.with_gradients(*lattice)
    px = by_position(emit[:, :, :-1], dtype)
    return reduction.loss(totals), pad(px, (0, 1)) if is_regular else px, by_position(blank, dtype)


def by_steps(given: Logits | Smoothed, options: Options) -> Tensors:
    found = bands.of_logits(given) if isinstance(given, Logits) else bands.of_pairs(given)
    return of_bands(found, options)


def loss(given: Logits | Smoothed, options: Options) -> Tensors:
    """As `of_bands`. On a GPU, the usual options take all the steps in one Function."""
    if isinstance(given, Logits):
        part, is_usual = "logits loss", not given.use_hat and given.clamp <= 0
        durations = len(given.durations)
    else:
        scales = given.lm_only_scale, given.am_only_scale
        part, is_usual = (
            "smoothed loss" if given.am_only_scale else "pairs loss",
            min(scales) >= 0 and sum(scales) < 1,
        )
        durations = 0
    if is_usual and (triton_kernels := eager_triton(part, *given.scores, durations=durations)):
        found: Tensors = triton_kernels.fused_loss(given, options, by_steps)
        return found
    return by_steps(given, options)
