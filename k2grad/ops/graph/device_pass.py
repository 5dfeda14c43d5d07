"""What the Triton kernels and the torch ones share: all of a pass but the sweeps' arithmetic.

As in k2, a segment of T frames has one more step, on which only the final label is allowed.
After that nothing is, so segments of any lengths can run side by side.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.graph.counts import count_limit, weigh_rows
from k2grad.ops.graph.device_layout import Layout, lay_out
from k2grad.ops.graph.topology import GraphRequest, GraphSums, Topology
from k2grad.runtime.blocks import block_length, sweep_in_blocks
from k2grad.runtime.devices import upload, widest_float
from k2grad.runtime.offsets import offsets_of
from k2grad.runtime.scores import EXTREME, LOWEST, RAISED

_T = TypeVar("_T")


class _Tables(NamedTuple):
    columns: Tensor
    is_used: Tensor  # like `columns`
    arc_slots: Tensor
    arc_graphs: Tensor
    finals: Tensor


def _upload_tables(layout: Layout, device: torch.device) -> _Tables:
    arrays = (
        layout.columns,
        np.arange(layout.columns.shape[1]) < layout.num_slots[:, None],
        np.append(layout.arc_slots, layout.columns.shape[1]),  # arc -1 emits nothing
        np.repeat(np.arange(len(layout.finals)), layout.num_arcs),
        layout.finals,
    )
    return _Tables(*(upload(array, device) for array in arrays))


def layout_of(graphs: Topology) -> Layout:
    return graphs.layout("device", lambda: lay_out(graphs))


class GraphPass(ABC):
    """A subclass's sweeps fill `totals`, and `posteriors` and `counts` or else `path`."""

    # What stand for -inf, and for NaN and +inf, in the sweeps.
    zero: ClassVar[float]
    poison: ClassVar[float]

    def __init__(self, asked: GraphRequest) -> None:
        request, graphs, scores, self.log_semiring, self.wants_counts, _ = asked
        self.request, self._graphs = request, graphs
        self.device = request.log_probs.device
        self.dtype = widest_float(self.device)
        self.layout = layout_of(graphs)
        self.tables = self.kept(_upload_tables)
        self.count, self.slots = len(request.segments), self.layout.columns.shape[1]
        self.is_shared = len(self.layout.finals) == 1
        self.steps = int(request.segments[:, 2].max(initial=0)) + 1
        if self.count:  # to refuse before anything large is made, if the states alone are too many
            gathers, size = (
                request.posteriors or self.wants_counts,
                torch.finfo(self.dtype).bits // 8,
            )
            block_length(self.count, self.steps, self.layout.num_states * size, gathers, 1)
        self.segments = upload(request.segments, self.device)

        # Copies of one graph share a layout, and have a row of weights and of counts each.
        arcs = len(self.layout.sources)
        rows = len(graphs.sizes) if self.is_shared else 1
        self.weights = self.admit(scores.detach()).reshape(rows, arcs)
        self.totals = torch.full((self.count,), self.zero, dtype=self.dtype, device=self.device)
        # What `emissions` takes out of each step, if it is to.
        self.offsets = None if self.log_semiring else self.totals.new_zeros(self.count, self.steps)
        self.counts = self.totals.new_zeros(
            (self.count if self.is_shared else 1) * self.wants_counts, arcs
        )
        self.posteriors = request.log_probs.new_zeros(
            self.count * request.posteriors, request.num_frames, max(request.slots, self.slots)
        )

    @property
    @abstractmethod
    def width(self) -> int:
        """The values in one row of history."""

    @abstractmethod
    def run(self, history: Tensor, begin: int, end: int) -> None: ...

    @abstractmethod
    def collect(self, history: Tensor, begin: int, end: int) -> None:
        """Write the block's posteriors, and add its counts."""

    @abstractmethod
    def trace_back(self, history: Tensor, begin: int, end: int) -> None:
        """Write the block's best arcs to `path`, back from `states`. The last arc wins a tie."""

    def gather(self, history: Tensor, begin: int, end: int) -> None:
        (self.collect if self.log_semiring else self.trace_back)(history, begin, end)

    def kept(self, make: Callable[[Layout, torch.device], _T]) -> _T:
        """Tensors made once for these graphs. A stream has its own, so it waits for no other."""
        stream: Any = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        key = (make, self.device, stream)
        return self._graphs.layout(key, lambda: make(self.layout, self.device))

    def admit(self, scores: Tensor) -> Tensor:
        values = scores.to(self.dtype)
        is_real = values < min(EXTREME, torch.finfo(self.dtype).max)
        return values.masked_fill(~is_real, self.poison).masked_fill_(values < LOWEST, self.zero)

    def emissions(self, begin: int, end: int) -> Tensor:
        """(segments, steps, slots + 1): the scores of these steps, with the final label's last."""
        rows, firsts, durations = self.segments[:, :, None, None].unbind(1)
        times = torch.arange(begin, end, device=self.device)[:, None]
        table = self.totals.new_full((self.count, end - begin, self.slots + 1), self.zero)
        log_probs = self.request.log_probs.detach()
        if log_probs.numel():
            frames = (firsts + times).clamp_(max=log_probs.shape[1] - 1)
            scores = self.admit(log_probs[rows, frames, self.tables.columns[:, None]])
            scores.masked_fill_(times >= durations, self.zero)
            if self.offsets is not None:
                offsets = offsets_of(scores, (scores == self.zero) | (scores == self.poison))
                if self.log_semiring:
                    offsets.masked_fill_(offsets <= RAISED, 0.0)
                self.offsets[:, begin:end] = offsets[:, :, 0]
                scores -= offsets
            table[:, :, :-1] = scores
        table[:, :, -1:].masked_fill_(times == durations, 0.0)
        return table

    def _sweep(self, gathers: bool) -> None:
        if not self.log_semiring:
            self.path = self.segments.new_full((self.count, self.steps), -1)
            self.states = self.tables.finals.expand(self.count).clone()
        if self.count and len(self.layout.sources):
            sizes = self.count, self.steps, self.width
            sweep_in_blocks(self, self.totals, self.dtype, *sizes, gathers, self.log_semiring)

    def _public_totals(self) -> Tensor:
        limit = min(EXTREME, torch.finfo(self.dtype).max)
        totals = self.totals.masked_fill(self.totals < -limit, -math.inf)
        totals.masked_fill_(totals > limit, math.nan)
        return totals if self.offsets is None else totals.add_(self.offsets.sum(1))

    def _path_slots(self) -> Tensor:
        return self.tables.arc_slots[self.path[:, :-1]]

    def _count_path(self) -> None:
        if self.request.posteriors:
            slots = self._path_slots()[:, :, None]
            chosen = slots == torch.arange(self.slots, device=self.device)
            self.posteriors[:, : self.steps - 1, : self.slots] = chosen
        if self.counts.numel():
            rows = torch.arange(len(self.counts), device=self.device)[:, None]
            indices = rows * self.counts.shape[1] + self.path.clamp(min=0)
            taken = (self.path >= 0).to(self.dtype)
            self.counts.view(-1).index_add_(0, indices.flatten(), taken.flatten())

    def sums(self) -> GraphSums:
        request = self.request
        self._sweep(gathers=request.posteriors or self.wants_counts)
        if not self.log_semiring:
            self._count_path()
        totals = self._public_totals()
        is_nan = totals.isnan()[:, None]
        if request.posteriors:
            scored = torch.arange(request.num_frames, device=self.device) < self.segments[:, 2:]
            poisoned = (scored & is_nan)[:, :, None] & self.tables.is_used[:, None]
            self.posteriors[:, :, : self.slots].masked_fill_(poisoned, math.nan)
        if self.wants_counts:
            of_arcs = is_nan if self.is_shared else is_nan[self.tables.arc_graphs].T
            self.counts.masked_fill_(of_arcs, math.nan)
        columns = self.segments.new_zeros(self.count, self.posteriors.shape[2])
        columns[:, : self.slots] = self.tables.columns
        return GraphSums(totals, self.posteriors, self.counts.view(-1), columns, self.segments)

    def best_labels(self) -> tuple[Tensor, Tensor]:
        self._sweep(gathers=True)
        totals = self._public_totals()
        columns = torch.nn.functional.pad(self.tables.columns, (0, 1), value=-1)
        labels = self.segments.new_full(self.request.log_probs.shape[:2], -1)
        labels[:, : self.steps - 1] = columns.expand(self.count, -1).gather(1, self._path_slots())
        return labels.masked_fill_(~totals.isfinite()[:, None], -1), totals

    @classmethod
    def weighted_counts(cls, request: GraphRequest, weights: Tensor) -> Tensor:
        """Sweeps as many segments at once as have room for their counts."""
        frames, total = request.frames, torch.zeros_like(request.scores)
        rows = max(count_limit(total.device) // len(total), 1)
        for first in range(0, len(weights), rows):
            part = frames._replace(segments=frames.segments[first : first + rows])
            counts = cls(request._replace(frames=part)).sums().counts
            total += weigh_rows(counts.view(-1, len(total)), weights[first : first + rows])
            del counts  # before the next ones are made
        return total
