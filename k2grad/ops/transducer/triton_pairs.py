"""The log-softmax of am[t] + lm[s], whose denominators are the product of exp(am) and exp(lm).

    norm[t, s] = log(sum over c of exp(am[t, c]) * exp(lm[s, c]))

Each vector is first shifted by its largest entry. A cell is *hard* if its two vectors disagree so
much that their product underflows. A tile with such a cell sums it again, class by class, in the
same launch. The blank is kept out of all sums, since a trained model gives it nearly all the
probability of most cells.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.inputs import result_dtype
from k2grad.ops.transducer.lattice import Pairs, empty_bands
from k2grad.ops.transducer.triton_sweeps import read_row
from k2grad.runtime.function import Tensors
from k2grad.runtime.triton.launch import LOWEST, Kernel, bits_of, dot_precision, from_bits, helper
from k2grad.runtime.triton.softmax import NO_TOP, add_columns, add_term, exp, log1p, widened

# Of frames, positions and classes. The exponentials are padded with zeros to whole tiles.
TILE = tl.constexpr(32)
NOTES = tl.constexpr(6)
_VECTORS, _CLASSES = tl.constexpr(4), tl.constexpr(128)


@helper
def lowest_gap(like: tl.tensor) -> tl.tensor:
    """Above exp of this, a sum of 2 ** 24 products cannot feel those that underflow."""
    return -650.0 if like.dtype == tl.float64 else -54.0


@helper
def padded(size: tl.tensor) -> tl.tensor:
    return (size.to(tl.int32) + (TILE - 1)) // TILE * TILE


@helper
def product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Callers subtract it. An addition would move into the tensor cores, whose sums round down."""
    if left.dtype == tl.float64:  # which has no `dot` on most GPUs, so its depth is 1
        found = left * right
    else:
        found = tl.dot(left, right, input_precision=PRECISION)
    return found


@helper
def sum_above(x: tl.tensor, y: tl.tensor, high: tl.tensor) -> tl.tensor:
    """x + y - high, with what the first sum rounds off put back."""
    rounded = x + y
    part = rounded - x
    error = (x - (rounded - part)) + (y - part)
    return (rounded - high) + tl.where(error == error, error, 0.0)


@Kernel
def exponentiate(
    exps: tl.tensor,
    notes: tl.tensor,
    logits: tl.tensor,
    unigram: tl.tensor,
    boundary: tl.tensor,
    is_lm: tl.int64,
    count: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
) -> None:
    """Grid (rows x tiles of vectors): the tensors of an `Exponentials`."""
    length, size, pitch = padded(count), classes.to(tl.int32), padded(classes)
    row = (tl.program_id(0) // (length // _VECTORS)).to(tl.int64)
    i0, own = tl.program_id(0) % (length // _VECTORS) * _VECTORS, tl.arange(0, _VECTORS)
    first, begin, last, end = read_row(boundary, row)
    is_real = i0 + own >= tl.where(is_lm != 0, first, begin)
    is_real = is_real & (i0 + own < tl.where(is_lm != 0, last + 1, end))
    logits += (row * count + i0) * classes
    exps += (row * length + i0) * pitch
    tops = widened(tl.zeros((_VECTORS, _CLASSES), logits.dtype.element_ty)) + NO_TOP
    rests, ends, low = tl.zeros_like(tops), tl.where(is_real, size, 0)[:, None], 0
    highs = tops
    while low < size:
        for turn in tl.static_range(4):
            column = (tl.arange(0, _CLASSES) + low + turn * _CLASSES)[None, :]
            x = tl.load(logits + (own[:, None] * size + column), column < ends, float("-inf"))
            tops, rests = add_term(tops, rests, widened(x))
            if unigram is not None:
                highs = tl.maximum(
                    highs, widened(x) + tl.load(unigram + column, column < size, 0.0)
                )
        low += 4 * _CLASSES
    top, rest = add_columns(tops, rests)
    notes += NOTES * row * length + i0 + own
    tl.store(notes, tl.where(rest == rest, top, rest))
    tl.store(notes + length, log1p(rest))
    tl.store(notes + 2 * length, tl.load(logits + own * size + blank, is_real, 0.0))
    ends, low = tl.where(is_real & (rest == rest), size, 0)[:, None], 0
    high, tops, rests = tl.max(highs, 1), tl.zeros_like(tops) + NO_TOP, tl.zeros_like(tops)
    while low < size:
        for turn in tl.static_range(4):
            column = (tl.arange(0, _CLASSES) + low + turn * _CLASSES)[None, :]
            y = tl.load(logits + (own[:, None] * size + column), column < ends, float("-inf"))
            found = tl.where(column == blank.to(tl.int32), 0.0, exp(widened(y) - top[:, None]))
            tl.store(exps + (own[:, None] * pitch + column), found, column < pitch)
            if unigram is not None:
                prior = tl.load(unigram + column, column < size, 0.0)
                tops, rests = add_term(tops, rests, sum_above(widened(y), prior, high[:, None]))
        low += 4 * _CLASSES
    if unigram is not None:
        top, rest = add_columns(tops, rests)
        tl.store(notes + 3 * length, high)
        tl.store(notes + 4 * length, top)
        tl.store(notes + 5 * length, log1p(rest))


@helper
def am_alone(x: tl.tensor, prior: tl.tensor, notes: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The log-softmax of am plus the unigram, from the notes of its frames."""
    above = sum_above(x, prior, tl.load(notes + 3 * length))
    return (above - tl.load(notes + 4 * length)) - tl.load(notes + 5 * length)


@Kernel
def pair_products(
    out: tl.tensor,
    am_exps: tl.tensor,
    lm_exps: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    FRAMES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Grid (rows x tiles of frames x tiles of positions): (B, padded S + 1, padded T) sums."""
    length, count, pitch = padded(frames), padded(width), padded(classes)
    down, across = (length + FRAMES - 1) // FRAMES, count // TILE
    row = (tl.program_id(0) // (across * down)).to(tl.int64)
    t0, s0 = tl.program_id(0) // across % down * FRAMES, tl.program_id(0) % across * TILE
    _, _, last, end = read_row(boundary, row)
    if (t0 < end) & (s0 <= last):
        t, s, k = tl.arange(0, FRAMES)[None, :], tl.arange(0, TILE)[:, None], tl.arange(0, DEPTH)
        left = lm_exps + (row * count + s0) * pitch + (s * pitch + k[None, :])
        right = am_exps + (row * length + t0) * pitch + (t * pitch + k[:, None])
        sums = tl.zeros((TILE, FRAMES), out.dtype.element_ty)
        for low in range(0, pitch, DEPTH):
            sums -= product(
                tl.load(left + low), tl.load(right + low, t0 + t < length, 0.0), PRECISION
            )
        tl.store(out + (row * count + s0) * length + (s * length + t0 + t), -sums, t0 + t < length)


@Kernel
def pair_forward(
    emit_band: tl.tensor,
    blank_band: tl.tensor,
    normalizers: tl.tensor,
    products: tl.tensor,
    am: tl.tensor,
    lm: tl.tensor,
    am_notes: tl.tensor,
    lm_notes: tl.tensor,
    unigram: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    lm_scale_bits: tl.int64,
    am_scale_bits: tl.int64,
    FRAMES: tl.constexpr,
) -> None:
    """Grid (rows x tiles of frames x tiles of positions): from the products to the three bands."""
    length, count, size = padded(frames), padded(width), classes.to(tl.int32)
    down, across = length // FRAMES, count // TILE
    row = (tl.program_id(0) // (across * down)).to(tl.int64)
    t0, s0 = tl.program_id(0) // across % down * FRAMES, tl.program_id(0) % across * TILE
    dt, ds = tl.arange(0, FRAMES)[:, None], tl.arange(0, TILE)[None, :]
    t, s = t0 + dt, s0 + ds
    first, begin, last, end = read_row(boundary, row)
    is_frame, is_position = (t >= begin) & (t < end), (s >= first) & (s <= last)
    is_real = is_frame & is_position
    am_notes, lm_notes = am_notes + NOTES * row * length, lm_notes + NOTES * row * count
    am_top, am_blank = tl.load(am_notes + t), tl.load(am_notes + 2 * length + t)
    lm_top, lm_blank = tl.load(lm_notes + s), tl.load(lm_notes + 2 * count + s)
    am, lm = am + (row * frames + t0) * classes, lm + (row * width + s0) * classes
    label = tl.load(labels + row * width + s, is_position, 0).to(tl.int32)
    lm_emit = tl.load(lm + (ds * size + label), is_position, 0.0).to(tl.float64)
    am_emit = widened(tl.load(am + (dt * size + label), is_real, 0.0))
    rest = tl.load(products + row * count * length + (s * length + t), is_real, 1.0)

    # The classes but the blank sum to exp(base + others), and the blank has exp(base + stay).
    base, others = am_top.to(tl.float64) + lm_top.to(tl.float64), tl.log(rest)
    blanks = am_blank.to(tl.float64) + lm_blank.to(tl.float64)
    stay = (am_blank - am_top) + (lm_blank - lm_top)
    is_hard = is_real & (others < lowest_gap(rest)) & (stay < lowest_gap(rest))
    if tl.max(is_hard.to(tl.int32)) > 0:
        high, column = tl.zeros_like(rest) + NO_TOP, 0
        while column < size:
            x = widened(tl.load(am + (dt * size + column), is_frame, 0.0))
            x += widened(tl.load(lm + (ds * size + column), is_position, 0.0))
            high, column = tl.maximum(high, x), column + 1
        top, rest, column = tl.zeros_like(rest) + NO_TOP, tl.zeros_like(rest), 0
        while column < size:
            u = widened(tl.load(am + (dt * size + column), is_frame, 0.0))
            v = widened(tl.load(lm + (ds * size + column), is_position, 0.0))
            top, rest = add_term(
                top, rest, sum_above(u, tl.where(column == blank, float("-inf"), v), high)
            )
            column += 1
        base = tl.where(is_hard, high.to(tl.float64) + top.to(tl.float64), base)
        others = tl.where(is_hard, log1p(rest), others)
        stay = tl.where(is_hard, (blanks - base).to(stay.dtype), stay)
    lesser, is_blank = log1p(exp(-tl.abs(stay - others))), stay > others
    normalizer = tl.where(is_blank, blanks, base)
    normalizer += tl.where(is_blank, lesser, others + lesser).to(tl.float64)
    is_dead = ~is_real | (normalizer < tl.full((), LOWEST, tl.float64))
    emit, blanks = (am_emit.to(tl.float64) + lm_emit) - normalizer, blanks - normalizer
    lm_scale, am_scale = from_bits(lm_scale_bits), from_bits(am_scale_bits)
    emit, blanks = (1.0 - lm_scale - am_scale) * emit, (1.0 - lm_scale - am_scale) * blanks
    if lm_scale_bits != 0:
        alone = lm_top.to(tl.float64) + tl.load(lm_notes + count + s).to(tl.float64)
        emit += lm_scale * (lm_emit - alone)
        blanks += lm_scale * (lm_blank.to(tl.float64) - alone)
    if unigram is not None:
        emit += am_scale * am_alone(am_emit, tl.load(unigram + label), am_notes + t, length)
        blanks += am_scale * am_alone(am_blank, tl.load(unigram + blank), am_notes + t, length)
    at = row * frames * width + (t * width.to(tl.int32) + s)
    is_cell = (t < frames) & (s < width)
    tl.store(emit_band + at, tl.where(is_dead, float("-inf"), emit), is_cell)
    tl.store(blank_band + at, tl.where(is_dead, float("-inf"), blanks), is_cell)
    tl.store(normalizers + at, tl.where(is_dead, 0.0, normalizer), is_cell)


class Exponentials(NamedTuple):
    """exp(logits - top), but 0 for the blank, for padding, and for a vector with NaN or +inf.

    The notes (B, 6, padded vectors) are each vector's top, or NaN; its log-sum-exp less that top;
    its blank's logit; and for am, the log-sum-exp of it plus any unigram, in three parts.
    """

    am: Tensor
    am_notes: Tensor
    lm: Tensor
    lm_notes: Tensor


class Smoothing(NamedTuple):
    """The weights of lm alone, and of am plus a unigram. They are from 0 up, and sum to under 1."""

    lm_scale: float = 0.0
    am_scale: float = 0.0
    unigram: Tensor | None = None  # (C,) logs, in the precision of the sums


NO_SMOOTHING = Smoothing()


def tiles_in(size: int) -> int:
    return -(-size // int(TILE.value))


def exponentials(pairs: Pairs, unigram: Tensor | None = None) -> Exponentials:
    found: list[Tensor] = []
    dtype = result_dtype(pairs.am)
    for is_lm, logits in enumerate(pairs[:2]):
        rows, count, classes = logits.shape
        length = tiles_in(count) * TILE.value
        exps = logits.new_empty((rows, length, tiles_in(classes) * TILE.value), dtype=dtype)
        found += exps, exps.new_empty((rows, NOTES.value, length))
        exponentiate(
            rows * length // _VECTORS.value, *found[-2:], logits, None if is_lm else unigram,
            pairs.boundary, is_lm, count, classes, pairs.blank,
        )  # fmt: skip
    return Exponentials(*found)


def pair_scores(
    pairs: Pairs, exps: Exponentials | None = None, smoothing: Smoothing = NO_SMOOTHING
) -> Tensors:
    am, lm, labels, boundary, blank = pairs
    (rows, frames, classes), width, exps = am.shape, lm.shape[1], exps or exponentials(pairs)
    length, across = exps.am.shape[1], tiles_in(width)
    products = exps.am.new_empty((rows, exps.lm.shape[1], length))
    down, depth = (64, 1) if am.dtype == torch.float64 else (64, 32)
    pair_products(
        rows * -(-length // down) * across, products, exps.am, exps.lm, boundary,
        frames, width, classes, down, depth, dot_precision(am.get_device()),
    )  # fmt: skip
    bands = empty_bands(am, (rows, frames, width))
    pair_forward(
        rows * length // 16 * across, *bands, products, am, lm, exps.am_notes, exps.lm_notes,
        smoothing.unigram, labels, boundary, frames, width, classes, blank,
        *map(bits_of, smoothing[:2]), 16,
    )  # fmt: skip
    return bands
