"""The transducer's kernels in torch operations, for any device."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from k2grad.ops.transducer.lattice import Pairs, Softmax, Weighted
from k2grad.ops.transducer.torch_sweeps import sums
from k2grad.runtime.devices import widest_float
from k2grad.runtime.function import Tensors, times
from k2grad.runtime.paired import pull_back, recomputed
from k2grad.runtime.scores import LOWEST

__all__ = ["sums"]

# The logits to work on at once. A CPU's fit its cache, and a GPU's are worth their launches.
_CPU_PIECE, _GPU_PIECE = 1 << 20, 1 << 24


def weigh(occupancies: Tensor, weights: Tensor) -> Tensor:
    return times(
        occupancies, weights.to(occupancies.dtype).view(-1, *[1] * (occupancies.dim() - 1))
    )


def _piece_size(like: Tensor) -> int:
    return _CPU_PIECE if like.is_cpu else _GPU_PIECE


def pieces(softmax: Softmax) -> Iterator[tuple[tuple[slice, slice], Softmax]]:
    """Whole rows or runs of frames: where each is, and a contiguous piece of at least float32."""
    logits, labels, blank, first, durations, picks = softmax
    rows, frames, width, classes = logits.shape
    count = max(_piece_size(logits) // (width * classes), 1)
    group = max(count // max(frames, 1), 1)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    for row in range(0, rows, group):
        for frame in range(0, frames, count):
            at = slice(row, row + group), slice(frame, frame + count)
            part, own = logits[at].to(dtype).contiguous(), None if picks is None else picks[at]
            yield at, Softmax(part, labels[at], blank, first, durations, own)


def _log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over the last axis: the sum, and whether it is *dead* (all masked) or *broken* (NaN, +inf).

    The sum is then a finite stand-in, so that every derivative of a masked result is 0.
    """
    wide = widest_float(logits.device)
    if not logits.shape[-1]:
        logits = pad(logits, (0, 1), value=-math.inf)
    tops = logits.detach().amax(-1, keepdim=True)
    is_dead, is_broken = tops < LOWEST, ~(tops < math.inf)
    shifted = (logits - tops.nan_to_num(0.0, 0.0, 0.0)).masked_fill(is_dead | is_broken, 0.0)
    sums = shifted.exp().sum(-1, keepdim=True, dtype=wide).log() + tops.to(wide)
    return sums.masked_fill(is_dead | is_broken, 0.0)[..., 0], is_dead[..., 0], is_broken[..., 0]


def _marked(scores: Tensor, is_dead: Tensor, is_broken: Tensor) -> Tensor:
    return scores.masked_fill(is_broken, math.nan).masked_fill(is_dead, -math.inf)


def log_softmax(logits: Tensor) -> Tensor:
    normalizers, is_dead, is_broken = (x[..., None] for x in _log_sum_exp(logits))
    return _marked(logits - normalizers, is_dead, is_broken)


def softmax_formula(softmax: Softmax) -> Tensors:
    logits, labels, blank, first, durations, picks = softmax
    logits, stop = (
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        logits.shape[3] - durations,
    )
    normalizers, is_dead, is_broken = _log_sum_exp(logits[..., first:stop])
    scores = []
    for classes in (labels.clamp(min=0), torch.full_like(labels, blank)):
        picked = logits.gather(3, classes[..., None])[..., 0].to(normalizers.dtype)
        normalized = _marked(picked - normalizers, is_dead, is_broken)
        score = torch.where(classes < first, picked, normalized)
        scores.append(score.masked_fill(labels < 0, -math.inf))
    if durations:
        by_duration = log_softmax(logits[..., stop:]).masked_fill(labels[..., None] < 0, 0.0)
        scores = [score[..., None] + by_duration for score in scores]
    if picks is not None:
        picked = logits.gather(3, picks[:, :, None]) - normalizers[..., None]
        is_absent = (is_dead | (labels < 0))[..., None]
        scores[0] = _marked(picked, is_absent, is_broken[..., None]).to(logits.dtype)
    return *scores, normalizers.masked_fill(is_broken, math.nan).masked_fill(labels < 0, 0.0)


def softmax_scores(softmax: Softmax) -> Tensors:
    bands = softmax.empty_bands()
    for at, piece in pieces(softmax):
        for band, part in zip(bands, softmax_formula(piece), strict=True):
            band[at] = part
    return bands


def softmax_gradient(softmax: Softmax, given: Weighted, bounds: Tensor | None) -> Tensor:
    result = softmax.logits.new_empty(softmax.logits.shape)
    for at, (logits, labels, blank, first, durations, picks) in pieces(softmax):
        to_emit, to_blank, normalizers = (x[at] for x in given[:3])
        if picks is not None:  # as if all went to the blank, and then back
            moves = to_emit.masked_fill(labels[..., None] < 0, 0.0)
            to_blank = moves.sum(3, dtype=normalizers.dtype)
            moves[..., 0], to_emit = 0.0, torch.zeros_like(to_blank)
        if durations:
            to_durations = (to_emit + to_blank).masked_fill_(labels[..., None] < 0, 0.0)
            to_durations -= times(
                to_durations.sum(3, True), log_softmax(logits[..., -durations:]).exp()
            )
            to_emit, to_blank = to_emit.sum(3), to_blank.sum(3)
        to_emit, to_blank, normalizers = (
            x.masked_fill(labels < 0, 0.0) for x in (to_emit, to_blank, normalizers)
        )
        to_emit *= 1 + given.fastemit_lambda
        to_sum = to_emit.masked_fill(labels < first, 0.0) + (to_blank if blank >= first else 0.0)
        rounded = normalizers.to(logits.dtype)
        factors = (-to_sum * (rounded - normalizers).exp()).to(logits.dtype)
        grad = (logits - rounded[..., None]).exp_().mul_(factors[..., None])
        grad.masked_fill_((to_sum == 0)[..., None], 0.0)
        grad[..., :first] = 0.0
        if blank >= first:  # widely, as the two terms can be large and cancel
            to_blank -= (to_sum * (logits[..., blank] - normalizers).exp()).masked_fill(
                to_sum == 0, 0
            )
        if picks is not None:
            to_blank -= moves.sum(3, dtype=to_blank.dtype)
            grad.scatter_(3, picks[:, :, None], grad.gather(3, picks[:, :, None]) + moves)
        grad[..., blank] = to_blank
        indices = labels.clamp(min=0)[..., None]
        grad.scatter_(3, indices, grad.gather(3, indices) + to_emit[..., None].to(grad.dtype))
        if durations:
            grad[..., -durations:] = to_durations
        if bounds is not None:
            limits = bounds[at[0], None, None, None].to(grad.dtype)
            grad.clamp_(-limits, limits)
        result[at] = grad
    return result


def _cell_sums(am: Tensor, lm: Tensor, frames: Tensor, positions: Tensor) -> Tensors:
    sums, is_dead, _ = _log_sum_exp(am[frames] + lm[positions])
    return [sums.masked_fill(is_dead, -math.inf)]


def _pair_sums(am: Tensor, lm: Tensor, is_wanted: Tensor) -> Tensor:
    """log(sum(exp(am + lm))) by a matrix product, and cell by cell where that loses range."""
    am_tops, lm_tops = (x.detach().amax(2, keepdim=True) for x in (am, lm))
    products = (am - am_tops).exp() @ (lm - lm_tops).exp().transpose(1, 2)
    is_low = products < torch.finfo(products.dtype).tiny ** 0.25  # derivatives divide by its cube
    sums = products.masked_fill(is_low, 1.0).log() + am_tops + lm_tops.transpose(1, 2)
    cells = (is_low & is_wanted).nonzero()
    if not len(cells):
        return sums
    redone = [
        recomputed(
            _cell_sums,
            *(am.flatten(0, 1), lm.flatten(0, 1)),
            *(part[:, 0] * am.shape[1] + part[:, 1], part[:, 0] * lm.shape[1] + part[:, 2]),
        )[0]
        for part in cells.split(max(_piece_size(am) // am.shape[2], 1))
    ]
    return sums.index_put(cells.unbind(1), torch.cat(redone))


def _usable(logits: Tensor, begin: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Widened logits, with 0 in those that are dead or padding, or broken; and those two masks."""
    steps, tops = torch.arange(logits.shape[1], device=logits.device), logits.detach().amax(2)
    is_dead = (tops < LOWEST) | (steps < begin[:, None]) | (steps >= end[:, None])
    is_broken = ~(tops < math.inf)
    wide = logits.to(widest_float(logits.device))
    return wide.masked_fill((is_dead | is_broken)[:, :, None], 0.0), is_dead, is_broken


def pair_scores(pairs: Pairs) -> Tensors:
    labels, boundary, blank = pairs[2:]
    am, dead_frames, broken_frames = _usable(pairs.am, boundary[:, 1], boundary[:, 3])
    lm, dead_positions, broken_positions = _usable(pairs.lm, boundary[:, 0], boundary[:, 2] + 1)
    is_dead = dead_frames[:, :, None] | dead_positions[:, None]
    is_broken = broken_frames[:, :, None] | broken_positions[:, None]
    sums = _pair_sums(am, lm, ~(is_dead | is_broken))
    is_dead = is_dead | (sums < LOWEST)
    emit = am.gather(2, labels[:, None].expand_as(sums)) + lm.gather(2, labels[..., None]).mT
    stay = am[:, :, blank, None] + lm[:, None, :, blank]
    scores = [_marked(x - sums, is_dead, is_broken).contiguous() for x in (emit, stay)]
    return *scores, sums.masked_fill(is_broken, math.nan).masked_fill(is_dead, 0.0).contiguous()


def _pair_formula(pairs: Pairs, am: Tensor, lm: Tensor) -> Tensors:
    return pair_scores(pairs._replace(am=am, lm=lm))[:2]


def pair_gradients(pairs: Pairs, given: Weighted) -> Tensors:
    grads = pull_back(partial(_pair_formula, pairs), 2, *pairs[:2], *given[:2])
    is_lost = (given[0] + given[1]).isnan()  # the formula's masks would hide a NaN row
    return [
        grad.masked_fill(is_lost.any(axis)[:, :, None], math.nan).contiguous()
        for grad, axis in zip(grads, (2, 1), strict=True)
    ]


def best_windows(emit: Tensor, blank: Tensor, boundary: Tensor, width: int) -> Tensor:
    scores = blank.unfold(1, width, 1).sum(3)
    scores[:, 1:] -= emit[:, : scores.shape[1] - 1, : scores.shape[2]]
    return scores.argmax(1)


def _least_onward(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1).values.flip(1)


def connected_ranges(wanted: Tensor, boundary: Tensor, width: int, rise: int) -> Tensor:
    first, begin, last, end = boundary[:, :, None].unbind(1)
    frames = torch.arange(wanted.shape[1], device=wanted.device)
    wanted = torch.where(frames < end - 1, wanted.maximum(first - width + 1), last - width + 1)
    starts = _least_onward(wanted.clamp(min=0))
    starts = rise * frames - _least_onward(rise * frames - starts)
    starts = starts.minimum(first + rise * (frames - begin).clamp(min=0))
    return starts[:, :, None] + torch.arange(width, device=wanted.device)
