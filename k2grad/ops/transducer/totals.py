"""From the bands of a lattice to its loss, and to occupancies in k2's layout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.bands import Bands
from k2grad.ops.transducer.operations import lattice_totals
from k2grad.runtime.checks import check_reduction
from k2grad.runtime.fused import Reduction
from k2grad.runtime.scores import LOWEST


def constrained(emit: Tensor, blank: Tensor) -> Tensor:
    """Emit arcs that also pay for the blank of the position that they reach, in their own frame."""
    following = pad(blank[:, :, 1:], (0, 1), value=-math.inf)
    # -inf absorbs NaN, as in the sweeps.
    return (emit + following).masked_fill((emit < LOWEST) | (following < LOWEST), -math.inf)


def _lattice(bands: Bands, rnnt_type: str, delay_penalty: float) -> tuple[Tensor | bool, ...]:
    checks.check_rnnt_type(rnnt_type)
    emit, blank, starts, boundary, _ = bands
    if rnnt_type == "constrained":
        emit = constrained(emit, blank)
    if delay_penalty > 0.0:
        middles = (boundary[:, 3:].to(emit.dtype) - 1) / 2
        earliness = middles - torch.arange(emit.shape[1], device=emit.device)
        emit = emit + (delay_penalty * earliness)[:, :, None]
    return emit, blank, starts, boundary, rnnt_type == "regular"


def _reduction(kind: str, bands: Bands) -> Reduction:
    check_reduction(kind)
    return Reduction(kind, bands.dtype)


def loss(bands: Bands, rnnt_type: str, delay_penalty: float, reduction: str) -> Tensor:
    lattice = _lattice(bands, rnnt_type, delay_penalty)
    return lattice_totals(*lattice, reduction=_reduction(reduction, bands))


def loss_and_occupancies(
    bands: Bands, rnnt_type: str, delay_penalty: float, reduction: str
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For a full lattice. The occupancies are laid out as k2's px and py."""
    totals, emit, blank = lattice_totals.with_slopes(*_lattice(bands, rnnt_type, delay_penalty))
    px = by_position(emit[:, :, :-1], bands.dtype)
    px = pad(px, (0, 1)) if rnnt_type == "regular" else px
    return _reduction(reduction, bands).loss(totals), (px, by_position(blank, bands.dtype))


def by_position(band: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous (B, R, T) copy."""
    return band.transpose(1, 2).to(dtype, copy=True, memory_format=torch.contiguous_format)
