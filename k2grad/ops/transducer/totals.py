"""From a loss's checked arguments to the loss, and to occupancies in k2's layout."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer import bands, checks
from k2grad.ops.transducer.bands import Bands
from k2grad.ops.transducer.inputs import Logits, Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Options, eager_kernels, eager_triton
from k2grad.ops.transducer.operations import lattice_totals
from k2grad.ops.transducer.whole import whole_loss
from k2grad.runtime import ahead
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
    """As `of_bands`. With the usual options, an eager call takes all the steps in one Function."""

    def by(chosen: Any) -> Tensors:
        if not chosen:
            return by_steps(given, options)
        return whole_loss(chosen.passes, given, options, by_steps)

    if isinstance(given, Logits):
        is_usual, count = not given.use_hat and given.clamp <= 0, len(given.durations)
        return by(is_usual and eager_triton("logits loss", *given.scores, durations=count))
    scores, _, _, lm_scale, am_scale = given
    is_usual = min(lm_scale, am_scale) >= 0 and lm_scale + am_scale < 1
    if not (scores[0].is_cpu and (by_numba := eager_kernels("numba", *scores))):
        return by(is_usual and eager_triton("smoothed loss" if am_scale else "pairs loss", *scores))
    has_extras = am_scale or options.delay_penalty or options.rnnt_type == "constrained"
    with ahead.expecting(lambda: by_numba.rehearsals(result_dtype(*scores))):
        return by(is_usual and not has_extras and by_numba)
