"""The log-softmax of a band's logits: one pass over them, and one more for the gradient.

A cell's classes seldom start on 16 bytes. So its *body*, the whole vectors of VECTOR logits among
them, is read by vector loads, and the few at its two *edges* one by one.
"""

import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.lattice import FEW_CLASSES, MANY_CLASSES, Softmax, Weighted
from k2grad.runtime.function import Tensors
from k2grad.runtime.triton.launch import LOWEST, Kernel, bits_of, from_bits, helper, power_of_2
from k2grad.runtime.triton.softmax import (
    NO_TOP,
    add_columns,
    add_sums,
    add_term,
    exp,
    log1p,
    own_gradient,
    times,
    widened,
)

_TURNS = tl.constexpr(4)  # the loads that a thread has under way at once
_PICKS = tl.constexpr(32)


@helper
def _tile_of_cells(
    count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    frame_stride: tl.tensor,
    position_stride: tl.tensor,
    CELLS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's row, its cells, which of them exist, and where their logits start."""
    tiles = (count.to(tl.int32) + CELLS - 1) // CELLS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    own = tl.program_id(0) % tiles * CELLS + tl.arange(0, CELLS)
    start = row * row_stride + own.to(tl.int64) * position_stride
    if frame_stride != width * position_stride:
        start += (own // width.to(tl.int32)).to(tl.int64) * (frame_stride - width * position_stride)
    return row, row * count + own, own < count, start


@helper
def _body(begin: tl.tensor, size: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The number of logits before the body, where it starts, and its size."""
    start = (begin + (VECTOR - 1)) // VECTOR * VECTOR
    lead = (start - begin).to(tl.int32)
    return lead, start, (size - lead) // VECTOR * VECTOR


@helper
def _edges(
    lead: tl.tensor, body: tl.tensor, size: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    turn = tl.arange(0, 2 * VECTOR)[None, :]
    column = tl.where(turn < lead[:, None], turn, turn + body[:, None])
    return column, column < size


@helper
def _sum_of_row(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top, rest = add_columns(tl.where(x > NO_TOP, x, NO_TOP), tl.where(x == x, 0.0, x))
    return top, rest


@helper
def _log_softmax(address: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    """Of the few logits of each cell's durations."""
    x = widened(tl.load(address, is_read, float("-inf")))
    top, rest = _sum_of_row(x)
    is_dead = (top < LOWEST) & (rest == rest)
    return tl.where(is_dead[:, None], float("-inf"), (x - top[:, None]) - log1p(rest)[:, None])


@Kernel
def softmax_forward(
    emit_band: tl.tensor,
    blank_band: tl.tensor,
    normalizers: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    picks: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    first: tl.int64,
    durations: tl.int64,
    num_picks: tl.int64,
    pick_row_stride: tl.int64,
    pick_frame_stride: tl.int64,
    VECTOR: tl.constexpr,
    CLASSES: tl.constexpr,
    CELLS: tl.constexpr,
    DURATIONS: tl.constexpr,
) -> None:
    """Grid (rows x tiles of a row's `count` cells)."""
    row, cell, exists, start = _tile_of_cells(
        count, width, row_stride, frame_stride, position_stride, CELLS
    )
    label = tl.load(labels + cell, exists, -1)
    is_real, size = label >= 0, (classes - durations - first).to(tl.int32)
    step = 1 if VECTOR > 1 else class_stride.to(tl.int64)
    to_emit = tl.load(logits + start + label * step, is_real, float("-inf")).to(tl.float64)
    to_stay = tl.load(logits + start + blank * step, is_real, float("-inf")).to(tl.float64)
    start += first * step
    lead, begin, body = _body(start, size, VECTOR)
    ends = tl.where(is_real, body, 0)[:, None] // VECTOR * VECTOR
    tops = widened(tl.zeros((CELLS, CLASSES), logits.dtype.element_ty)) + NO_TOP
    rests, low = tl.zeros_like(tops), 0
    while low < size:
        for turn in tl.static_range(_TURNS):
            column = (low + turn * CLASSES + tl.arange(0, CLASSES))[None, :]
            x = tl.load(logits + begin[:, None] + column * step, column < ends, float("-inf"))
            tops, rests = add_term(tops, rests, widened(x))
        low += _TURNS * CLASSES
    top, rest = add_columns(tops, rests)
    if VECTOR > 1:
        column, is_edge = _edges(lead, body, size, VECTOR)
        x = tl.load(logits + start[:, None] + column, is_edge & is_real[:, None], float("-inf"))
        edge_top, edge_rest = _sum_of_row(widened(x))
        top, rest = add_sums(top, rest, edge_top, edge_rest)
    normalizer = top.to(tl.float64) + log1p(rest).to(tl.float64)
    is_dead = normalizer < tl.full((), LOWEST, tl.float64)
    emit = tl.where(is_dead, float("-inf"), to_emit - normalizer)
    stay = tl.where(is_dead, float("-inf"), to_stay - normalizer)
    emit, stay = tl.where(label < first, to_emit, emit), tl.where(blank < first, to_stay, stay)
    if picks is not None:
        picks += row * pick_row_stride + (cell - row * count) * pick_frame_stride
        top, log_sum, low = top[:, None], log1p(rest)[:, None], 0
        while low < num_picks:
            turns = low + tl.arange(0, _PICKS)[None, :]
            is_pick = exists[:, None] & (turns < num_picks)
            address = logits + start[:, None] + tl.load(picks[:, None] + turns, is_pick, 0) * step
            score = (widened(tl.load(address, is_pick, 0.0)) - top) - log_sum
            score = tl.where(is_dead[:, None], float("-inf"), score)
            tl.store(emit_band + cell[:, None] * num_picks + turns, score, is_pick)
            low += _PICKS
    elif DURATIONS:
        turns = tl.arange(0, DURATIONS)[None, :]
        at, is_arc = cell[:, None] * durations + turns, exists[:, None] & (turns < durations)
        address = logits + (start + size * step)[:, None] + turns * step
        extra = _log_softmax(address, is_arc & is_real[:, None]).to(tl.float64)
        tl.store(emit_band + at, emit[:, None] + extra, is_arc)
        tl.store(blank_band + at, stay[:, None] + extra, is_arc)
    else:
        tl.store(emit_band + cell, emit, exists)
        tl.store(blank_band + cell, stay, exists)
    tl.store(normalizers + cell, tl.where(is_dead, 0.0, normalizer), exists)


@helper
def _clamped(grad: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(grad > bound, bound, tl.where(grad < -bound, -bound, grad))


@Kernel
def softmax_backward(
    out: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    emit_grads: tl.tensor,
    blank_grads: tl.tensor,
    normalizers: tl.tensor,
    weights: tl.tensor,
    bounds: tl.tensor,
    picks: tl.tensor,
    weight_stride: tl.int64,
    scale_bits: tl.int64,
    emit_scale_bits: tl.int64,
    count: tl.int64,
    width: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    first: tl.int64,
    durations: tl.int64,
    num_picks: tl.int64,
    pick_row_stride: tl.int64,
    pick_frame_stride: tl.int64,
    VECTOR: tl.constexpr,
    CLASSES: tl.constexpr,
    CELLS: tl.constexpr,
    DURATIONS: tl.constexpr,
) -> None:
    """Grid (rows x tiles of cells): grad = onehots - (to_emit + to_blank) * softmax(logits).

    Of the classes before `first`, it writes only the label and the blank.
    """
    row, cell, exists, start = _tile_of_cells(
        count, width, row_stride, frame_stride, position_stride, CELLS
    )
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    label, size = tl.load(labels + cell, exists, -1), (classes - durations - first).to(tl.int32)
    is_real, step = label >= 0, 1 if VECTOR > 1 else class_stride.to(tl.int64)
    normalizer, weight = tl.load(normalizers + cell, exists, 0.0), from_bits(scale_bits).to(kind)
    if weights is not None:
        weight *= tl.load(weights + row * weight_stride).to(kind)
    if picks is not None:
        emit_grads += cell[:, None] * num_picks
        sums, low = tl.zeros((CELLS, _PICKS), kind), 0
        while low < num_picks:
            turns = low + tl.arange(0, _PICKS)[None, :]
            sums += tl.load(emit_grads + turns, is_real[:, None] & (turns < num_picks), 0.0)
            low += _PICKS
        to_emit, to_blank = tl.zeros((CELLS,), kind), tl.sum(sums, 1)
    elif DURATIONS:
        turns = tl.arange(0, DURATIONS)[None, :]
        at, is_arc = cell[:, None] * durations + turns, exists[:, None] & (turns < durations)
        emits = times(tl.load(emit_grads + at, is_arc & is_real[:, None], 0.0).to(kind), weight)
        blanks = times(tl.load(blank_grads + at, is_arc & is_real[:, None], 0.0).to(kind), weight)
        to_emit, to_blank = tl.sum(emits, 1), tl.sum(blanks, 1)
        address = logits + (start + size * step)[:, None] + turns * step
        shares = exp(_log_softmax(address, is_arc & is_real[:, None]))
        to_durations = emits + blanks - times((to_emit + to_blank)[:, None], shares)
        tl.store(out + (cell * classes + size)[:, None] + turns, to_durations, is_arc)
    else:
        to_emit = times(tl.load(emit_grads + cell, exists, 0.0).to(kind), weight)
        to_blank = times(tl.load(blank_grads + cell, exists, 0.0).to(kind), weight)
    to_emit *= from_bits(emit_scale_bits).to(kind)
    to_blank = tl.where(is_real, to_blank + tl.where(label == blank, to_emit, 0.0), 0.0)
    to_emit = tl.where(is_real & (label != blank), to_emit, 0.0)
    by_emit, by_blank = (
        tl.where(label < first, 0.0, to_emit),
        tl.where(blank < first, 0.0, to_blank),
    )
    emit = tl.load(logits + start + label * step, is_real, 0.0).to(tl.float64) - normalizer
    stay = tl.load(logits + start + blank * step, is_real, 0.0).to(tl.float64) - normalizer
    to_emit = tl.where(label < first, to_emit, own_gradient(by_emit, by_blank, emit.to(kind)))
    to_blank = tl.where(blank < first, to_blank, own_gradient(by_blank, by_emit, stay.to(kind)))
    shift = normalizer.to(kind)
    factor = times(-(by_emit + by_blank), exp((shift.to(tl.float64) - normalizer).to(kind)))
    # A cell with no gradient is not read, and its zeros come of exp(-inf).
    is_read = ~(factor == 0.0)
    shift, factor = tl.where(is_read, shift, 0.0)[:, None], factor[:, None]
    if bounds is not None:
        bound = tl.load(bounds + row).to(kind)
        to_emit, to_blank = _clamped(to_emit, bound), _clamped(to_blank, bound)

    start += first * step
    lead, begin, body = _body(start, size, VECTOR)
    # With vectors, the logits are contiguous too.
    own_begin = begin if VECTOR > 1 else cell * classes + first
    read_ends = tl.where(is_read, body, 0)[:, None] // VECTOR * VECTOR
    ends, low = tl.where(exists, body, 0)[:, None] // VECTOR * VECTOR, 0
    while low < size:
        column = (low + tl.arange(0, CLASSES))[None, :]
        x = tl.load(logits + begin[:, None] + column * step, column < read_ends, float("-inf"))
        grad = exp(widened(x) - shift) * factor
        if bounds is not None:
            grad = _clamped(grad, bound)
        tl.store(out + own_begin[:, None] + column, grad, column < ends)
        low += CLASSES
    if VECTOR > 1:
        edge, is_edge = _edges(lead, body, size, VECTOR)
        y = tl.load(logits + start[:, None] + edge, is_edge & is_read[:, None], float("-inf"))
        edge_grad = exp(widened(y) - shift) * factor
        if bounds is not None:
            edge_grad = _clamped(edge_grad, bound)
        tl.store(out + start[:, None] + edge, edge_grad, is_edge & exists[:, None])
    tl.debug_barrier()  # other threads have written the entries that are now replaced
    if picks is not None:
        picks += row * pick_row_stride + (cell - row * count) * pick_frame_stride
        low = 0
        while low < num_picks:
            turns = low + tl.arange(0, _PICKS)[None, :]
            is_pick = is_real[:, None] & (turns < num_picks)
            pick = tl.load(picks[:, None] + turns, is_pick, blank)
            is_pick &= (turns == 0) | (pick != blank)
            address = logits + start[:, None] + pick * step
            z = widened(tl.load(address, is_pick & is_read[:, None], float("-inf")))
            own = tl.load(emit_grads + turns, is_pick, 0.0) + exp(z - shift) * factor
            tl.store(out + cell[:, None] * classes + pick, own, is_pick)
            low += _PICKS
    else:
        tl.store(out + cell * classes + blank, to_blank, is_real)
        tl.store(out + cell * classes + label, to_emit, is_real & (label != blank))


def _vector(logits: Tensor, size: int, is_dense: bool) -> int:
    if size < FEW_CLASSES or not is_dense or logits.data_ptr() & 15:
        return 1
    return 16 // logits.element_size()


def _launch(
    kernel: Kernel,
    tensors: tuple[object, ...],
    softmax: Softmax,
    vector: int,
    lanes: int,
    cells: int,
) -> None:
    logits, _, blank, first, durations, picks = softmax
    rows, frames, width, classes = logits.shape
    count = frames * width
    of_picks = (0, 0, 0) if picks is None else (picks.shape[2], *picks.stride()[:2])
    kernel(
        rows * -(-count // cells), *tensors, count, width, *logits.stride(), classes, blank, first,
        durations, *of_picks, vector, lanes, cells, durations and power_of_2(durations),
    )  # fmt: skip


def softmax_scores(softmax: Softmax) -> Tensors:
    logits = softmax.logits.resolve_neg()
    size = logits.shape[3] - softmax.first - softmax.durations
    bands = softmax.empty_bands()
    vector = _vector(logits, size, logits.stride(3) == 1)
    lanes = 4 if size < FEW_CLASSES else 32 if size > MANY_CLASSES or vector == 1 else 8
    tensors = *bands, logits, softmax.labels, softmax.picks
    _launch(softmax_forward, tensors, softmax, vector, lanes * vector, 128 // lanes)
    return bands


def softmax_gradient(softmax: Softmax, given: Weighted, bounds: Tensor | None) -> Tensor:
    logits = softmax.logits.resolve_neg()
    size = logits.shape[3] - softmax.first - softmax.durations
    grad = logits.new_empty(logits.shape)
    if softmax.first:
        grad[..., : softmax.first].zero_()
    vector = _vector(logits, size, logits.is_contiguous())
    lanes, cells = (32, 32) if size < FEW_CLASSES else (128, 16) if vector == 1 else (256, 16)
    scales = bits_of(given.scale), bits_of(1.0 + given.fastemit_lambda)
    tensors = grad, logits, softmax.labels, *given[:4], bounds, softmax.picks, given.stride, *scales
    _launch(softmax_backward, tensors, softmax, vector, lanes, cells)
    return grad
