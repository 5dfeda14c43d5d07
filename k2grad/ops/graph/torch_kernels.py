"""The sweeps as a loop over steps, each a few operations on all states of all segments."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.graph.device_layout import Groups, Layout, starts_of
from k2grad.ops.graph.device_pass import GraphPass
from k2grad.ops.graph.topology import GraphRequest, GraphSums
from k2grad.ops.graph.torch_sums import GroupSum, plus, share, split, times
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import on_host, upload
from k2grad.runtime.frames import spread_by_torch
from k2grad.runtime.scores import LARGE

_COLLECTED_VALUES = 1 << 22


class _Sum(NamedTuple):
    add_up: GroupSum
    inputs: Tensor  # where each term's value is
    members: Tensor


class _Plan(NamedTuple):
    """States, nodes and slots are numbered through all the graphs."""

    entering: _Sum
    leaving: _Sum
    by_slot: _Sum
    by_state: _Sum | None
    node_states: Tensor
    node_slots: Tensor
    sources: Tensor
    arc_nodes: Tensor


def _make_plan(layout: Layout, device: torch.device) -> _Plan:
    def sum_of(groups: Groups, inputs: Array) -> _Sum:
        add_up = GroupSum(groups, device)
        return _Sum(add_up, add_up.arrange(inputs), add_up.arrange(np.arange(len(inputs))))

    graphs = np.arange(len(layout.finals))
    arc_graphs, nodes = np.repeat(graphs, layout.num_arcs), np.arange(layout.node_states.size)
    sources = layout.sources + arc_graphs * layout.num_states
    arc_nodes = layout.arc_nodes + arc_graphs * layout.num_nodes
    node_states = layout.node_states + graphs[:, None] * layout.num_states
    node_slots = layout.node_slots + graphs[:, None] * (layout.columns.shape[1] + 1)
    return _Plan(
        sum_of(layout.entering, sources),
        sum_of(layout.leaving, arc_nodes),
        sum_of(layout.by_slot, nodes),
        layout.by_state and sum_of(layout.by_state, nodes),
        *(upload(a.ravel(), device) for a in (node_states, node_slots, sources, arc_nodes)),
    )


def _make_arrivals(layout: Layout, device: torch.device) -> list[Tensor]:
    sizes, arcs = layout.arcs_by_state
    arrays = (starts_of(sizes), sizes, arcs, layout.sources, np.arange(sizes.max()))
    return [upload(array, device) for array in arrays]


class TorchPass(GraphPass):
    """Values are (fields, ..., segments, n), or *joined*: with per-row graphs side by side."""

    zero, poison = -math.inf, math.inf

    def __init__(self, asked: GraphRequest) -> None:
        super().__init__(asked)
        self._plan, self._states = self.kept(_make_plan), self.layout.num_states
        self._units = self._find_units() if self.log_semiring and self.count else None
        self._is_split = self._units is not None
        self._fields = 1 + self._is_split + (asked.direction is not None)
        weights = self.weights[None]
        if (units := self._units) is not None:
            by_arc = units[:, None] if self.is_shared else units[self.tables.arc_graphs]
            weights = split(self.weights, by_arc)
        if (along := asked.direction) is not None:
            gradients = (
                along.reshape(self.counts.shape) if along.numel() else self.totals.new_zeros(())
            )
            weights = torch.stack(torch.broadcast_tensors(*weights, gradients))
        self._arc_weights = weights
        self._finals = self.tables.finals.expand(self.count)[:, None]
        self._is_final = self._finals == torch.arange(self._states, device=self.device)
        # Float32 cannot hold a long input's scores, so each step's best is taken out.
        self._rescales = self.dtype == torch.float32
        self._shifts = self.totals.new_zeros(self.steps * self._rescales, self.count)

    def _reach(self) -> Tensor:
        """For each segment, a size that none of its sums passes."""

        def sizes(scores: Tensor) -> Tensor:
            return scores.nan_to_num(0.0, 0.0, 0.0).abs_()

        reach = self.totals.new_ones(self.count)
        if self.weights.numel():
            reach += self.steps * sizes(self.weights).amax(1)
        chunk = max(_COLLECTED_VALUES // (self.count * (self.slots + 1)), 1)
        for begin in range(0, self.steps, chunk):
            reach += sizes(self.emissions(begin, min(begin + chunk, self.steps))).amax(2).sum(1)
        return reach

    def _find_units(self) -> Tensor | None:
        """For each segment, the finest power of 2 in whose multiples all its sums are exact.

        None if no row is large. Only the host can tell that with no wait.
        """
        if on_host(self.totals) and self._reach().max() <= LARGE:
            return None
        self.offsets, limits = (
            self.totals.new_zeros(self.count, self.steps),
            torch.finfo(self.dtype),
        )
        return self._reach().clamp_(max=limits.max / 2).log2_().ceil_().exp2_().mul_(4 * limits.eps)

    @property
    def width(self) -> int:
        nodes = self.layout.num_nodes if self._plan.by_state else 0
        return self._fields * (self._states + nodes)

    def _joined(self, values: Tensor) -> Tensor:
        return values if self.is_shared else values.flatten(-2)[..., None, :]

    def _apart(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:-2], self.count, -1)

    def _take(self, values: Tensor, index: Tensor) -> Tensor:
        return self._joined(values).index_select(-1, index)

    def _add_up(self, of: _Sum, values: Tensor, weights: Tensor | None = None) -> Tensor:
        terms = self._take(values, of.inputs)
        terms = of.add_up.padded(terms) if weights is None else times(terms, weights)
        return self._apart(of.add_up(terms, self._is_split, self.log_semiring))

    def _weights_for(self, of: _Sum) -> Tensor:
        return of.add_up.padded(self._arc_weights.index_select(-1, of.members))

    def _rows(self, history: Tensor) -> Tensor:
        """(directions, fields, rows, segments, states and any nodes)"""
        return history.view(*history.shape[:3], self._fields, -1).permute(0, 3, 2, 1, 4)

    def _emissions(self, begin: int, end: int) -> Tensor:
        """(fields, steps, segments, slots + 1)"""
        table = self.emissions(begin, end)
        table = table[None] if self._units is None else split(table, self._units[:, None, None])
        if self.request.direction is not None:
            table = torch.cat([table, torch.zeros_like(table[:1])])
            gradients = self.request.direction[:, begin:end, : self.slots]
            table[-1, : len(gradients), : gradients.shape[1], :-1] = gradients
        return table.transpose(1, 2)

    def _at_nodes(self, values: Tensor, index: Tensor) -> Tensor:
        return self._apart(self._take(values, index))

    def _rescale(self, values: Tensor) -> Tensor:
        rests = values[int(self._is_split)]
        best = rests.masked_fill(values[0].isinf(), -math.inf).amax(-1)
        rests -= best.nan_to_num_(neginf=0.0)[:, None]
        return best

    def run(self, history: Tensor, begin: int, end: int) -> None:
        rows, emissions = self._rows(history)[:, :, : end - begin + 1], self._emissions(begin, end)
        self._forward(rows[0], emissions, begin)
        if len(rows) == 2:
            self._backward(rows[1, ..., : self._states], emissions, is_last=end == self.steps)

    def _forward(self, rows: Tensor, emissions: Tensor, begin: int) -> None:
        plan, states, steps = self._plan, rows[..., : self._states], emissions.shape[1]
        weights = self._weights_for(plan.entering)
        if begin == 0:
            states[:, 0] = 0.0
            states[0, 0, :, 1:] = -math.inf
        for i in range(steps):
            arriving = self._add_up(plan.entering, states[:, i], weights)
            nodes = times(arriving, self._at_nodes(emissions[:, i], plan.node_slots))
            if self._rescales:
                self._shifts[begin + i] = self._rescale(nodes)
            rows[:, i + 1, :, -nodes.shape[2] :] = nodes
            if plan.by_state:
                states[:, i + 1] = self._add_up(plan.by_state, nodes)
        # Only a segment's last step reaches the final state, and no later step has a shift.
        parts = states[: 1 + self._is_split, 1:]
        ends = parts.gather(3, self._finals.expand(len(parts), steps, -1, -1)).sum(0).amax(0)[:, 0]
        torch.maximum(self.totals, ends + self._shifts.sum(0), out=self.totals)

    def _onward(self, later: Tensor, emissions: Tensor) -> Tensor:
        """The backward scores of the nodes, with their emissions."""
        plan = self._plan
        backward = self._at_nodes(later, plan.node_states) if plan.by_state else later
        return times(backward, self._at_nodes(emissions, plan.node_slots))

    def _backward(self, states: Tensor, emissions: Tensor, is_last: bool) -> None:
        weights = self._weights_for(self._plan.leaving)
        if is_last:
            states[:, -1] = 0.0
            states[0, -1].masked_fill_(~self._is_final, -math.inf)
        for i in reversed(range(emissions.shape[1])):
            onward = self._onward(states[:, i + 1], emissions[:, i])
            leaving = self._add_up(self._plan.leaving, onward, weights)
            if self._rescales:
                self._rescale(leaving)
            states[:, i] = leaving.masked_fill_(self._is_final, 0.0)

    def collect(self, history: Tensor, begin: int, end: int) -> None:
        rows, size = self._rows(history), self.count * self.width + self.counts.numel()
        chunk = max(_COLLECTED_VALUES // size, 1)
        for low in range(begin, end, chunk):
            high = min(low + chunk, end)
            forward, backward = rows[:, :, low - begin : high - begin + 1]
            later = backward[:, 1:, :, : self._states]
            if self.request.posteriors and self.slots:
                self._write_posteriors(forward[:, 1:], later, low)
            if self.wants_counts:
                onward = self._onward(later, self._emissions(low, high))
                self._add_counts(forward[:, :-1, :, : self._states], onward)

    def _write_posteriors(self, forward: Tensor, later: Tensor, begin: int) -> None:
        plan = self._plan
        backward = self._at_nodes(later, plan.node_states) if plan.by_state else later
        by_slot = self._add_up(plan.by_slot, times(forward[..., -backward.shape[3] :], backward))
        shares = share(by_slot, plus(by_slot, self._is_split)[..., None], self._is_split).transpose(
            0, 1
        )
        wanted = self.posteriors[:, begin : begin + shares.shape[1], : self.slots]
        wanted.copy_(shares[:, : wanted.shape[1]])

    def _add_counts(self, states: Tensor, onward: Tensor) -> None:
        plan = self._plan
        ahead = times(self._take(onward, plan.arc_nodes), self._arc_weights[:, None])
        through = times(self._take(states, plan.sources), ahead)
        by_source = plan.leaving.add_up.padded(through.index_select(-1, plan.leaving.members))
        by_state = self._apart(plan.leaving.add_up(by_source, self._is_split))
        whole = plus(by_state, self._is_split)[..., None]
        whole = whole if self.is_shared else self._take(whole, self.tables.arc_graphs)
        self.counts += share(through, whole, self._is_split).sum(0)

    def trace_back(self, history: Tensor, begin: int, end: int) -> None:
        starts, sizes, members, sources, ranks = self.kept(_make_arrivals)
        starts, sizes = starts.expand(self.count, -1), sizes.expand(self.count, -1)
        weights, emissions = self.weights.expand(self.count, -1), self.emissions(begin, end)
        states, has_path = self.states[:, None], self.totals.isfinite()[:, None]
        for i in reversed(range(end - begin)):
            arcs = members[(starts.gather(1, states) + ranks).clamp_(max=len(members) - 1)]
            scores = history[0, :, i].gather(1, sources[arcs]) + weights.gather(1, arcs)
            scores += emissions[:, i].gather(1, self.tables.arc_slots[arcs])
            is_open = (ranks < sizes.gather(1, states)) & scores.isfinite() & has_path
            is_best = scores == scores.masked_fill(~is_open, -math.inf).amax(1, keepdim=True)
            chosen = arcs.masked_fill_(~(is_open & is_best), -1).amax(1, keepdim=True)
            self.path[:, begin + i] = chosen[:, 0]
            states.copy_(torch.where(chosen < 0, states, sources[chosen]))


def sums(request: GraphRequest) -> GraphSums:
    return TorchPass(request).sums()


weighted_counts, spread = TorchPass.weighted_counts, spread_by_torch
