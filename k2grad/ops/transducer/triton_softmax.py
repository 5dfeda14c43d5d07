"""The two log-softmaxes: of a band's logits, and of am + lm, which it sums class by class."""

import triton.language as tl

from k2grad.runtime.triton.launch import LOWEST, Kernel, helper

PAIR_TILE = tl.constexpr(32)  # frames, and positions
OWN_TILE, CLASS_TILE = tl.constexpr(16), tl.constexpr(64)
_BLOCK = tl.constexpr(8)  # terms that are summed before they move to float64


@helper
def _at_least_single(values: tl.tensor) -> tl.tensor:
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@helper
def _is_mask(scores: tl.tensor) -> tl.tensor:
    return scores.to(tl.float64) < tl.full((), LOWEST, tl.float64)


@helper
def _tile_of_cells(
    labels: tl.tensor,
    cells: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    frame_stride: tl.tensor,
    place_stride: tl.tensor,
    CELLS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's cells, their labels and rows, and where their logits start."""
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    row = cell // width // frames
    start = row * row_stride + cell // width % frames * frame_stride + cell % width * place_stride
    return cell, tl.load(labels + cell, cell < cells, -1), row, start


@helper
def _normalized(logit: tl.tensor, normalizer: tl.tensor) -> tl.tensor:
    return tl.where(_is_mask(normalizer), float("-inf"), logit - normalizer)


@helper
def _weighed_share(weight: tl.tensor, logit: tl.tensor, normalizer: tl.tensor) -> tl.tensor:
    """In float64, for the blank: its two terms can be large and cancel."""
    return tl.where(weight == 0.0, 0.0, weight * tl.exp(logit.to(tl.float64) - normalizer))


@Kernel
def scores(
    emit: tl.tensor,
    stay: tl.tensor,
    normalizers: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    cells: tl.int64,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    place_stride: tl.int64,
    class_stride: tl.int64,
    blank: tl.int64,
    first: tl.int64,
    CELLS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Grid (tiles of cells). It reads each logit once, and rescales the sum as the top rises."""
    cell, label, _, start = _tile_of_cells(
        labels, cells, frames, width, row_stride, frame_stride, place_stride, CELLS
    )
    is_real, class_stride = label >= 0, class_stride.to(tl.int64)
    top, sums = tl.full((CELLS,), float("-inf"), tl.float64), tl.zeros((CELLS,), tl.float64)
    low = first.to(tl.int64)
    while low < classes:
        column = low + tl.arange(0, CLASSES)[None, :]
        address = logits + start[:, None] + column * class_stride
        x = _at_least_single(tl.load(address, is_real[:, None] & (column < classes), float("-inf")))
        risen = tl.maximum(top, tl.max(tl.where(x == x, x, float("-inf")), 1).to(tl.float64))
        shift = tl.where(risen == float("-inf"), 0.0, risen)
        terms = tl.exp(x - shift.to(x.dtype)[:, None])
        # The top is summed apart, or in float32 it would round a confident model's rest away.
        lesser = tl.where(terms < 1.0, terms, 0.0)
        sums = sums * tl.exp(top - shift) + tl.sum(lesser, 1).to(tl.float64)
        sums += tl.sum(terms - lesser, 1).to(tl.float64)
        top = risen
        low += CLASSES
    normalizer = top + tl.log(sums)
    picked = tl.load(logits + start + label * class_stride, is_real, float("-inf")).to(tl.float64)
    tl.store(
        emit + cell, tl.where(label < first, picked, _normalized(picked, normalizer)), cell < cells
    )
    picked = tl.load(logits + start + blank * class_stride, is_real, float("-inf")).to(tl.float64)
    tl.store(
        stay + cell, tl.where(blank < first, picked, _normalized(picked, normalizer)), cell < cells
    )
    tl.store(normalizers + cell, tl.where(_is_mask(normalizer), 0.0, normalizer), cell < cells)


@Kernel
def gradient(
    out: tl.tensor,
    to_emit: tl.tensor,
    to_stay: tl.tensor,
    normalizers: tl.tensor,
    bounds: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    cells: tl.int64,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    frame_stride: tl.int64,
    place_stride: tl.int64,
    class_stride: tl.int64,
    blank: tl.int64,
    first: tl.int64,
    CELLS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Grid (tiles of cells)."""
    cell, label, row, start = _tile_of_cells(
        labels, cells, frames, width, row_stride, frame_stride, place_stride, CELLS
    )
    is_real = label >= 0
    by_emit, by_stay = tl.load(to_emit + cell, is_real, 0.0), tl.load(to_stay + cell, is_real, 0.0)
    to_sum = tl.where(label >= first, by_emit, 0.0) + tl.where(blank >= first, by_stay, 0.0)
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    normalizer = tl.load(normalizers + cell, is_real, 0.0)
    rounded = normalizer.to(kind)
    factor = (-to_sum * tl.exp(rounded.to(tl.float64) - normalizer)).to(kind)[:, None]
    bound = tl.load(bounds + row, is_real, 0.0).to(kind)[:, None]
    blank_logit = tl.load(logits + start + blank * class_stride.to(tl.int64), is_real, 0.0)
    by_stay -= _weighed_share(tl.where(blank >= first, to_sum, 0.0), blank_logit, normalizer)
    low = 0 * tl.program_id(0).to(tl.int64)
    while low < classes:
        column = low + tl.arange(0, CLASSES)[None, :]
        counts = (column >= first) & (column < tl.where(to_sum == 0.0, 0, classes)[:, None])
        x = tl.load(logits + start[:, None] + column * class_stride, counts, 0.0).to(kind)
        grad = tl.where(counts, tl.exp(x - rounded[:, None]) * factor, 0.0)
        grad = tl.where(column == blank, by_stay.to(kind)[:, None], grad)
        grad += tl.where(column == label[:, None], by_emit.to(kind)[:, None], 0.0)
        grad = tl.where(grad > bound, bound, tl.where(grad < -bound, -bound, grad))
        is_entry = (cell < cells)[:, None] & (column < classes)
        tl.store(out + cell[:, None] * classes + column, grad, is_entry)
        low += CLASSES


@helper
def _share_of_pair(x: tl.tensor, y: tl.tensor, top: tl.tensor) -> tl.tensor:
    """exp(x + y - top), with what the first sum rounded off put back."""
    rounded = x + y
    part = rounded - x
    error = (x - (rounded - part)) + (y - part)
    return tl.exp(rounded - top + tl.where(tl.abs(error) < 1.0, error, 0.0))


@Kernel
def pair_scores(
    emit: tl.tensor,
    stay: tl.tensor,
    normalizers: tl.tensor,
    am: tl.tensor,
    lm: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
) -> None:
    """Grid (rows x tiles of frames x tiles of positions)."""
    program = tl.program_id(0).to(tl.int64)
    down, across = (frames + PAIR_TILE - 1) // PAIR_TILE, (width + PAIR_TILE - 1) // PAIR_TILE
    row = program // across // down
    t = (program // across % down * PAIR_TILE + tl.arange(0, PAIR_TILE))[:, None]
    s = (program % across * PAIR_TILE + tl.arange(0, PAIR_TILE))[None, :]
    is_frame = (t >= tl.load(boundary + 4 * row + 1)) & (t < tl.load(boundary + 4 * row + 3))
    is_position = (s >= tl.load(boundary + 4 * row)) & (s <= tl.load(boundary + 4 * row + 2))
    is_real = is_frame & is_position
    by_frame, by_position = am + (row * frames + t) * classes, lm + (row * width + s) * classes
    count, column = classes.to(tl.int64) * tl.max(is_real.to(tl.int64)), 0 * row
    top = tl.full((PAIR_TILE, PAIR_TILE), float("-inf"), am.dtype.element_ty)
    while column < count:
        both = tl.load(by_frame + column, is_frame, 0.0)
        both += tl.load(by_position + column, is_position, 0.0)
        top = tl.where(both > top, both, top)
        column += 1
    shift = tl.where(top == float("-inf"), 0.0, top)
    # The blank's term is in float64, or it would round a confident model's other terms away.
    blanks = tl.load(by_frame + blank, is_frame, 0.0).to(tl.float64)
    blanks += tl.load(by_position + blank, is_position, 0.0).to(tl.float64)
    sums, column = tl.exp(blanks - shift.to(tl.float64)), 0 * row
    while column < count:
        block = tl.zeros_like(top)
        for _ in tl.static_range(_BLOCK):
            x = tl.load(by_frame + column, column < count * is_frame, float("-inf"))
            y = tl.load(by_position + column, column < count * is_position, 0.0)
            block += tl.where(column == blank, 0.0, _share_of_pair(x, y, shift))
            column += 1
        sums += block.to(tl.float64)
    normalizer = tl.where(is_real, top.to(tl.float64) + tl.log(sums), float("-inf"))
    at, is_cell = (row * frames + t) * width + s, (t < frames) & (s < width)
    label = tl.load(labels + row * width + s, is_position, 0)
    picked = tl.load(by_frame + label, is_real, 0.0).to(tl.float64)
    picked += tl.load(by_position + label, is_position, 0.0).to(tl.float64)
    tl.store(emit + at, _normalized(picked, normalizer), is_cell)
    tl.store(stay + at, _normalized(blanks, normalizer), is_cell)
    tl.store(normalizers + at, tl.where(_is_mask(normalizer), 0.0, normalizer), is_cell)


@Kernel
def pair_gradient(
    out: tl.tensor,
    to_emit: tl.tensor,
    to_stay: tl.tensor,
    normalizers: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    own_size: tl.int64,
    other_size: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    IS_LM: tl.constexpr,
) -> None:
    """Grid (rows x tiles of own vectors x tiles of classes): the gradient of am, or that of lm."""
    program = tl.program_id(0).to(tl.int64)
    kind: tl.constexpr = own.dtype.element_ty
    down, across = (own_size + OWN_TILE - 1) // OWN_TILE, (classes + CLASS_TILE - 1) // CLASS_TILE
    row = program // across // down
    i = (program // across % down * OWN_TILE + tl.arange(0, OWN_TILE))[:, None]
    column = (program % across * CLASS_TILE + tl.arange(0, CLASS_TILE))[None, :]
    own_axis: tl.constexpr = 0 if IS_LM else 1
    edges = boundary + 4 * row
    is_own = (i >= tl.load(edges + own_axis)) & (i < tl.load(edges + own_axis + 2) + 1 - own_axis)
    j, end = tl.load(edges + 1 - own_axis), tl.load(edges + 3 - own_axis) + own_axis
    end *= tl.max(is_own.to(tl.int64))
    at = (row * own_size + i) * classes + column
    x = tl.load(own + at, is_own & (column < classes), 0.0)
    own_blank = tl.load(own + (row * own_size + i) * classes + blank, is_own, 0.0).to(tl.float64)
    grad, blank_grad = tl.zeros((OWN_TILE, CLASS_TILE), kind), tl.zeros((OWN_TILE, 1), tl.float64)
    while j < end:
        if IS_LM:
            cell = (row * other_size + j) * own_size + i
            label = tl.load(labels + row * own_size + i, is_own, 0)
        else:
            cell = (row * own_size + i) * other_size + j
            label = tl.load(labels + row * other_size + j)
        by_emit, by_stay = (
            tl.load(to_emit + cell, is_own, 0.0),
            tl.load(to_stay + cell, is_own, 0.0),
        )
        to_sum, normalizer = (by_emit + by_stay).to(kind), tl.load(normalizers + cell, is_own, 0.0)
        rounded = normalizer.to(kind)
        factor = -to_sum * tl.exp((rounded.to(tl.float64) - normalizer).to(kind))
        y = tl.load(other + (row * other_size + j) * classes + column, column < classes, 0.0)
        grad += tl.where(to_sum == 0.0, 0.0, _share_of_pair(x, y, rounded) * factor)
        grad += tl.where(column == label, by_emit.to(kind), 0.0)
        logit = own_blank + tl.load(other + (row * other_size + j) * classes + blank).to(tl.float64)
        blank_grad += by_stay + tl.where(label == blank, by_emit, 0.0)
        blank_grad -= _weighed_share(by_emit + by_stay, logit, normalizer)
        j += 1
    grad = tl.where(column == blank, blank_grad.to(kind), grad)
    tl.store(out + at, grad, (i < own_size) & (column < classes))
