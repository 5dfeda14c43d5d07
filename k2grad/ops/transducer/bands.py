"""From a model's outputs to the emit and blank bands of its lattice."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from k2grad.ops.transducer import checks
from k2grad.ops.transducer.operations import pair_scores, softmax_scores
from k2grad.runtime.checks import Integers, check_floats, check_same_device
from k2grad.runtime.devices import move, widest_float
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
    names: checks.Names = checks.K2_NAMES,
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
    symbols = checks.shaped_integers(names.symbols, symbols, "(B, S)", rows, count)
    if ranges is not None:
        ranges = checks.shaped_integers("ranges", ranges, "(B, T, R)", rows, frames, width)
    given, device = checks.boundary_of(boundary, rows), logits.device
    labels, edges = checks.checked_targets(
        symbols, given, ranges, frames, classes, blank, list(names), device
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
        symbols, given, None, frames, classes, blank, list(checks.K2_NAMES), am.device
    )
    labels, computed = _whole(symbols, labels, frames, classes) if fill_padding else (labels, edges)
    am, lm, terms = am.to(dtype), lm.to(dtype), []
    if lm_only_scale:
        cells = torch.where(_has_position(computed, width), labels, -1)[:, None]
        terms.append((lm_only_scale, softmax_scores(lm[:, None], cells, blank, 0, -1.0)))
    emit, stay = pair_scores(am, lm, labels, computed, blank)
    if am_only_scale:
        unigram = _log_unigram(lm, _has_position(edges, width)).to(dtype)
        # A NaN row's gradient must not pass through the unigram to the other rows.
        is_nan = stay.isnan() & _is_inside(edges, torch.arange(width, device=am.device), frames)
        unigram = torch.where(is_nan.flatten(1).any(1)[:, None], unigram.detach(), unigram)
        unigram = unigram[:, None].expand_as(lm)
        terms.append((am_only_scale, pair_scores(am, unigram, labels, computed, blank)))
    scale = 1.0 - lm_only_scale - am_only_scale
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
