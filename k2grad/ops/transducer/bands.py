"""From a model's outputs to the emit and blank bands of its lattice."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from k2grad.ops.transducer.inputs import Logits, Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Targets
from k2grad.ops.transducer.operations import pair_scores, softmax_scores
from k2grad.runtime.devices import widest_float
from k2grad.runtime.scores import EXTREME, LOWEST


class Bands(NamedTuple):
    """Log-probabilities (B, T, R), as `lattice.py` describes them."""

    emit: Tensor
    blank: Tensor
    starts: Tensor | None
    boundary: Tensor
    symbols: int
    dtype: torch.dtype  # of what the caller gets
    durations: list[int]


def of_logits(given: Logits, computed: Targets | None = None) -> Bands:
    """Here and in `of_pairs`, `computed` may name more cells than lie within the rows."""
    (logits,), targets = given.scores, given.targets
    _, _, cells, starts = targets if computed is None else computed
    emit, stay = softmax_scores(
        logits,
        cells,
        given.blank,
        given.first,
        len(given.durations),
        given.clamp,
        given.fastemit_lambda,
    )
    if given.use_hat:
        emit, stay = _by_hat(emit, stay, cells)
    windows, symbols = starts if given.is_pruned else None, targets.labels.shape[1] - 1
    return Bands(
        emit, stay, windows, targets.boundary, symbols, result_dtype(logits), given.durations
    )


def _by_hat(share: Tensor, logit: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From a symbol's log share of all but the blank, and the blank's logit."""
    is_broken = logit.isnan()  # kept from logsigmoid, which would turn a gradient of 0 into NaN
    clean = logit.masked_fill(is_broken, 0.0)
    stay = torch.where(is_broken, logit, logsigmoid(clean))
    return torch.where(is_broken | (labels == 0), stay, share + logsigmoid(-clean)), stay


def of_pairs(given: Smoothed, computed: Targets | None = None) -> Bands:
    (am, lm), targets, blank, lm_only_scale, am_only_scale = given
    labels, filled, _, _ = targets if computed is None else computed
    width, edges, dtype = lm.shape[1], targets.boundary, result_dtype(am, lm)
    am, lm, terms = am.to(dtype), lm.to(dtype), []
    emit, stay = pair_scores(am, lm, labels, filled, blank)
    if lm_only_scale:
        cells = torch.where(_has_position(filled, width), labels, -1)[:, None]
        terms.append((lm_only_scale, softmax_scores(lm[:, None], cells, blank, 0, 0, -1.0, 0.0)))
    if am_only_scale:
        unigram = log_unigram(given._replace(scores=(am, lm)))
        # A NaN row's gradient must not pass through the unigram to the other rows.
        times = torch.arange(am.shape[1], device=am.device)
        has_frame = (edges[:, 1:2] <= times) & (times < edges[:, 3:])
        is_nan = stay.isnan() & has_frame[:, :, None] & _has_position(edges, width)[:, None]
        unigram = torch.where(is_nan.flatten(1).any(1)[:, None], unigram.detach(), unigram)
        unigram = unigram[:, None].expand_as(lm)
        terms.append((am_only_scale, pair_scores(am, unigram, labels, filled, blank)))
    scale = 1.0 - lm_only_scale - am_only_scale
    for weight, (more_emit, more_stay) in terms:
        emit = _mixed(emit, scale, weight * more_emit)
        stay = _mixed(stay, scale, weight * more_stay)
        scale = 1.0
    return Bands(emit, stay, None, edges, width - 1, dtype, [])


def _mixed(band: Tensor, scale: float, rest: Tensor) -> Tensor:
    """scale * band + rest, where a mask in `band` counts only if its scale is positive."""
    return torch.add(rest, band if scale > 0 else band.masked_fill(band < LOWEST, 0.0), alpha=scale)


def _has_position(boundary: Tensor, width: int) -> Tensor:
    positions = torch.arange(width, device=boundary.device)
    return (boundary[:, :1] <= positions) & (positions <= boundary[:, 2:3])


def log_unigram(given: Smoothed) -> Tensor:
    """(C,): the log of the sum of softmax(lm), over the real positions that have one."""
    lm, dtype = given.scores[1], result_dtype(*given.scores)
    tops = lm.detach().amax(2).to(widest_float(lm.device))
    is_real = _has_position(given.targets.boundary, lm.shape[1])
    is_left_out = ~(is_real & (tops > LOWEST) & (tops < EXTREME))[:, :, None]
    # Finite masks, so that a class that nobody allows still has derivatives.
    log_probs = lm.to(dtype).masked_fill(is_left_out, 0.0).clamp(min=10 * LOWEST).log_softmax(2)
    log_probs = log_probs.masked_fill(is_left_out, 10 * LOWEST).flatten(0, 1)
    # On a CPU, the order of a float32 sum would show the number of threads.
    return log_probs.to(torch.float64 if lm.is_cpu else dtype).logsumexp(0).to(dtype)
