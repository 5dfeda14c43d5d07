"""The gradients of the log-softmax of am[t] + lm[s], by two more products.

    factor[t, s] = (to_emit[t, s] + to_blank[t, s]) / exp(norm[t, s])
    to_am[t, c] = -exp(am[t, c]) * sum over s of factor[t, s] * exp(lm[s, c]), plus the labels' own

The same holds for lm. Hard cells and the blank are apart, as in `triton_pairs.py`.
"""

import torch
import triton.language as tl

from k2grad.ops.transducer.lattice import Pairs, Weighted
from k2grad.ops.transducer.triton_pairs import (
    NO_SMOOTHING,
    NOTES,
    TILE,
    Exponentials,
    Smoothing,
    am_alone,
    exponentials,
    lowest_gap,
    padded,
    product,
    sum_above,
    tiles_in,
)
from k2grad.ops.transducer.triton_sweeps import read_row
from k2grad.runtime.function import Tensors
from k2grad.runtime.triton.launch import Kernel, bits_of, dot_precision, from_bits, helper
from k2grad.runtime.triton.softmax import exp, own_gradient, times, widened

# The planes of `cells`: the factor, or else for a hard cell its numerator and its norm in two
# parts; and the label's gradient.
_HARD, _HIGH, _LOW, _LABEL, _PLANES = (tl.constexpr(n) for n in range(1, 6))
# What is summed over the cells of a frame or a position: the gradient of the blank's logit, the
# number of hard cells, and the gradients of the label's and the blank's log-probabilities.
_SUMS = tl.constexpr(4)


@Kernel
def pair_factors(
    cells: tl.tensor,
    by_frame: tl.tensor,
    by_position: tl.tensor,
    emit_grads: tl.tensor,
    blank_grads: tl.tensor,
    normalizers: tl.tensor,
    weights: tl.tensor,
    am_notes: tl.tensor,
    lm_notes: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    weight_stride: tl.int64,
    scale_bits: tl.int64,
    frames: tl.int64,
    width: tl.int64,
    blank: tl.int64,
) -> None:
    """Grid (rows x tiles of frames x tiles of positions), each of which writes its own sums."""
    kind: tl.constexpr = cells.dtype.element_ty
    length, count = padded(frames), padded(width)
    down, across = length // TILE, count // TILE
    row = (tl.program_id(0) // (across * down)).to(tl.int64)
    frame_tile, position_tile = tl.program_id(0) // across % down, tl.program_id(0) % across
    own_t, own_s = frame_tile * TILE + tl.arange(0, TILE), position_tile * TILE + tl.arange(0, TILE)
    t, s = own_t[:, None], own_s[None, :]
    first, begin, last, end = read_row(boundary, row)
    is_position = (s >= first) & (s <= last)
    is_real = (t >= begin) & (t < end) & is_position
    weight = from_bits(scale_bits).to(kind)
    if weights is not None:
        weight *= tl.load(weights + row * weight_stride).to(kind)
    start, cell = row * frames * width, t * width.to(tl.int32) + s
    to_emit = times(tl.load(emit_grads + start + cell, is_real, 0.0).to(kind), weight)
    to_blank = times(tl.load(blank_grads + start + cell, is_real, 0.0).to(kind), weight)
    normalizer = tl.load(normalizers + start + cell, is_real, 0.0)
    is_blank = tl.load(labels + row * width + s, is_position, 0) == blank
    to_blank += tl.where(is_blank, to_emit, 0.0)
    to_emit = tl.where(is_blank, 0.0, to_emit)

    am_notes, lm_notes = am_notes + NOTES * row * length + t, lm_notes + NOTES * row * count + s
    gap = normalizer - tl.load(am_notes).to(tl.float64) - tl.load(lm_notes).to(tl.float64)
    to_sum = -(to_emit + to_blank)
    factor = to_sum * exp(-gap.to(kind))
    is_easy = (gap.to(kind) > lowest_gap(factor)) & (tl.abs(factor) < 1e30)
    is_hard, plane = ~(is_easy | (to_sum == 0.0)), length.to(tl.int64) * count
    cells += _PLANES * row * plane
    cell, high = t * count + s, normalizer.to(kind)
    tl.store(cells + cell, tl.where(is_easy, -factor, 0.0))
    tl.store(cells + _HARD * plane + cell, tl.where(is_hard, to_sum, 0.0))
    tl.store(cells + _HIGH * plane + cell, high, is_hard)
    tl.store(cells + _LOW * plane + cell, normalizer - high.to(tl.float64), is_hard)
    tl.store(cells + _LABEL * plane + cell, to_emit)

    stay = tl.load(am_notes + 2 * length).to(tl.float64) + tl.load(lm_notes + 2 * count).to(
        tl.float64
    )
    grad = own_gradient(to_blank, to_emit, (stay - normalizer).to(kind))
    by_frame += (row * across + position_tile) * _SUMS * length + own_t
    tl.store(by_frame, tl.sum(grad, 1))
    tl.store(by_frame + length, tl.sum(is_hard.to(kind), 1))
    tl.store(by_frame + 2 * length, tl.sum(to_emit, 1))
    tl.store(by_frame + 3 * length, tl.sum(to_blank, 1))
    by_position += (row * down + frame_tile) * _SUMS * count + own_s
    tl.store(by_position, tl.sum(grad, 0))
    tl.store(by_position + count, tl.sum(is_hard.to(kind), 0))
    tl.store(by_position + 2 * count, tl.sum(to_emit, 0))
    tl.store(by_position + 3 * count, tl.sum(to_blank, 0))


@helper
def _total(sums: tl.tensor, length: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """One of the sums of a tile of vectors, over the tiles of the other side."""
    total, low = tl.zeros((16, TILE), sums.dtype.element_ty), 0
    while low < tiles:
        tile = (low + tl.arange(0, 16))[:, None]
        total += tl.load(
            sums + (tile * _SUMS * length + tl.arange(0, TILE)[None, :]), tile < tiles, 0.0
        )
        low += 16
    return tl.sum(total, 0)


@helper
def _by_class(by_position: tl.tensor, is_label: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds up the positions that have one label, in a fixed order."""
    ones = tl.where(is_label, 1.0, 0.0).to(by_position.dtype)
    if PRECISION == "tf32x3" and ones.dtype == tl.float32:  # ones need no second part
        high = (by_position.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        found = product(by_position - high, ones, "tf32") + product(high, ones, "tf32")
    else:
        found = product(by_position, ones, PRECISION)
    return found


@Kernel
def pair_backward(
    out: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    own_exps: tl.tensor,
    other_exps: tl.tensor,
    sums: tl.tensor,
    cells: tl.tensor,
    notes: tl.tensor,
    unigram: tl.tensor,
    to_unigram: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    own_size: tl.int64,
    other_size: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    ratio_bits: tl.int64,
    IS_LM: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Grid (rows x tiles of own vectors x tiles of classes): the gradient of am, or that of lm.

    The log-softmax of this side alone has `ratio` times the weight of the pair's. For am that is
    with the unigram, whose gradient each tile of frames writes apart.
    """
    kind: tl.constexpr = cells.dtype.element_ty
    length, count, pitch, size = (
        padded(own_size),
        padded(other_size),
        padded(classes),
        classes.to(tl.int32),
    )
    down, across = length // TILE, (size + CLASSES - 1) // CLASSES
    row = (tl.program_id(0) // (across * down)).to(tl.int64)
    i0, c0 = tl.program_id(0) // across % down * TILE, tl.program_id(0) % across * CLASSES
    i, column = tl.arange(0, TILE)[:, None], (c0 + tl.arange(0, CLASSES))[None, :]
    k, plane = tl.arange(0, DEPTH), length.to(tl.int64) * count
    _, _, last, end = read_row(boundary, row)
    if IS_LM:
        own_step, step, stop = 1, length, tl.where(i0 <= last, end, 0)
    else:
        own_step, step, stop = count, 1, tl.where(i0 < end, last + 1, 0)
    cells += _PLANES * row * plane + i0 * own_step
    tile = i * own_step + k[None, :] * step
    right = other_exps + row * count * pitch + (k[:, None] * pitch + column)
    grad = tl.zeros((TILE, CLASSES), kind)
    for low in range(0, stop, DEPTH):
        exps = tl.load(right + low * pitch.to(tl.int64), column < pitch, 0.0)
        grad -= product(tl.load(cells + low * step + tile), exps, PRECISION)

    sums += row * (count // TILE) * _SUMS * length + i0
    tiles, ratio = count // TILE, from_bits(ratio_bits).to(kind)
    notes += NOTES * row * length + i0 + tl.arange(0, TILE)
    own, is_entry = own + (row * own_size + i0) * classes, (i0 + i < own_size) & (column < size)
    to_blank_logit = _total(sums, length, tiles)
    if IS_LM or unigram is not None:
        to_emit = _total(sums + 2 * length, length, tiles)
        to_blank = _total(sums + 3 * length, length, tiles)
    if IS_LM:
        log_sum = tl.load(notes + length)
        grad -= times(times(ratio, to_emit + to_blank), exp(-log_sum))[:, None]
        stay = (tl.load(notes + 2 * length) - tl.load(notes)) - log_sum
        to_blank_logit += times(ratio, own_gradient(to_blank, to_emit, stay))
    own_exps += (row * length + i0) * pitch
    grad *= tl.load(own_exps + (i * pitch + column), column < pitch, 0.0)
    if IS_LM:
        label = tl.load(labels + row * own_size + i0 + i, i0 + i < own_size, -1).to(tl.int32)
        grad += tl.where(column == label, ((1.0 + ratio) * to_emit)[:, None], 0.0)
    else:
        to_labels = tl.zeros((TILE, CLASSES), kind)
        for low in range(0, stop, DEPTH):
            label = tl.load(labels + row * other_size + low + k, low + k < stop, -1).to(tl.int32)
            if tl.max(((label >= c0) & (label < c0 + CLASSES)).to(tl.int32)) > 0:
                by_label = tl.load(cells + _LABEL * plane + low + tile)
                to_labels += _by_class(by_label, label[:, None] == column, PRECISION)
        grad += to_labels
    grad = tl.where(column == blank, to_blank_logit[:, None], grad)
    if unigram is not None:
        logits = widened(tl.load(own + (i * size + column), is_entry, 0.0))
        prior = tl.load(unigram + column, column < size, 0.0)
        shares = exp(am_alone(logits, prior, notes[:, None], length))
        stay = am_alone(tl.load(notes + 2 * length), tl.load(unigram + blank), notes, length)
        alone = to_labels - times((to_emit + to_blank)[:, None], shares)
        alone = ratio * tl.where(
            column == blank, own_gradient(to_blank, to_emit, stay)[:, None], alone
        )
        grad += alone
        # A NaN row's gradient must not pass through the unigram to the other rows.
        alone = tl.sum(tl.where(alone == alone, alone, 0.0), 0)[None, :]
        tl.store(to_unigram + (row * down + i0 // TILE) * classes + column, alone, column < size)

    out += (row * own_size + i0) * classes
    if tl.max(_total(sums + length, length, tiles)) > 0:
        x = widened(tl.load(own + (i * size + column), is_entry, 0.0))
        other += row * other_size * classes
        for low in range(0, stop, DEPTH):
            is_easy, j = tl.load(cells + _HARD * plane + low * step + tile) == 0.0, low + k[None, :]
            hard, last_hard = tl.min(tl.where(is_easy, stop, j)), tl.max(tl.where(is_easy, -1, j))
            while hard <= last_hard:
                at = cells + hard * step + i * own_step
                to_sum, high = tl.load(at + _HARD * plane), tl.load(at + _HIGH * plane)
                y = widened(
                    tl.load(other + hard.to(tl.int64) * classes + column, column < size, 0.0)
                )
                share = exp(sum_above(x, y, high) - tl.load(at + _LOW * plane))
                grad += tl.where((to_sum == 0.0) | (column == blank), 0.0, to_sum * share)
                hard += 1
    tl.store(out + (i * size + column), grad, is_entry)


def pair_gradients(
    pairs: Pairs,
    given: Weighted,
    exps: Exponentials | None = None,
    smoothing: Smoothing = NO_SMOOTHING,
) -> Tensors:
    """Those of am and lm, and then that of any unigram."""
    (am, lm, labels, boundary, blank), (lm_scale, am_scale, unigram) = pairs, smoothing
    (rows, frames, classes), width, exps = am.shape, lm.shape[1], exps or exponentials(pairs)
    size, new = rows * tiles_in(frames) * tiles_in(width), exps.am.new_empty
    cells, scale = new(size * _PLANES.value * TILE.value**2), 1 - lm_scale - am_scale
    by_frame, by_position = (new(size * _SUMS.value * TILE.value) for _ in range(2))
    pair_factors(
        size, cells, by_frame, by_position, *given[:4], exps.am_notes, exps.lm_notes, labels,
        boundary, given.stride, bits_of(given.scale * scale), frames, width, blank, warps=8,
    )  # fmt: skip
    across, depth = 64, 1 if am.dtype == torch.float64 else 32
    grads = torch.empty_like(am), torch.empty_like(lm)
    to_unigram = None if unigram is None else new((rows * tiles_in(frames), classes))
    sides = (
        (am, lm, exps.am, exps.lm, by_frame, cells, exps.am_notes, unigram, to_unigram),
        (lm, am, exps.lm, exps.am, by_position, cells, exps.lm_notes, None, None),
    )
    for is_lm, (side, weight) in enumerate(zip(sides, (am_scale, lm_scale), strict=True)):
        own, other = side[0].shape[1], side[1].shape[1]
        pair_backward(
            rows * tiles_in(own) * -(-classes // across), grads[is_lm], *side, labels, boundary,
            own, other, classes, blank, bits_of(weight / scale),
            is_lm, across, depth, dot_precision(am.get_device()),
        )  # fmt: skip
    return grads if to_unigram is None else (*grads, to_unigram.sum(0))
