"""From a model's outputs to the emit and blank bands of its lattice, and from those to a loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.operations import lattice_totals, pair_scores, softmax_scores
from k2grad.runtime.checks import Integers, check_floats, check_reduction, check_same_device
from k2grad.runtime.devices import move, widest_float
from k2grad.runtime.fused import Reduction
from k2grad.runtime.scores import EXTREME, LOWEST


class Bands(NamedTuple):
    """Log-probabilities (B, T, R), as `lattice.py` describes them."""

    emit: Tensor
    blank: Tensor
    starts: Tensor
    boundary: Tensor
    dtype: torch.dtype  # of what the caller gets


def result_dtype(*inputs: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32


def _is_inside(boundary: Tensor, positions: Tensor, frames: int) -> Tensor:
    """Which cells of a band lie within their row, given their positions."""
    first, begin, last, end = boundary[:, :, None, None].unbind(1)
    times = torch.arange(frames, device=boundary.device)[:, None]
    return ((begin <= times) & (times < end)) & ((first <= positions) & (positions <= last))


def _whole(symbols: Tensor, labels: Tensor, frames: int, classes: int) -> tuple[Tensor, Tensor]:
    """The labels and the boundary of rows with no padding, whose symbols count if they can."""
    padded = pad(move(symbols, labels.device, torch.int64), (0, 1), value=-1)
    boundary = checks.checked_boundary(None, *symbols.shape, frames, labels.device)
    return torch.where((padded >= 0) & (padded < classes), padded, labels).contiguous(), boundary


def of_logits(
    logits: Tensor,
    symbols: Integers,
    blank: int,
    boundary: Integers | None,
    ranges: Integers | None = None,
    *,
    use_hat: bool = False,
    normalize: bool = True,
    clamp: float = -1.0,
    names: str = checks.K2_NAMES,
    fill_padding: bool = False,
) -> Bands:
    """From a joiner's output, for every position or for those in `ranges`.

    With `fill_padding`, here and in `of_pairs`, the cells in padding are computed too.
    """
    check_floats("logits", logits, 4, "(B, T, S + 1, C)" if ranges is None else "(B, T, R, C)")
    rows, frames, width, classes = logits.shape
    checks.check_size(frames, width, classes)
    if not width:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, with no position in a frame")
    blank = checks.checked_blank("the blank", blank, classes)
    if use_hat and blank != 0:
        raise ValueError(f"the HAT loss needs the blank to be class 0, but it is {blank}")
    count = width - 1 if ranges is None else None
    symbols = checks.shaped_integers(names.split()[0], symbols, "(B, S)", rows, count)
    if ranges is not None:
        ranges = checks.shaped_integers("ranges", ranges, "(B, T, R)", rows, frames, width)
    given, device = checks.boundary_of(boundary, rows), logits.device
    labels, edges = checks.checked_targets(
        symbols, given, ranges, frames, classes, blank, names, device
    )
    labels, computed = _whole(symbols, labels, frames, classes) if fill_padding else (labels, edges)
    if ranges is None:
        starts, labels = edges.new_zeros((rows, frames)), labels[:, None]
        positions = torch.arange(width, device=device)
    else:
        positions = move(ranges, device, torch.int64)
        starts = positions[:, :, 0].clone(memory_format=torch.contiguous_format)
        places = positions.clamp(0, symbols.shape[1]).flatten(1)
        labels = labels.gather(1, places).view(positions.shape)
    labels = torch.where(_is_inside(computed, positions, frames), labels, -1).contiguous()
    first = int(use_hat) if normalize else classes
    emit, stay = softmax_scores(logits, labels, blank, first, float(clamp))
    if use_hat:
        emit, stay = _by_hat(emit, stay, labels)
    return Bands(emit, stay, starts, edges, result_dtype(logits))


def _by_hat(share: Tensor, logit: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From a symbol's log share of all but the blank, and the blank's logit."""
    is_broken = logit.isnan()  # kept from logsigmoid, which would turn a gradient of 0 into NaN
    clean = logit.masked_fill(is_broken, 0.0)
    stay = torch.where(is_broken, logit, logsigmoid(clean))
    return torch.where(is_broken | (labels == 0), stay, share + logsigmoid(-clean)), stay


def of_pairs(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    blank: int,
    boundary: Integers | None,
    lm_only_scale: float = 0.0,
    am_only_scale: float = 0.0,
    *,
    fill_padding: bool = False,
) -> Bands:
    """From the joiner am + lm, smoothed."""
    check_floats("lm", lm, 3, "(B, S + 1, C)")
    check_floats("am", am, 3, "(B, T, C)")
    check_same_device("lm", lm, "am", am)
    (rows, frames, classes), width = am.shape, lm.shape[1]
    if lm.shape[0] != rows or lm.shape[2] != classes or not width:
        raise ValueError(
            f"lm must have shape (B, S + 1, C) and am (B, T, C), "
            f"but they have {tuple(lm.shape)} and {tuple(am.shape)}"
        )
    checks.check_size(frames, width, classes)
    blank = checks.checked_blank("termination_symbol", blank, classes)
    symbols = checks.shaped_integers("symbols", symbols, "(B, S)", rows, width - 1)
    given, dtype = checks.boundary_of(boundary, rows), result_dtype(lm, am)
    labels, edges = checks.checked_targets(
        symbols, given, None, frames, classes, blank, checks.K2_NAMES, am.device
    )
    labels, computed = _whole(symbols, labels, frames, classes) if fill_padding else (labels, edges)
    am, lm, terms = am.to(dtype), lm.to(dtype), []
    if lm_only_scale:
        cells = torch.where(_has_position(computed, width), labels, -1)[:, None]
        terms.append((lm_only_scale, softmax_scores(lm[:, None], cells, blank, 0, -1.0)))
    if am_only_scale:
        unigram = _log_unigram(lm, _has_position(edges, width)).to(dtype).expand_as(lm)
        terms.append((am_only_scale, pair_scores(am, unigram, labels, computed, blank)))
    scale = 1.0 - lm_only_scale - am_only_scale
    emit, stay = pair_scores(am, lm, labels, computed, blank)
    for weight, (more_emit, more_stay) in terms:
        emit = _mixed(emit, scale, weight * more_emit)
        stay = _mixed(stay, scale, weight * more_stay)
        scale = 1.0
    return Bands(emit, stay, edges.new_zeros((rows, frames)), edges, dtype)


def _mixed(band: Tensor, scale: float, rest: Tensor) -> Tensor:
    """scale * band + rest, where a mask in `band` counts only if its scale is positive."""
    return torch.add(rest, band if scale > 0 else band.masked_fill(band < LOWEST, 0.0), alpha=scale)


def _has_position(boundary: Tensor, width: int) -> Tensor:
    positions = torch.arange(width, device=boundary.device)
    return (boundary[:, :1] <= positions) & (positions <= boundary[:, 2:3])


def _log_unigram(lm: Tensor, is_real: Tensor) -> Tensor:
    """(C,): the log of the sum of softmax(lm), over the real positions that have one."""
    tops = lm.detach().amax(2)
    is_left_out = ~(is_real & (tops > LOWEST) & (tops.to(widest_float(lm.device)) < EXTREME))
    # Finite masks, so that a class that nobody allows still has derivatives.
    kept = lm.masked_fill(is_left_out[:, :, None], 0.0).clamp(min=10 * LOWEST)
    log_probs = kept.log_softmax(2, dtype=widest_float(lm.device))
    return log_probs.masked_fill(is_left_out[:, :, None], 10 * LOWEST).flatten(0, 1).logsumexp(0)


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
    return Reduction(kind, None, False, bands.dtype)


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
