"""The log-softmax of am[t] + lm[s], whose denominators are the product of exp(am) and exp(lm).

A cell where the two disagree so much that this product loses its precision is redone alone. The
product is not torch's, which would spend time on padding and vary with the thread count.

The blank's part is kept in float64. A trained model gives it nearly all the probability of most
cells, so its rounding errors would add up over the frames.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from k2grad.ops.transducer.lattice import Pairs, Weighted
from k2grad.ops.transducer.numba_product import TILE, multiply
from k2grad.ops.transducer.numba_softmax import BLOCK, NEGLIGIBLE, largest
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import Tensors
from k2grad.runtime.numba import lanes
from k2grad.runtime.numba.frames import array_of, tensors_like
from k2grad.runtime.numba.intrinsics import take
from k2grad.runtime.numba.jit import borrowing, borrowing_kernel, inlined, int64, is_set
from k2grad.runtime.numba.threads import run_jobs, scratch, stoppably
from k2grad.runtime.scores import LOWEST

# The largest exp of each vector, which keeps every product of two a normal float32.
_PEAK = 2.0**52
# The scale of a gradient's products, chosen likewise.
_GRADIENT_PEAK = 2.0**70
_PER_PRODUCT = _GRADIENT_PEAK / _PEAK**2
_PADDING = 16  # the most lanes


class _Row(NamedTuple):
    """One row, with only its own frames and positions."""

    am: Array
    lm: Array
    labels: Array
    blank: int
    first: int
    begin: int
    eps: float  # of its dtype


@inlined
def _padded(size: int) -> int:
    return (size + _PADDING - 1) // _PADDING * _PADDING


@inlined
def _lowest_gap(row: _Row) -> float:
    """A log-sum further below the two tops than this may feel the terms that counted as 0."""
    return NEGLIGIBLE + math.log(row.am.shape[1] / row.eps)


@borrowing
def _exponentiate(logits: Array, begin: int, end: int, tops: Array, out: Array) -> None:
    """Vectors `begin` to `end`, into `out` from its start, with zeros after them.

    A top is -inf if its vector is all masks, and NaN if it holds NaN or +inf.
    """
    classes, width = logits.shape[1], lanes.width(logits)
    for i in range(len(out)):
        start, stop = (begin + i) * classes, (begin + i + 1) * classes
        if begin + i < end:
            top, sums = largest(logits, start, stop), lanes.full(logits, 0.0)
            shift = 0.0 if top < LOWEST else top
            for at in range(0, out.shape[1], width):
                shifted = lanes.load_until(logits, start + at, stop, -np.inf) - shift
                values = lanes.exp(shifted, NEGLIGIBLE)
                lanes.store(out, i * out.shape[1] + at, values * _PEAK)
                sums = sums + values
            total = lanes.total(sums)
            tops[begin + i] = top if total > 0 else total - np.inf
            if total > 0:
                continue
        for at in range(0, out.shape[1], width):
            lanes.store(out, i * out.shape[1] + at, 0.0)


@inlined
def _summands(row: _Row, time: int, position: int, at: int) -> Any:
    classes = row.am.shape[1]
    x = lanes.load_until(row.am, time * classes + at, (time + 1) * classes, -np.inf)
    return x, lanes.load_until(row.lm, position * classes + at, (position + 1) * classes, 0.0)


@inlined
def _above(row: _Row, time: int, position: int, at: int, high: float) -> Any:
    """am + lm - high from class `at` on, with what the first sum rounded off put back."""
    x, y = _summands(row, time, position, at)
    rounded = x + y
    part = rounded - x
    error = (x - (rounded - part)) + (y - part)
    return rounded - high + lanes.if_above(error, -np.inf, error, 0.0)  # NaN if a term is -inf


@borrowing
def _cell_sum(row: _Row, time: int, position: int) -> float:
    classes, width, tops = row.am.shape[1], lanes.width(row.am), lanes.full(row.am, -np.inf)
    for at in range(0, classes, width):
        x, y = _summands(row, time, position, at)
        tops = lanes.maximum(x + y, tops)
    high, total, tops = lanes.largest(tops), 0.0, lanes.full(row.am, -np.inf)
    if high < LOWEST:
        return -np.inf
    for at in range(0, classes, width):  # beside a mask, what was rounded off can be large
        tops = lanes.maximum(_above(row, time, position, at, high), tops)
    top = lanes.largest(tops)
    for low in range(0, classes, BLOCK):
        sums = lanes.full(row.am, 0.0)
        for at in range(low, min(low + BLOCK, classes), width):
            sums = sums + lanes.exp(_above(row, time, position, at, high) - top, NEGLIGIBLE)
        total += lanes.total(sums)
    return float(np.float64(high) + (top + math.log(total)))


@borrowing_kernel
def _scores(
    stop: Array, row: _Row, memory: Array, scale: float, extras: Array, bands: tuple[Array, ...]
) -> None:
    """Each arc gets `scale` times its score, plus its position's entry of `extras` (2, S + 1)."""
    emit, blank, sums = bands
    (frames, classes), positions = row.am.shape, len(row.lm)
    am_tops, end = take(memory, 0, np.float64, (frames,))
    own, end = take(memory, end, np.float64, (5, _padded(positions)))
    lm_tops, own_emit, own_blank, blank_exps, gaps = own[0], own[1], own[2], own[3], own[4]
    lowest_gap = _lowest_gap(row)
    for position in range(positions):
        own_emit[position] = row.lm[position, row.labels[position]]
        own_blank[position] = row.lm[position, row.blank]
    by_class, end = take(memory, end, row.am.dtype, (classes, _padded(positions)))
    products, end = take(memory, end, row.am.dtype, (TILE, _padded(positions)))
    exps, end = take(memory, end, row.am.dtype, (_PADDING, _padded(classes)))
    for low in range(0, _padded(positions), _PADDING):
        _exponentiate(row.lm, low, positions, lm_tops, exps)
        for column in range(classes):
            for i in range(_PADDING):
                by_class[column, np.uint64(low + i)] = exps[i, column]
    for position in range(positions):
        blank_exps[position] = math.exp(own_blank[position] - lm_tops[position])
        by_class[row.blank, position] = 0.0
    for low in range(0, frames, TILE):
        _exponentiate(row.am, low, frames, am_tops, exps[:TILE])
        multiply(exps, 0, exps.shape[1], 1, by_class, 0, classes, products)
        for time in range(low, min(low + TILE, frames)):
            if is_set(stop):
                return
            logits, frame = row.am[time], np.uint64(row.begin + time)
            blank_logit = logits[row.blank]
            blank_exp = math.exp(blank_logit - am_tops[time])
            for position in range(positions):
                rest = products[np.uint64(time - low), position] * _PEAK**-2
                gaps[position] = blank_exp * blank_exps[position] + rest
            for at in range(0, positions, lanes.width(gaps)):
                lanes.store(gaps, at, lanes.log(lanes.load_until(gaps, at, positions, 1.0)))
            for position in range(positions):
                label, index = np.uint64(row.labels[position]), np.uint64(row.first + position)
                total = am_tops[time] + lm_tops[position]
                if math.isfinite(total):
                    gap = gaps[position]
                    total = total + gap if gap > lowest_gap else _cell_sum(row, time, position)
                if total < LOWEST:
                    continue
                to_label = logits[label] + own_emit[position] - total
                emit[frame, index] = scale * to_label + extras[0, index]
                to_blank = blank_logit + own_blank[position] - total
                blank[frame, index] = scale * to_blank + extras[1, index]
                sums[frame, index] = total


@borrowing
def _add_cell(
    row: _Row, time: int, position: int, total: float, weight: float, to_am: Array, to_lm: Array
) -> None:
    classes, rounded = row.am.shape[1], np.float64(row.am.dtype.type(total))
    for at in range(0, classes, lanes.width(to_am)):
        gaps = _above(row, time, position, at, rounded) - (total - rounded)
        grad = lanes.exp(gaps, NEGLIGIBLE) * weight
        for out, start in ((to_am, time * classes), (to_lm, position * classes)):
            old = lanes.load_until(out, start + at, start + classes, 0.0)
            lanes.store_until(out, start + at, start + classes, old + grad)


@borrowing
def _gradient_of_one_side(
    weights: Array,
    strides: tuple[int, int],
    spans: Array,
    own: Array,
    other: Array,
    scale: float,
    products: Array,
    out: Array,
) -> None:
    """out = scale * own * (weights @ other). A tile's weights are 0 outside its span."""
    count, classes = out.shape
    for low in range(0, count, TILE):
        begin, end = spans[low // TILE, 0], spans[low // TILE, 1]
        multiply(weights, low * strides[0], strides[0], strides[1], other, begin, end, products)
        for i in range(low, min(low + TILE, count)):
            for at in range(0, classes, lanes.width(out)):
                product = lanes.load(products, (i - low) * own.shape[1] + at)
                share = product * lanes.load(own, i * own.shape[1] + at) * (1 / _GRADIENT_PEAK)
                lanes.store_until(out, i * classes + at, (i + 1) * classes, share * scale)


@inlined
def _widen(spans: Array, own: int, other: int) -> None:
    tile = np.uint64(own) // np.uint64(TILE)
    spans[tile, 0], spans[tile, 1] = min(spans[tile, 0], other), max(spans[tile, 1], other + 1)


@borrowing_kernel
def _gradients(
    stop: Array,
    row: _Row,
    memory: Array,
    factor: float,
    given: tuple[Array, ...],
    to_extras: Array,
    to_am: Array,
    to_lm: Array,
) -> None:
    """The bands' gradients count `factor` times, and are added up by position in `to_extras`."""
    (frames, classes), positions, (to_emit, to_blank, sums) = row.am.shape, len(row.lm), given
    by_frame, end = take(memory, 0, np.float64, (2, frames))
    own, end = take(memory, end, np.float64, (4, _padded(positions)))
    am_tops, am_blanks, lowest_gap = by_frame[0], by_frame[1], _lowest_gap(row)
    lm_tops, lm_blanks, blank_exps, per_sums = own[0], own[1], own[2], own[3]
    am_exps, end = take(memory, end, row.am.dtype, (frames, _padded(classes)))
    lm_exps, end = take(memory, end, row.am.dtype, (positions, _padded(classes)))
    products, end = take(memory, end, row.am.dtype, (TILE, _padded(classes)))
    weights, end = take(memory, end, row.am.dtype, (frames + TILE, positions + TILE))
    spans, end = take(memory, end, np.int64, (2, max(frames, positions) // TILE + 1, 2))
    live, end = take(memory, end, np.int64, (frames, 2))
    _exponentiate(row.am, 0, frames, am_tops, am_exps)
    _exponentiate(row.lm, 0, positions, lm_tops, lm_exps)
    for position in range(positions):
        lm_blanks[position] = 0.0
        blank_exps[position] = math.exp(row.lm[position, row.blank] - lm_tops[position])
    for tile in range(spans.shape[1]):
        spans[0, tile, 0] = spans[1, tile, 0] = frames + positions
        spans[0, tile, 1] = spans[1, tile, 1] = 0
    for at in range(0, weights.size, lanes.width(weights)):
        lanes.store(weights, at, 0.0)
    sizes = lanes.full(sums, 0.0)
    for time in range(frames):
        first = (row.begin + time) * sums.shape[1] + row.first
        for at in range(first, first + positions, lanes.width(sums)):
            both = lanes.load_until(to_emit, at, first + positions, 0.0)
            both = both + lanes.load_until(to_blank, at, first + positions, 0.0)
            both = lanes.maximum(both, 0.0 - both)
            sizes = lanes.maximum(lanes.if_above(np.inf, both, both, 0.0), sizes)
    # Most cells are far from every likely path, and weigh less than the last bit of the others.
    scale = lanes.largest(sizes)
    least = scale * row.eps / 1024
    for time in range(frames):
        frame = np.uint64(row.begin + time)
        emits, blanks = to_emit[frame, row.first :], to_blank[frame, row.first :]
        low, high, first = 0, positions, (row.begin + time) * sums.shape[1] + row.first
        while low < high and abs(emits[low]) + abs(blanks[low]) <= least:
            low += 1
        while low < high and abs(emits[high - 1]) + abs(blanks[high - 1]) <= least:
            high -= 1
        live[time, 0], live[time, 1], am_blanks[time] = low, high, 0.0
        for at in range(low, high, lanes.width(sums)):
            tops = lanes.load_until(lm_tops, at, high, 0.0) + am_tops[time]
            below = tops - lanes.load_until(sums, first + at, first + high, 0.0)
            lanes.store_until(per_sums, at, high, lanes.exp(below, NEGLIGIBLE))
        blank_exp = math.exp(row.am[time, row.blank] - am_tops[time])
        for position in range(np.uint64(low), np.uint64(high)):
            by_emit, by_blank = emits[position], blanks[position]
            if abs(by_emit) + abs(by_blank) <= least:
                continue
            weight, total = -(by_emit + by_blank), sums[frame, np.uint64(row.first) + position]
            share = blank_exp * blank_exps[position] * per_sums[position]
            if not lowest_gap < total - am_tops[time] - lm_tops[position] < np.inf:
                share = math.exp(row.am[time, row.blank] - total + row.lm[position, row.blank])
            elif least < abs(weight) <= scale:
                weights[time, position] = weight / scale * per_sums[position] * _PER_PRODUCT
                _widen(spans[0], time, int64(position))
                _widen(spans[1], int64(position), time)
            grad = by_blank + weight * share
            grad += by_emit if row.labels[position] == row.blank else 0.0
            am_blanks[time] += grad
            lm_blanks[position] += grad
    along, size = positions + TILE, scale * factor
    _gradient_of_one_side(weights, (along, 1), spans[0], am_exps, lm_exps, size, products, to_am)
    _gradient_of_one_side(weights, (1, along), spans[1], lm_exps, am_exps, size, products, to_lm)
    for time in range(frames):
        if is_set(stop):
            return
        frame = np.uint64(row.begin + time)
        for position in range(live[time, 0], live[time, 1]):
            index, spot = np.uint64(row.first + position), np.uint64(position)
            by_emit, by_blank = to_emit[frame, index], to_blank[frame, index]
            if abs(by_emit) + abs(by_blank) <= least:
                continue
            weight, label = -(by_emit + by_blank), np.uint64(row.labels[spot])
            if weights[time, spot] == 0.0 and not abs(weight) <= least:
                _add_cell(row, time, position, sums[frame, index], factor * weight, to_am, to_lm)
            to_am[time, label] += factor * by_emit
            to_lm[spot, label] += factor * by_emit
            to_extras[0, index] += by_emit
            to_extras[1, index] += by_blank
        to_am[time, row.blank] = factor * am_blanks[time]
    for position in range(positions):
        to_lm[position, row.blank] = factor * lm_blanks[position]


def _for_each_row(pairs: Pairs, work: Any) -> None:
    """Call work(index, row, memory), the largest rows first."""
    am, lm, labels, boundary = (x.numpy(force=True) for x in pairs[:4])
    edges, eps = boundary.tolist(), torch.finfo(pairs.am.dtype).eps
    cells = [(last + 1 - first) * (end - begin) for first, begin, last, end in edges]

    def run(index: int) -> None:
        first, begin, last, end = edges[index]
        own = slice(first, last + 1)
        vectors = am[index, begin:end], lm[index, own], labels[index, own]
        row = _Row(*vectors, pairs.blank, first, begin, eps)
        length, count, classes = (n + _PADDING for n in (end - begin, len(row.lm), am.shape[2]))
        size = (length + count) * classes + length * count
        work(index, row, scratch(size * am.itemsize // 8 + 8 * (length + count)))

    order = sorted(range(len(cells)), key=cells.__getitem__, reverse=True)
    run_jobs(run, order, sum(cells) * (am.shape[2] // 16 + 4))


def pair_bands(pairs: Pairs, scale: float, extras: Array) -> Array:
    """(3, B, T, S + 1). `extras` is (B, 2, S + 1)."""
    out = np.empty((3, *pairs.am.shape[:2], pairs.lm.shape[1]))

    def work(index: int, row: _Row, memory: Array) -> None:
        out[:2, index], out[2, index] = -np.inf, 0.0
        stoppably(_scores, row, memory, scale, extras[index], tuple(out[:, index]))

    _for_each_row(pairs, work)
    return out


def band_gradients(pairs: Pairs, bands: Sequence[Array], factors: Array) -> tuple[Array, ...]:
    """Those of am, lm and the extras. Only the first two have each row's finite factor in them."""
    to_am, to_lm = (np.empty(x.shape, f"f{x.element_size()}") for x in pairs[:2])
    to_extras = np.zeros((len(to_lm), 2, to_lm.shape[1]))

    def work(index: int, row: _Row, memory: Array) -> None:
        own, is_silent = [], factors[index] == 0  # even if the row is NaN
        for grad, begin, vectors in (to_am, row.begin, row.am), (to_lm, row.first, row.lm):
            end = begin if is_silent else begin + len(vectors)
            grad[index, :begin] = grad[index, end:] = 0.0
            own.append(grad[index, begin:end])
        if not is_silent:
            given = tuple([band[index] for band in bands])
            stoppably(_gradients, row, memory, factors[index], given, to_extras[index], *own)

    _for_each_row(pairs, work)
    return to_am, to_lm, to_extras


def pair_scores(pairs: Pairs) -> Tensors:
    extras = np.zeros((len(pairs.lm), 2, pairs.lm.shape[1]))
    return tensors_like(pairs.am, *pair_bands(pairs, 1.0, extras))


def pair_gradients(pairs: Pairs, given: Weighted) -> Tensors:
    bands = [array_of(band, np.float64) for band in given[:3]]
    return tensors_like(pairs.am, *band_gradients(pairs, bands, np.ones(len(pairs.am)))[:2])
