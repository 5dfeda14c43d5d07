"""Gives the CTC stencil its plan, and launches it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc import torch_kernels
from k2grad.ops.ctc import triton_sweeps as kernels
from k2grad.ops.ctc.graphs import as_graphs, without_counts
from k2grad.ops.ctc.targets import CtcSums, Targets
from k2grad.ops.ctc.totals import kernels as choice
from k2grad.ops.graph import totals as any_graph
from k2grad.runtime.arrays import Array
from k2grad.runtime.blocks import sweep_in_blocks
from k2grad.runtime.devices import upload
from k2grad.runtime.frames import Request
from k2grad.runtime.fused import Tensors
from k2grad.runtime.triton.launch import HAS_GATHER, power_of_2
from k2grad.runtime.triton.spread import spread

__all__ = ["align", "spread", "sums"]

CAVEAT = None if HAS_GATHER else "in a slower form, since tl.gather needs Triton 3.3"

# The positions that one program's registers hold. The sums of longer targets run as graphs.
MAX_SPAN = 4096
# Alignment splits a longer target than this among programs, for under OVERLAP frames a launch.
WINDOW, OVERLAP = 1024, 256
_MIN_SPAN = 32
_MAX_WARPS = 16


def _compiled_span(positions: int) -> int:
    return power_of_2(max(positions, _MIN_SPAN))


def _is_sound(log_probs: Tensor, positions: int, log_semiring: bool) -> bool:
    return choice.passes(log_probs.device, log_probs.dtype, _compiled_span(positions), log_semiring)


class _Stencil:
    def __init__(self, log_probs: Tensor, segments: Array, targets: Targets, slots: int) -> None:
        self.log_probs, self.count, self.slots = log_probs, len(segments), slots
        self.blank, self.span = targets.blank, max(targets.lengths.tolist()) + 1
        plan = np.concatenate((segments.ravel(), targets.starts, targets.lengths, targets.tokens))
        self.plan = upload(plan, log_probs.device)
        self.totals = log_probs.new_empty(self.count, dtype=torch.float64)
        # The columns, then each segment's runs of positions.
        self.tables = self.plan.new_empty(self.count * (3 * slots + self.span))

    def _arguments(self, history: Tensor, begin: int, end: int) -> tuple[Tensor | int, ...]:
        return (
            history, self.totals, self.tables, self.log_probs, self.plan, *self.log_probs.stride(),
            self.blank, self.slots, history.shape[2], self.span, begin, end,
        )  # fmt: skip

    def _sweep(self, arguments: tuple[Any, ...], is_log: bool, positions: int, tasks: int) -> None:
        span = _compiled_span(positions)
        warps = min(span // 32, _MAX_WARPS)
        exchange = None if HAS_GATHER else self.totals.new_empty(self.count * tasks * 2 * span)
        kernels.sweep(
            self.count, arguments[0], exchange, *arguments[1:], is_log, span, OVERLAP,
            tasks=tasks, warps=warps,
        )  # fmt: skip


class _Sums(_Stencil):
    def __init__(self, request: Request, targets: Targets) -> None:
        super().__init__(request.log_probs, request.segments, targets, request.slots)
        self.steps, gathers = request.num_frames, request.posteriors
        self.posteriors = self.log_probs.new_empty((self.count * gathers, self.steps, self.slots))
        sweep_in_blocks(
            self, self.totals, self.steps, 2 * self.span, gathers=gathers, log_semiring=True
        )

    def run(self, history: Tensor, begin: int, end: int) -> None:
        tasks = 3 if history.shape[0] == 2 else 1
        self._sweep(self._arguments(history, begin, end), True, self.span, tasks)

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        programs = self.count * -(-(end - begin) // kernels.FRAME_TILE.value)
        arguments = self._arguments(history, begin, end)
        kernels.collect(programs, self.posteriors, *arguments, self.count, self.steps)


class _BestPaths(_Stencil):
    labels: Tensor

    def run(self, history: Tensor, begin: int, end: int) -> None:
        windows = max(-(-(self.span - OVERLAP) // (WINDOW - OVERLAP)), 1)
        frames = OVERLAP - 1 if windows > 1 else end + 1
        for low in range(begin, max(end, 1), frames):
            _, *rest = self._arguments(history, low, min(low + frames, end))
            self._sweep(
                (history[:, :, low - begin :], *rest), False, min(self.span, WINDOW), windows
            )

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        # With no slots, `tables` is free to carry the states between blocks.
        kernels.trace_back(
            self.count, self.labels, self.tables, history, self.totals, self.plan, self.blank,
            self.labels.shape[1], history.shape[2], self.span, begin, end, warps=1,
        )  # fmt: skip


def sums(request: Request, targets: Targets) -> CtcSums:
    if request.direction is not None:
        return torch_kernels.sums(request, targets)
    span = max(targets.lengths.tolist(), default=MAX_SPAN) + 1
    if span > MAX_SPAN or not _is_sound(request.log_probs, span, True):
        graph_kernels = any_graph.kernels(request.log_probs.device)
        return without_counts(graph_kernels.sums(as_graphs(request, targets)))
    found = _Sums(request, targets)
    columns = found.tables.as_strided((found.count, found.slots), (found.slots, 1))
    if not request.posteriors:
        columns.zero_()
    segments = found.plan.as_strided((found.count, 3), (3, 1))
    return CtcSums(found.totals, found.posteriors, columns, segments)


def align(request: Request, targets: Targets) -> Tensors:
    log_probs, segments, *_ = request
    if not (
        len(segments) and _is_sound(log_probs, min(int(targets.lengths.max()) + 1, WINDOW), False)
    ):
        return torch_kernels.align(request, targets)
    paths = _BestPaths(log_probs, segments, targets, 0)
    paths.labels = paths.plan.new_full(log_probs.shape[:2], -1)
    steps = int(segments[:, 2].max())
    sweep_in_blocks(paths, paths.totals, steps, 2 * paths.span, gathers=True, log_semiring=False)
    return paths.labels, paths.totals
