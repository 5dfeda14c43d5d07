"""A log-softmax of which two classes matter: one pass over the logits, and one for the gradient."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.transducer.lattice import Softmax, Weighted
from k2grad.ops.transducer.torch_kernels import pieces
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import Tensors
from k2grad.runtime.numba import lanes
from k2grad.runtime.numba.frames import array_of, tensors_like
from k2grad.runtime.numba.jit import borrowing_kernel, inlined
from k2grad.runtime.numba.packs import prefetch
from k2grad.runtime.numba.threads import run_in_parts
from k2grad.runtime.scores import LOWEST

# A term this far below the largest counts as 0. Its exp is still a normal float32.
NEGLIGIBLE = -80.0
# Sums move to float64 after this many terms, so that the number of classes costs no precision.
BLOCK = 512
_JOB = 1 << 20  # the most logits in one, which is also how soon Ctrl-C works
_TINY = {size: 4 * float(np.finfo(f"f{size}").tiny) for size in (4, 8)}
_UNBOUNDED = np.array([np.inf])  # as one row


@inlined
def largest(values: Array, begin: int, end: int) -> float:
    """It passes over NaN."""
    top = lanes.full(values, -np.inf)
    for at in range(begin, end, lanes.width(values)):
        top = lanes.maximum(lanes.load_until(values, at, end, -np.inf), top)
    return float(lanes.largest(top))


@inlined
def _log_sum_exp(values: Array, begin: int, end: int, ahead: int) -> float:
    """-inf if all the values are masks. It starts to load those `ahead` of them."""
    top, total = largest(values, begin, end), 0.0
    shift = lanes.full(values, 0.0 if top < LOWEST else top)
    for low in range(begin, end, BLOCK):
        # The top is summed apart, or in float32 it would round a confident model's rest away.
        tops = rest = lanes.full(values, 0.0)
        for at in range(low, min(low + BLOCK, end), lanes.width(values)):
            prefetch(values, at + ahead)
            shifted = lanes.load_until(values, at, end, -np.inf) - shift
            terms = lanes.exp(shifted, NEGLIGIBLE)
            lesser = lanes.if_above(0.0, shifted, terms, 0.0)
            tops, rest = tops + (terms - lesser), rest + lesser
        total += lanes.total(tops) + lanes.total(rest)
    return top + math.log(total)


@inlined
def _normalized(logit: float, normalizer: float) -> float:
    return -np.inf if normalizer == -np.inf else np.float64(logit) - normalizer


@borrowing_kernel
def _scores(
    logits: Array,
    labels: Array,
    blank: int,
    first: int,
    durations: int,
    picks: Array | None,
    bands: tuple[Array, Array],
    normalizers: Array,
    begin: int,
    end: int,
) -> None:
    size, classes = logits.shape[1], logits.shape[1] - durations
    for cell in range(begin, end):
        label, start = labels[cell], cell * size
        emit, stay, normalizer, of_durations = -np.inf, -np.inf, -np.inf, -np.inf
        if label >= 0:
            normalizer = _log_sum_exp(logits, start + first, start + classes, 2 * size)
            emit = _normalized(logits[cell, label], 0.0 if label < first else normalizer)
            stay = _normalized(logits[cell, blank], 0.0 if blank < first else normalizer)
            if durations:
                of_durations = _log_sum_exp(logits, start + classes, start + size, 0)
        if picks is not None:
            own = picks[cell // picks.shape[1], cell % picks.shape[1]]
            for i in range(len(own)):
                bands[0][cell, i] = _normalized(logits[cell, np.uint64(own[i])], normalizer)
        else:
            for i in range(max(durations, 1)):
                extra = _normalized(logits[cell, classes + i], of_durations) if durations else 0.0
                bands[0][cell, i], bands[1][cell, i] = emit + extra, stay + extra
        normalizers[cell] = 0.0 if normalizer == -np.inf else normalizer


@borrowing_kernel
def _gradient(
    logits: Array,
    labels: Array,
    blank: int,
    first: int,
    durations: int,
    picks: Array | None,
    given: tuple[Array, Array],
    normalizers: Array,
    emit_scale: float,
    tiny: float,
    bounds: Array,
    out: Array,
    begin: int,
    end: int,
) -> None:
    size, width = logits.shape[1], lanes.width(logits)
    cells_in_row, classes = len(labels) // len(bounds), size - durations
    for cell in range(begin, end):
        label, start, stop = labels[cell], cell * size, cell * size + classes
        to_emit = to_blank = 0.0
        for i in range(given[0].shape[1] if label >= 0 else 0):
            to_emit += given[0][cell, i]
            if picks is None:
                to_blank += given[1][cell, i]
        if durations:
            to_all = 0.0 if abs(to_emit + to_blank) < tiny else to_emit + to_blank
            of_durations = _log_sum_exp(logits, stop, start + size, 0) if to_all else 0.0
            for i in range(durations):
                grad = given[0][cell, i] + given[1][cell, i] if label >= 0 else 0.0
                if to_all:
                    grad -= to_all * math.exp(_normalized(logits[cell, classes + i], of_durations))
                out[cell, classes + i] = 0.0 if abs(grad) < tiny else grad
        to_emit *= emit_scale
        to_sum = (to_emit if label >= first else 0.0) + (to_blank if blank >= first else 0.0)
        if abs(to_sum) < tiny:
            for at in range(start, stop, width):
                lanes.store_until(out, at, stop, 0.0)
        else:
            rounded = np.float64(logits.dtype.type(normalizers[cell]))
            factor = -to_sum * math.exp(rounded - normalizers[cell])
            lowest = math.log(tiny / min(abs(factor), 1.0))  # so that no product is denormal
            for at in range(start, stop, width):
                prefetch(logits, at + 2 * size)
                share = lanes.exp(lanes.load_until(logits, at, stop, 0.0) - rounded, lowest)
                lanes.store_until(out, at, stop, share * factor)
            for column in range(first):
                out[cell, column] = 0.0
        if label < 0:
            continue
        if picks is not None:
            own = picks[cell // picks.shape[1], cell % picks.shape[1]]
            to_emit, to_blank = 0.0, given[0][cell, 0]
            for i in range(1, len(own)):
                if not abs(given[0][cell, i]) < tiny:
                    out[cell, np.uint64(own[i])] += given[0][cell, i]
        if blank >= first and to_sum != 0.0:  # in float64, as the two terms can be large and cancel
            to_blank -= to_sum * math.exp(logits[cell, blank] - normalizers[cell])
        out[cell, blank] = 0.0 if abs(to_blank) < tiny else to_blank
        if not abs(to_emit) < tiny:
            out[cell, label] += to_emit
        bound = bounds[cell // cells_in_row]
        if bound < np.inf:
            for at in range(start, stop, width):
                free = lanes.load_until(out, at, stop, 0.0)
                held = lanes.maximum(-bound, lanes.if_above(free, bound, bound, free))
                lanes.store_until(out, at, stop, held)


def _run(work: Callable[..., None], softmax: Softmax, *rest: object) -> None:
    logits, labels, *numbers, picks = softmax
    rest = None if picks is None else picks.numpy(force=True), *rest
    cells = logits.numpy(force=True).reshape(-1, classes := logits.shape[3])
    run = partial(work, cells, labels.numpy(force=True).ravel(), *numbers, *rest)
    run_in_parts(run, len(cells), cells.size // 4, _JOB // classes + 1)


def _by_cell(band: Array) -> Array:
    return band.reshape(-1, band.shape[3] if band.ndim == 4 else 1)


def _is_readable(logits: Tensor) -> bool:
    return logits.dtype in (torch.float32, torch.float64) and logits.is_contiguous()


def softmax_scores(softmax: Softmax) -> Tensors:
    shape, picks = tuple(softmax.labels.shape), softmax.picks
    arcs = (*shape, softmax.durations) if softmax.durations else shape
    bands = [np.empty(arcs), np.empty(arcs), np.empty(shape)]
    if picks is not None:
        bands[0] = np.empty((*shape, picks.shape[2]), f"f{max(softmax.logits.element_size(), 4)}")
    if _is_readable(softmax.logits):
        _run(_scores, softmax, (_by_cell(bands[0]), _by_cell(bands[1])), bands[2].ravel())
    else:
        for at, piece in pieces(softmax):
            for band, part in zip(bands, softmax_scores(piece), strict=True):
                band[at] = part.numpy(force=True)
    return tensors_like(softmax.logits, *bands)


def softmax_gradient(softmax: Softmax, given: Weighted, bounds: Tensor | None) -> Tensor:
    # NumPy asks for huge pages, which cost a fraction of torch's to fault in.
    logits, shape, size = softmax.logits, softmax.logits.shape, softmax.logits.element_size()
    if _is_readable(logits):
        emit, blank, normalizers = [band.contiguous().numpy(force=True) for band in given[:3]]
        limits = _UNBOUNDED if bounds is None else array_of(bounds, np.float64)
        out, options = np.empty(shape, f"f{size}"), (1 + given.fastemit_lambda, _TINY[size], limits)
        bands = _by_cell(emit), _by_cell(blank)
        _run(_gradient, softmax, bands, normalizers.ravel(), *options, _by_cell(out))
        return tensors_like(logits, out)[0]
    grad = torch.from_numpy(np.empty(shape, f"i{size}")).view(logits.dtype)
    for at, piece in pieces(softmax):
        part = Weighted._make([band[at] for band in given[:3]] + list(given[3:]))
        grad[at] = softmax_gradient(piece, part, None if bounds is None else bounds[at[0]])
    return grad.to(logits.device)
