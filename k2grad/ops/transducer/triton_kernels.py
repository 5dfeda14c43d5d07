"""Launches the transducer's Triton kernels. None of them waits for the device."""

from typing import Any

import torch
from torch import Tensor

from k2grad.ops.transducer import torch_kernels, triton_softmax, triton_sweeps
from k2grad.ops.transducer.lattice import Lattice, Pairs, Softmax, empty_bands
from k2grad.ops.transducer.torch_kernels import best_windows, weigh
from k2grad.runtime.fused import Tensors
from k2grad.runtime.triton.launch import power_of_2

__all__ = ["best_windows", "weigh"]

_LOGITS_IN_TILE = 2048


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def sums(lattice: Lattice, slopes: bool, direction: Tensors | None) -> Tensors:
    if direction is not None:
        return torch_kernels.sums(lattice, slopes, direction)
    emit, blank, starts, boundary = (x.contiguous() for x in lattice[:4])
    (rows, frames, width), (_, emit_frames, emit_width) = blank.shape, emit.shape
    history = blank.new_empty((1 + slopes, rows, emit_frames, width), dtype=torch.float64)
    totals, shares = history.new_empty(rows), lattice.empty_slopes(slopes)
    arguments = (
        history, totals, emit, blank, starts, boundary,
        frames, emit_frames - frames, width, emit_width, int(lattice.is_regular),
    )  # fmt: skip
    triton_sweeps.sweep(rows, *arguments, tasks=1 + slopes)
    tiles = _tiles(emit_frames * width, triton_sweeps.TILE.value)
    triton_sweeps.occupancies(rows * tiles * slopes, *shares, *arguments, rows)
    return totals, *shares


def _over_cells(kernel: Any, softmax: Softmax, *tensors: Tensor) -> None:
    logits, labels, blank, first = softmax
    classes = min(max(power_of_2(logits.shape[3]), 16), _LOGITS_IN_TILE)
    cells, logits = _LOGITS_IN_TILE // classes, logits.resolve_neg()
    kernel(
        _tiles(labels.numel(), cells), *tensors, logits, labels, labels.numel(), *logits.shape[1:],
        *logits.stride(), blank, first, cells, classes,
    )  # fmt: skip


def softmax_scores(softmax: Softmax) -> Tensors:
    bands = empty_bands(softmax.logits, softmax.labels.shape)
    _over_cells(triton_softmax.scores, softmax, *bands)
    return bands


def softmax_gradient(softmax: Softmax, given: Tensors, bounds: Tensor) -> Tensor:
    grad = softmax.logits.new_empty(softmax.logits.shape)
    _over_cells(triton_softmax.gradient, softmax, grad, *given, bounds)
    return grad


def pair_scores(pairs: Pairs) -> Tensors:
    (rows, frames, classes), width = pairs.am.shape, pairs.lm.shape[1]
    bands, tile = empty_bands(pairs.am, (rows, frames, width)), triton_softmax.PAIR_TILE.value
    programs = rows * _tiles(frames, tile) * _tiles(width, tile)
    triton_softmax.pair_scores(programs, *bands, *pairs[:4], frames, width, classes, pairs.blank)
    return bands


def pair_gradients(pairs: Pairs, given: Tensors) -> Tensors:
    am, lm, labels, boundary, blank = pairs
    grads = []
    for own, other, is_lm in ((am, lm, False), (lm, am, True)):
        rows, size, classes = own.shape
        programs = rows * _tiles(size, triton_softmax.OWN_TILE.value)
        programs *= _tiles(classes, triton_softmax.CLASS_TILE.value)
        grads.append(own.new_empty(own.shape))
        triton_softmax.pair_gradient(
            programs, grads[-1], *given, own, other, labels, boundary,
            size, other.shape[1], classes, blank, is_lm,
        )  # fmt: skip
    return grads
