"""Gives the CTC stencil its plan, and launches it."""

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.ctc import torch_kernels, triton_sweeps
from k2grad.ops.ctc import triton_posteriors as kernels
from k2grad.ops.ctc.graphs import as_graphs, without_counts
from k2grad.ops.ctc.targets import Call, CtcSums, Targets, targets_from
from k2grad.ops.ctc.totals import kernels as choice
from k2grad.ops.ctc.triton_tables import sums_in, table_size
from k2grad.ops.graph import totals as any_graph
from k2grad.runtime.arrays import Array
from k2grad.runtime.blocks import sweep_in_blocks
from k2grad.runtime.checks import segments_from
from k2grad.runtime.devices import upload
from k2grad.runtime.frames import Request
from k2grad.runtime.function import Tensors
from k2grad.runtime.triton.launch import HAS_GATHER
from k2grad.runtime.triton.spread import spread

__all__ = ["Loss", "align", "spread", "sums"]

CAVEAT = None if HAS_GATHER else "in a slower form, since tl.gather needs Triton 3.3"

# The positions that one program's registers hold. The sums of longer targets run as graphs.
MAX_SPAN = 4096
# Alignment splits a longer target than this among programs, for under OVERLAP frames a launch.
WINDOW, OVERLAP = 1024, 256
_MAX_WARPS = 16
_FRAME_TILE = kernels.FRAME_TILE.value


def _lanes(longest: int) -> int:
    """A sweep compiles for each power of 2 of positions, from a warp's 32 up."""
    return 1 << (longest | 31).bit_length()


def _can_sum(log_probs: Tensor, count: int, longest: int) -> bool:
    is_held = count > 0 and longest < MAX_SPAN
    return is_held and choice.passes(log_probs.device, log_probs.dtype, _lanes(longest), True)


def _full_plan(segments: Array, targets: Targets) -> tuple[Array, ...]:
    return segments, targets.starts, segments[:, 2], targets.lengths, targets.tokens


class _Stencil:
    """The launches over `count` segments."""

    def __init__(
        self,
        log_probs: Tensor,
        plan: tuple[Array, ...],
        layout: tuple[int, ...],
        count: int,
        longest: int,
        slots: int,
    ) -> None:
        """`layout` is the plan's room, the strides of rows, frames and classes, and the blank."""
        self.count, self.span, self.lanes = count, longest + 1, _lanes(longest)
        self.plan = upload(np.concatenate(plan, axis=None, dtype=np.int64), log_probs.device)
        self.tables = self.plan.new_empty(table_size(count, slots, longest + 1))
        self.log_probs, self.slots = log_probs, slots
        self.shared = self.tables, log_probs, self.plan, *layout, slots

    def sweep(self, history: Tensor, rest: tuple[int, ...], is_log: bool, tasks: int) -> None:
        count, lanes = self.count, self.lanes
        exchange = None if HAS_GATHER else history.new_empty(count * tasks * 2 * lanes)
        triton_sweeps.sweep(
            count, history, exchange, *self.shared, *rest, is_log, lanes, OVERLAP,
            tasks=tasks, warps=min(lanes // 32, _MAX_WARPS),
        )  # fmt: skip


class _Sums(_Stencil):
    def compute(self, steps: int, gathers: bool, reduction: int, zero: bool) -> None:
        """Fill `tables` and `posteriors`, and with a reduction `loss` too."""
        count, log_probs, slots = self.count, self.log_probs, self.slots
        self.posteriors = self.loss = log_probs.new_empty(count * gathers, steps, slots)
        if reduction:
            self.loss = log_probs.new_empty(count if reduction == kernels.NONE else ())
        self.options = count, steps, reduction, zero
        history = sweep_in_blocks(
            self, log_probs, torch.float64, count, steps, 2 * self.span, gathers, True
        )
        if reduction and not gathers:
            self.gather(history, 0, 0)

    def run(self, history: Tensor, begin: int, end: int) -> None:
        directions, _, rows, _ = history.shape
        self.extent = rows, self.span, begin, end
        self.sweep(history, self.extent, True, 2 * directions - 1)

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        programs = 1 + self.count * -((begin - end) // _FRAME_TILE)
        kernels.collect(
            programs, self.posteriors, self.loss, history, *self.shared, *self.extent, *self.options
        )


class _BestPaths(_Stencil):
    labels: Tensor
    blank: int

    def run(self, history: Tensor, begin: int, end: int) -> None:
        windows = max(-(-(self.span - OVERLAP) // (WINDOW - OVERLAP)), 1)
        frames = OVERLAP - 1 if windows > 1 else end + 1
        for low in range(begin, max(end, 1), frames):
            extent = history.shape[2], self.span, low, min(low + frames, end)
            self.sweep(history[:, :, low - begin :], extent, False, windows)

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        triton_sweeps.trace_back(
            self.count, self.labels, self.tables, history, self.plan, -1, self.blank,
            self.labels.shape[1], history.shape[2], self.span, begin, end, warps=1,
        )  # fmt: skip


def sums(request: Request, targets: Targets) -> CtcSums:
    log_probs, segments, steps, slots, gathers, direction = request
    if direction is not None:  # with totals that are rounded as the first pass's were
        totals = sums(request._replace(posteriors=False, direction=None), targets).totals
        return torch_kernels.sums(request, targets)._replace(totals=totals)
    count, longest = len(segments), max(targets.lengths.tolist(), default=0)
    if not _can_sum(log_probs, count, longest):
        graph_kernels = any_graph.kernels(log_probs.device)
        return without_counts(graph_kernels.sums(as_graphs(request, targets)))
    layout = -1, *log_probs.stride(), targets.blank
    found = _Sums(log_probs, _full_plan(segments, targets), layout, count, longest, slots)
    found.compute(steps, gathers, 0, False)
    indices = found.plan.as_strided((count, 3), (3, 1))
    totals, posteriors, columns, _ = sums_in(found.posteriors, found.tables, indices)
    # An operator's results may share no memory.
    columns = columns.clone() if gathers else torch.zeros_like(columns)
    return CtcSums(totals, posteriors, columns, indices)


def align(request: Request, targets: Targets) -> Tensors:
    log_probs, segments, *_ = request
    count, longest = len(segments), max(targets.lengths.tolist(), default=0)
    lanes = min(_lanes(longest), WINDOW)
    if not (count and choice.passes(log_probs.device, log_probs.dtype, lanes, False)):
        return torch_kernels.align(request, targets)
    layout = -1, *log_probs.stride(), targets.blank
    paths = _BestPaths(log_probs, _full_plan(segments, targets), layout, count, longest, 0)
    paths.lanes, paths.blank = lanes, targets.blank
    paths.labels = paths.plan.new_full(log_probs.shape[:2], -1)
    steps = int(segments[:, 2].max())
    sweep_in_blocks(
        paths, log_probs, torch.float64, paths.count, steps, 2 * paths.span, True, False
    )
    return paths.labels, paths.tables[: paths.count].view(torch.float64)


class Loss(Call):
    """Three launches, and no torch operation but the allocations."""

    def can_take(self, log_probs: Tensor) -> bool:
        return _can_sum(log_probs, len(self.sizes), self.longest)

    def forward(self, log_probs: Tensor, wants_gradient: bool) -> Tensors:
        tokens, durations, sizes, steps, longest, blank, kind, zero_infinity = self
        plan: tuple[Array, ...] = durations, sizes, tokens
        if tokens.ndim == 1:
            plan = _full_plan(segments_from(durations), targets_from(tokens, sizes, blank))
        frame_stride, row_stride, class_stride = log_probs.stride()
        layout = self._room(), row_stride, frame_stride, class_stride, blank
        slots = min(log_probs.shape[2], longest + 1)
        found = _Sums(log_probs, plan, layout, len(sizes), longest, slots)
        found.compute(steps, wants_gradient, kernels.REDUCTIONS.index(kind), zero_infinity)
        return found.loss, found.posteriors, found.tables, found.plan

    def _room(self) -> int:
        return self.tokens.shape[1] if self.tokens.ndim == 2 else -1

    def backward(self, to_loss: Tensor, log_probs: Tensor, *saved: Tensor) -> Tensor:
        grad = torch.empty_like(log_probs)  # in the input's own order, or torch would copy it
        if (strides := grad.stride())[2] != 1:
            strides = (grad := grad.new_empty(grad.shape)).stride()
        (frames, count, classes), reduction = grad.shape, kernels.REDUCTIONS.index(self.kind)
        kernels.loss_gradient(
            count * -(-frames // _FRAME_TILE), grad, to_loss.resolve_neg(), *saved, self._room(),
            strides[0], strides[1], frames, classes, *saved[0].shape,
            to_loss.stride(0) if reduction == kernels.NONE else 0, reduction,
        )  # fmt: skip
        return grad

    def sums(self, *saved: Tensor) -> tuple[CtcSums, Tensor]:
        (posteriors, tables, plan), count = saved, len(self.sizes)
        durations, lengths = plan[4 * count * (self._room() < 0) :][: 2 * count].view(2, count)
        rows = torch.arange(count, device=plan.device)
        segments = torch.stack([rows, torch.zeros_like(rows), durations], 1)
        return sums_in(posteriors, tables, segments), lengths
