"""Chooses a band, and gathers the decoder's vectors for it, with no wait for the device."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.transducer.triton_sweeps import read_row
from k2grad.runtime.function import Context, as_function
from k2grad.runtime.triton.launch import Kernel, helper
from k2grad.runtime.triton.softmax import widened
from k2grad.runtime.versions import is_transformed

_FRAMES, _STARTS, _SCAN = tl.constexpr(32), tl.constexpr(32), tl.constexpr(512)
_CELLS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)
_FAR = tl.constexpr(2**30)


@Kernel
def find_windows(
    out: tl.tensor,
    px: tl.tensor,
    py: tl.tensor,
    px_frames: tl.int64,
    frames: tl.int64,
    positions: tl.int64,
    width: tl.int64,
) -> None:
    """Grid (rows x tiles of frames): the first window with most blanks, less the emit into it."""
    length, count = frames.to(tl.int32), (positions - width + 1).to(tl.int32)
    tiles = (length + _FRAMES - 1) // _FRAMES
    row = (tl.program_id(0) // tiles).to(tl.int64)
    t = (tl.program_id(0) % tiles * _FRAMES + tl.arange(0, _FRAMES))[None, :]
    px, py = px + row * (positions - 1) * px_frames, py + row * positions * frames
    best = tl.full((_STARTS, _FRAMES), float("-inf"), py.dtype.element_ty)
    found, low = tl.zeros((_STARTS, _FRAMES), tl.int32), 0
    while low < count:
        start = (low + tl.arange(0, _STARTS))[:, None]
        is_window, score, offset = (start < count) & (t < length), tl.zeros_like(best), 0
        entering = tl.load(
            px + ((start - 1) * px_frames.to(tl.int32) + t), is_window & (start > 0), 0.0
        )
        while offset < width:
            score += tl.load(py + ((start + offset) * length + t), is_window, 0.0)
            offset += 1
        is_better = is_window & (score - entering > best)
        best, found = tl.where(is_better, score - entering, best), tl.where(is_better, start, found)
        low += _STARTS
    found = tl.min(tl.where(best == tl.max(best, 0)[None, :], found, _FAR), 0)[None, :]
    tl.store(out + row * frames + t, found, t < length)


@helper
def _least(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y)


@Kernel
def connect_windows(
    ranges: tl.tensor,
    wanted: tl.tensor,
    boundary: tl.tensor,
    frames: tl.int64,
    width: tl.int64,
    rise: tl.int64,
) -> None:
    """Grid (rows): `torch_kernels.connected_ranges`, from the last frame back."""
    row, across, rises = tl.program_id(0).to(tl.int64), width.to(tl.int32), rise.to(tl.int32)
    first, begin, last, end = read_row(boundary, row)
    left, lowest, least_slack = frames.to(tl.int32), _FAR, _FAR
    while left > 0:
        t = left - 1 - tl.arange(0, _SCAN)
        start = tl.maximum(
            tl.load(wanted + row * frames + t, t >= 0, _FAR).to(tl.int32), first - across + 1
        )
        start = tl.maximum(tl.where(t < end - 1, start, last - across + 1), 0)
        start = tl.minimum(tl.associative_scan(start, 0, _least), lowest)
        slack = tl.minimum(tl.associative_scan(rises * t - start, 0, _least), least_slack)
        lowest, least_slack = tl.min(start), tl.min(slack)
        start, offset = tl.minimum(rises * t - slack, first + rises * tl.maximum(t - begin, 0)), 0
        while offset < across:
            tl.store(ranges + (row * frames + t) * width + offset, start + offset, t >= 0)
            offset += 1
        left -= _SCAN


def best_windows(emit: Tensor, blank: Tensor, boundary: Tensor, width: int) -> Tensor:
    rows, positions, frames = blank.shape
    out = boundary.new_empty((rows, frames))
    find_windows(
        rows * -(-frames // _FRAMES.value), out, emit.contiguous(), blank.contiguous(),
        emit.shape[2], frames, positions, width,
    )  # fmt: skip
    return out


def connected_ranges(wanted: Tensor, boundary: Tensor, width: int, rise: int) -> Tensor:
    rows, frames = wanted.shape
    ranges = wanted.new_empty((rows, frames, width))
    connect_windows(rows, ranges, wanted.contiguous(), boundary, frames, width, rise)
    return ranges


@Kernel
def gather_vectors(
    out: tl.tensor,
    kept: tl.tensor,
    lm: tl.tensor,
    ranges: tl.tensor,
    count: tl.int64,
    positions: tl.int64,
    vectors: tl.int64,
    VECTOR: tl.constexpr,
) -> None:
    """Grid (rows x tiles of cells): out = lm[ranges], or NaN where `kept` then gets -1."""
    tiles, size = (count.to(tl.int32) + _CELLS - 1) // _CELLS, vectors.to(tl.int32) * VECTOR
    row = (tl.program_id(0) // tiles).to(tl.int64)
    own = (tl.program_id(0) % tiles * _CELLS + tl.arange(0, _CELLS))[:, None]
    s = tl.load(ranges + row * count + own, own < count, -1).to(tl.int64)
    is_position, low = (s >= 0) & (s < positions), 0
    tl.store(kept + row * count + own, tl.where(is_position, s, -1), own < count)
    lm, out = lm + (row * positions + s) * size, out + (row * count + own) * size
    while low < size:
        column = (low + tl.arange(0, _COLUMNS))[None, :]
        values = tl.load(lm + column, is_position & (column < size), float("nan"))
        tl.store(out + column, values, (own < count) & (column < size))
        low += _COLUMNS


@Kernel
def sum_vectors(
    out: tl.tensor,
    grad: tl.tensor,
    kept: tl.tensor,
    frames: tl.int64,
    width: tl.int64,
    positions: tl.int64,
    vectors: tl.int64,
    VECTOR: tl.constexpr,
) -> None:
    """Grid (rows x positions, tiles of columns): the sum of the cells that took that position."""
    size, across = vectors.to(tl.int32) * VECTOR, width.to(tl.int32)
    row, s = tl.program_id(0) // positions.to(tl.int32), tl.program_id(0) % positions.to(tl.int32)
    count, low = frames.to(tl.int32) * across, 0
    kept, grad = kept + row.to(tl.int64) * count, grad + row.to(tl.int64) * count * size
    lows, highs = tl.full((_SCAN,), _FAR, tl.int32), tl.full((_SCAN,), -1, tl.int32)
    while low < count:
        at = low + tl.arange(0, _SCAN)
        is_taken = tl.load(kept + at, at < count, -1) == s
        lows, highs = tl.where(is_taken, tl.minimum(lows, at), lows), tl.where(is_taken, at, highs)
        low += _SCAN
    begin, end = tl.min(lows) // across, (tl.max(highs) + across) // across
    column = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    sums = widened(tl.zeros((_CELLS, _COLUMNS), out.dtype.element_ty))
    while begin < end:
        # A frame of ranges from `get_rnnt_prune_ranges` takes a position once, so one turn does.
        t, done, more = (
            (begin + tl.arange(0, _CELLS))[:, None],
            tl.full((_CELLS, 1), -1, tl.int32),
            1,
        )
        while more > 0:
            taken, matches, offset = tl.zeros_like(done) + _FAR, tl.zeros_like(done), 0
            while offset < across:
                is_new = (tl.load(kept + t * across + offset, t < end, -1) == s) & (offset > done)
                taken = tl.where(is_new, tl.minimum(taken, offset), taken)
                matches, offset = matches + is_new.to(tl.int32), offset + 1
            cell = (t * across + taken).to(tl.int64)
            sums += widened(
                tl.load(grad + cell * size + column, (matches > 0) & (column < size), 0.0)
            )
            done, more = taken, tl.max(matches) - 1
        begin += _CELLS
    out += tl.program_id(0).to(tl.int64) * size
    tl.store(out + column, tl.sum(sums, 0)[None, :], column < size)


def _vectors(values: Tensor) -> tuple[int, int]:
    """The last axis as a number of vectors, and their size."""
    size, vector = values.shape[-1], 16 // values.element_size()
    return (size, 1) if size % vector else (size // vector, vector)


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
    (kept,), (rows, frames, width, size) = ctx.saved_tensors, grad.shape
    if torch.is_grad_enabled() or is_transformed():
        index = (kept.long() + 1).view(rows, -1, 1).expand(-1, -1, size)
        sums = grad.new_zeros((rows, ctx.positions + 1, size))
        return sums.scatter_add(1, index, grad.reshape(index.shape))[:, 1:], None
    out = grad.new_empty((rows, ctx.positions, size))
    sum_vectors(
        rows * ctx.positions, out, grad.contiguous().resolve_neg(), kept, frames, width,
        ctx.positions, *_vectors(grad), tasks=-(-size // _COLUMNS.value),
    )  # fmt: skip
    return out, None


class _PrunedLm:
    @staticmethod
    def forward(ctx: Context, lm: Tensor, ranges: Tensor) -> Tensor:
        (rows, frames, width), ctx.positions = ranges.shape, lm.shape[1]
        out = lm.new_empty((rows, frames, width, lm.shape[2]))
        kept = torch.empty(ranges.shape, dtype=torch.int32, device=lm.device)
        gather_vectors(
            rows * -(-frames * width // _CELLS.value), out, kept, lm.contiguous().resolve_neg(),
            ranges.contiguous(), frames * width, ctx.positions, *_vectors(lm),
        )  # fmt: skip
        ctx.save_for_backward(kept)
        return out

    backward = staticmethod(_backward)


# (lm, ranges) -> lm[b, ranges[b, t, r]], for eager calls on floats that are not empty.
pruned_lm: Callable[[Tensor, Tensor], Tensor] = as_function(_PrunedLm)
