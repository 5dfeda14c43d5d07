"""Checks and copies a call's integers in one launch, so that only a flag goes to the host."""

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.lattice import Targets
from k2grad.runtime.triton.launch import Kernel, helper

_TILE = tl.constexpr(512)


@helper
def _labels(
    symbols: tl.tensor, s: tl.tensor, first: tl.tensor, last: tl.tensor, blank: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_symbol = (s >= first) & (s < last)
    return tl.where(is_symbol, tl.load(symbols, is_symbol, 0).to(tl.int64), blank), is_symbol


@Kernel
def check_targets(
    flag: tl.tensor,
    labels: tl.tensor,
    boundary: tl.tensor,
    cells: tl.tensor,
    starts: tl.tensor,
    symbols: tl.tensor,
    given: tl.tensor,
    ranges: tl.tensor,
    row_stride: tl.int64,
    stride: tl.int64,
    tiles: tl.int64,
    count: tl.int64,
    frames: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    refused: tl.int64,
    positions: tl.int64,
) -> None:
    """Grid (rows x tiles): sets `flag` wherever `checks.py` would raise.

    No symbol may be the class `refused`, and no range may reach `positions`, unless they are -1.
    Whatever the integers hold, the copies keep the other kernels in bounds.
    """
    row = (tl.program_id(0) // tiles.to(tl.int32)).to(tl.int64)
    at = tl.program_id(0) % tiles.to(tl.int32) * _TILE + tl.arange(0, _TILE)
    first, begin, last, end = 0 * row, 0 * row, count.to(tl.int64), frames.to(tl.int64)
    if given is not None:
        first, begin = (
            tl.load(given + 4 * row).to(tl.int64),
            tl.load(given + 4 * row + 1).to(tl.int64),
        )
        last, end = (
            tl.load(given + 4 * row + 2).to(tl.int64),
            tl.load(given + 4 * row + 3).to(tl.int64),
        )
    is_fit = (first >= 0) & (first <= last) & (last <= count)
    is_fit = is_fit & (begin >= 0) & (begin <= end) & (end <= frames)
    first, last = tl.where(is_fit, first, 0), tl.where(is_fit, last, 0)
    begin, end = tl.where(is_fit, begin, 0), tl.where(is_fit, end, 0)
    edge = tl.where(at == 0, first, tl.where(at == 1, begin, tl.where(at == 2, last, end)))
    tl.store(boundary + 4 * row + at, edge, at < 4)

    symbols += row * row_stride
    label, is_symbol = _labels(symbols + at.to(tl.int64) * stride, at, first, last, blank)
    is_bad = (at == tl.where(is_fit, -1, 0)) | (label < 0) | (label >= classes)
    is_bad = is_bad | (is_symbol & (label == refused))
    tl.store(labels + row * (count + 1) + at, tl.where(is_bad, blank, label), at <= count)

    size, across = frames * width, tl.maximum(width.to(tl.int32), 1)
    t, s = at // across, (at % across).to(tl.int64)
    is_frame = (at < size) & (t >= begin) & (t < end)
    if ranges is not None:
        ranges += row * size + at
        kept = tl.load(ranges, at < size, 0).to(tl.int64)
        start = tl.load(ranges - s, is_frame, 0).to(tl.int64)
        tl.store(
            starts + row * frames + t,
            tl.minimum(tl.maximum(start, 0), count),
            (at < size) & (at % across == 0),
        )
        s += start
        is_bad = is_bad | (is_frame & ((kept != s) | (start < 0) | (start > count)))
        is_bad = is_bad | (((kept < 0) | (kept >= positions)) & (at < size * (positions >= 0)))
    label, _ = _labels(symbols + s * stride, s, first, last, blank)
    is_cell = is_frame & (s >= first) & (s <= last) & (label < classes)
    tl.store(cells + row * size + at, tl.where(is_cell, label, -1), at < size)
    tl.store(flag + 0 * at, 1, is_bad)


def flagged_targets(
    symbols: Tensor, boundary: Tensor | None, ranges: Tensor | None, sizes: tuple[int, ...]
) -> tuple[Tensor, Targets]:
    """`sizes` are the kernel's last six. The targets are only of use if the flag is 0."""
    (rows, count), (frames, width, *_) = symbols.shape, sizes
    flag = symbols.new_zeros((), dtype=torch.int64)
    found = Targets.empty(flag.new_empty((rows, 4)), count, frames, width, ranges is not None)
    tiles = -(-max(frames * width, count + 1) // _TILE.value)
    given = [x if x is None else x.contiguous() for x in (boundary, ranges)]
    check_targets(
        rows * tiles, flag, *found, symbols, *given, *symbols.stride(), tiles, count, *sizes
    )
    return flag, found
