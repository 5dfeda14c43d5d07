"""Gives the graph kernels their tables, and launches them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.graph import triton_large
from k2grad.ops.graph import triton_sweeps as kernels
from k2grad.ops.graph.device_layout import Groups, Layout, starts_of
from k2grad.ops.graph.device_pass import GraphPass, layout_of
from k2grad.ops.graph.topology import GraphRequest, GraphSums
from k2grad.ops.graph.torch_kernels import TorchPass
from k2grad.ops.graph.totals import kernels as choice
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.devices import upload
from k2grad.runtime.triton.launch import POISON, ZERO
from k2grad.runtime.triton.spread import spread

__all__ = ["spread", "sums", "weighted_counts"]

# Groups above these sizes get a whole tile, and a warp.
_LARGE, _MEDIUM = 1024, 64
_OUTLIERS = 8
# From this many arcs a graph, a program is large. (terms at once, lanes a small group, warps)
_MANY_ARCS = 4096
_SMALL_PROGRAM, _LARGE_PROGRAM = (512, 2, 16), (1024, 2, 32)
_SLOT_PROGRAM = (256, 4, 4)


class _Plan(NamedTuple):
    node_slots: Tensor
    node_states: Tensor
    entering: Tensor
    entering_arcs: Tensor
    entering_sources: Tensor
    leaving: Tensor
    leaving_arcs: Tensor
    leaving_nodes: Tensor
    by_slot: Tensor
    slot_nodes: Tensor
    slot_states: Tensor
    by_state: Tensor | None = None
    state_nodes: Tensor | None = None


def _table(groups: Groups) -> Array:
    sizes = groups.sizes
    order = np.argsort(-sizes, axis=1, kind="stable")
    ranked = [np.take_along_axis(values, order, 1) for values in (starts_of(sizes), sizes)]
    # A few groups far above the rest, as a final state is, would keep a tile's other warps idle.
    typical = ranked[1][:, _OUTLIERS : _OUTLIERS + 1].sum(1, keepdims=True)
    large = (4 * typical).clip(2 * _MEDIUM, _LARGE)
    bounds = [(sizes > limit).sum(1, keepdims=True) for limit in (np.inf, large, _MEDIUM, -1)]
    return np.concatenate([*bounds, order, *ranked], axis=1)


def _upload_all(arrays: list[Array], device: torch.device) -> list[Tensor]:
    """Each starts on 16 bytes, since a kernel compiles anew for other alignments."""
    starts = splits_of([array.size + -array.size % 4 for array in arrays]).tolist()
    joined = np.zeros(starts[-1], np.int32)
    for start, array in zip(starts, arrays, strict=False):
        joined[start : start + array.size] = array.ravel()
    whole = upload(joined, device)
    return [whole[at : at + array.size] for at, array in zip(starts, arrays, strict=False)]


def _make_plan(layout: Layout, device: torch.device) -> _Plan:
    entering, leaving, by_slot = layout.entering, layout.leaving, layout.by_slot
    arrays = [layout.node_slots, layout.node_states]
    arrays += [_table(entering), entering.members, layout.sources[entering.members]]
    arrays += [_table(leaving), leaving.members, layout.arc_nodes[leaving.members]]
    arrays += [_table(by_slot), by_slot.members % layout.num_nodes]
    arrays += [layout.node_states.ravel()[by_slot.members]]
    if layout.by_state:
        arrays += [_table(layout.by_state), layout.by_state.members % layout.num_nodes]
    return _Plan(*_upload_all(arrays, device))


def _make_arcs(layout: Layout, device: torch.device) -> list[Tensor]:
    graphs = np.repeat(np.arange(len(layout.finals)), layout.num_arcs)
    dests = layout.node_states[graphs, layout.arc_nodes]
    splits = splits_of(layout.num_arcs)
    return _upload_all([splits, layout.sources, dests, layout.arc_slots], device)


def _make_arrivals(layout: Layout, device: torch.device) -> list[Tensor]:
    sizes, arcs = layout.arcs_by_state
    splits = splits_of(sizes.ravel())
    return _upload_all([splits, arcs, layout.sources, layout.arc_slots], device)


def _is_large(layout: Layout) -> bool:
    return bool(layout.num_arcs.max(initial=0) >= _MANY_ARCS)


class TritonPass(GraphPass):
    zero, poison = ZERO.value, POISON.value

    def __init__(self, asked: GraphRequest) -> None:
        super().__init__(asked)
        self.weights = self.weights.contiguous()
        self._plan = self.kept(_make_plan)
        self._entering_weights = self.weights.index_select(1, self._plan.entering_arcs)
        self._leaving_weights = self.weights.index_select(1, self._plan.leaving_arcs)
        self._onward = self.totals.new_empty(self.count, self.layout.num_nodes)
        self._graph_step = int(not self.is_shared)
        self._weight_step = self.weights.shape[1] * (len(self.weights) > 1)

    @property
    def width(self) -> int:
        return self.layout.num_states + (self.layout.num_nodes if self.layout.by_state else 0)

    def run(self, history: Tensor, begin: int, end: int) -> None:
        plan, layout = self._plan, self.layout
        self._emissions = self.emissions(begin, end)
        *shape, warps = _LARGE_PROGRAM if _is_large(layout) else _SMALL_PROGRAM
        kernels.sweep(
            self.count, history, self.totals, self._onward, self._emissions, self.segments,
            self.tables.finals, plan.node_slots, plan.node_states,
            plan.entering, plan.entering_sources, self._entering_weights,
            plan.leaving, plan.leaving_nodes, self._leaving_weights,
            plan.by_state, plan.state_nodes, self._graph_step, self._weight_step,
            layout.num_states, layout.num_nodes, self.slots, *history.shape[2:], begin, end,
            self.log_semiring, *shape, tasks=len(history), warps=warps,
        )  # fmt: skip

    def collect(self, history: Tensor, begin: int, end: int) -> None:
        if self.request.posteriors and self.slots:
            self._write_posteriors(history, begin, end)
        if self.wants_counts:
            tiles = -(-int(self.layout.num_arcs.max()) // kernels.ARC_TILE.value)
            kernels.count_arcs(
                self.count * tiles,
                self.counts, history, self.totals, self._emissions, self.segments,
                *self.kept(_make_arcs), self.weights, self._graph_step, self._weight_step,
                self.counts.shape[1] * self.is_shared, self.count, self.slots,
                *history.shape[2:], begin, end,
            )  # fmt: skip
        if begin == 0:
            self._redo_large_rows(history)

    def _redo_large_rows(self, history: Tensor) -> None:
        """After the last block is collected, so that the history is free."""
        plan, layout, log_probs = self._plan, self.layout, self.request.log_probs
        sizes = layout.num_states, layout.num_nodes, self.slots
        scratch = self.totals.new_empty(
            self.count, 2 * (sizes[0] + 2 * sizes[1]) + 3 * sizes[2] + 1
        )
        arcs = self.kept(_make_arcs) if self.wants_counts else [None] * 4
        triton_large.redo_rows(
            self.count, history, scratch, self.totals, self.posteriors, self.counts,
            log_probs, self.segments, self.tables.columns, self.tables.finals,
            plan.node_slots, plan.node_states,
            plan.entering, plan.entering_sources, self._entering_weights,
            plan.leaving, plan.leaving_nodes, self._leaving_weights,
            plan.by_slot, plan.slot_nodes, plan.by_state, plan.state_nodes, *arcs, self.weights,
            *log_probs.stride(), self._graph_step, self._weight_step, self.weights.shape[1],
            self.counts.shape[1] * self.is_shared, *sizes, *history.shape[2:], scratch.shape[1],
            self.posteriors.shape[1] * self.request.posteriors, self.posteriors.shape[2], warps=16,
        )  # fmt: skip

    def _write_posteriors(self, history: Tensor, begin: int, end: int) -> None:
        plan, (*shape, warps) = self._plan, _SLOT_PROGRAM
        logs = self.totals.new_full((self.count, end - begin, self.slots), self.zero)
        kernels.sum_slots(
            self.count * (end - begin),
            logs, history, self.segments, plan.by_slot, plan.slot_nodes, plan.slot_states,
            self._graph_step, self.count, self.layout.num_nodes, self.slots,
            *history.shape[2:], begin, end, *shape, warps=warps,
        )  # fmt: skip
        # A row with no path has only ZEROs, which this leaves far below its total.
        logs -= self.totals.clamp(min=-self.poison)[:, None, None]
        wanted = self.posteriors[:, begin:end, : self.slots]
        wanted.copy_(logs[:, : wanted.shape[1]].clamp_(max=0.0).exp_())

    def trace_back(self, history: Tensor, begin: int, end: int) -> None:
        kernels.trace_back(
            self.count,
            self.path, self.states, history, self.totals, self._emissions, self.segments,
            *self.kept(_make_arrivals), self.weights, self._graph_step, self._weight_step,
            self.layout.num_states, self.slots, self.steps, *history.shape[2:], begin, end,
        )  # fmt: skip


def _pass_for(request: GraphRequest) -> type[GraphPass]:
    """A form that fails its check takes the torch kernels."""
    log_probs, layout = request.frames.log_probs, layout_of(request.graphs)
    form = log_probs.dtype, request.log_semiring, _is_large(layout), layout.by_state is not None
    return TritonPass if choice.passes(log_probs.device, *form, request.counts) else TorchPass


def sums(request: GraphRequest) -> GraphSums:
    """Second derivatives take the torch kernels, with totals rounded as the first pass's were."""
    if request.direction is None:
        return _pass_for(request)(request).sums()
    frames = request.frames._replace(posteriors=False, direction=None)
    totals = sums(request._replace(frames=frames, counts=False, direction=None)).totals
    return TorchPass(request).sums()._replace(totals=totals)


def weighted_counts(request: GraphRequest, weights: Tensor) -> Tensor:
    return _pass_for(request).weighted_counts(request, weights)
