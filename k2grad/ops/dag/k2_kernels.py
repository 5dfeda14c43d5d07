"""Scores and best paths of top-sorted graphs by real k2's `_k2`, on the graphs' own device.

Its kernels end the process on other graphs, and drop a NaN, so neither may come here. They also
give NaN gradients around a state that no path reaches, which this module prevents.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.index.functions import gather, scatter
from k2grad.runtime.devices import to_host
from k2grad.runtime.function import Context, Grads, Tensors, as_function, needs_autograd

# No sum of scores below this overflows float32.
MAX_SCORE = 1e28
# Stands for -inf where k2 subtracts two states' scores. It is far below any sum of float32s.
_UNREACHED = -1e300


def _kept(make: Callable[["Batches"], object]) -> Any:
    def get(self: "Batches") -> object:
        if make not in self.made:
            self.made[make] = make(self)
        return self.made[make]

    return property(get)


@dataclass(frozen=True)
class Batches:
    """Private arcs, and their states in batches that k2 can sweep at once. Each is made on use."""

    native: Any
    arcs: Any
    made: dict[object, object]  # which graphs with the same states and arcs may share

    @_kept
    def states(self) -> object:
        return self.native.get_state_batches(self.arcs, transpose=True)

    @_kept
    def dests(self) -> object:
        with torch.inference_mode(False):  # a later call may save them for its backward pass
            return self.native.get_dest_states(self.arcs, as_idx01=True)

    @_kept
    def entering(self) -> object:
        incoming = self.native.get_incoming_arcs(self.arcs, self.dests)
        return self.native.get_entering_arc_index_batches(
            self.arcs, incoming_arcs=incoming, state_batches=self.states
        )

    @_kept
    def leaving(self) -> object:
        return self.native.get_leaving_arc_index_batches(self.arcs, self.states)

    def run(self, name: str, dtype: torch.dtype, **arguments: object) -> Any:
        kernel = getattr(self.native, f"{name}_{'double' if dtype == torch.float64 else 'float'}")
        return kernel(self.arcs, state_batches=self.states, **arguments)


@dataclass(frozen=True)
class DeviceDag:
    """Like `Dag`, with tensors for arrays. The arcs hold the scores that it is swept with."""

    batches: Batches
    is_reversed: bool = False

    def reversed(self) -> "DeviceDag":
        return replace(self, is_reversed=not self.is_reversed)

    def rescored(self, weights: Tensor) -> "DeviceDag":
        """The same graphs, with these weights rounded to float32 for their scores."""
        native, arcs, limit = self.batches.native, self.batches.arcs, torch.finfo(torch.float32).max
        values, weights = arcs.values().clone(), weights.detach()
        scores = torch.where(weights.isinf(), weights, weights.clamp(-limit, limit))
        values[:, 3] = scores.float().view(torch.int32)
        batches = replace(self.batches, arcs=native.RaggedArc(arcs.shape(), values))
        return replace(self, batches=batches)

    @property
    def tail(self) -> Any:
        return self.batches.dests if self.is_reversed else self.batches.arcs.row_ids(2)

    @property
    def head(self) -> Any:
        return self.reversed().tail

    @property
    def starts(self) -> Any:
        splits = self.batches.arcs.row_splits(1)
        states = splits[1:] - 1 if self.is_reversed else splits[:-1]
        return states.masked_fill(splits[1:] == splits[:-1], -1)

    @property
    def ends(self) -> Any:
        return self.reversed().starts

    def sweep(self, weights: Tensor, log_semiring: bool, dtype: torch.dtype) -> Tensor:
        """As `Dag.sweep`, for weights that equal the arcs' scores and that nobody will edit."""
        dtype = torch.float64 if log_semiring else dtype
        scores: Tensor = _sweep(weights, self, log_semiring, dtype)[0]
        return scores

    def totals(self, weights: Tensor, log_semiring: bool, dtype: torch.dtype) -> Tensor:
        if log_semiring or not needs_autograd(weights):
            return gather(self.sweep(weights, log_semiring, dtype), self.ends, -math.inf)
        # The gradient is 1 along the best path, which costs less to trace than a sweep back.
        scores, _, paths = self._trace(dtype)
        taken = gather(weights, paths.values)
        zeros = scatter(paths.shape.row_ids(1), taken - taken.detach(), paths.dim0)
        return gather(scores, self.ends, -math.inf) + zeros

    def best_paths(self, dtype: torch.dtype) -> tuple[Any, Tensor]:
        """Each graph's best path as k2's arcs, and their arc map."""
        _, arcs, paths = self._trace(dtype)
        return arcs, paths.values

    def _trace(self, dtype: torch.dtype) -> tuple[Tensor, Any, Any]:
        scores, chosen = self._scores(False, dtype)
        chosen = chosen.masked_fill(scores == -math.inf, -1)  # k2 chooses among -inf too
        arcs, paths = self.batches.native.shortest_path(self.batches.arcs, chosen)
        return scores, arcs, paths

    def _scores(self, log_semiring: bool, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """The states' scores, and in a tropical forward sweep the arc that gives each."""
        batches = self.batches
        run = functools.partial(batches.run, dtype=dtype, log_semiring=log_semiring)
        if self.is_reversed:
            return run("get_backward_scores", leaving_arc_batches=batches.leaving), None
        scores, chosen = run("get_forward_scores", entering_arc_batches=batches.entering)
        return scores, None if log_semiring else chosen

    def _gradient(self, log_semiring: bool, scores: Tensor, chosen: object, grad: Tensor) -> Any:
        batches, is_unreached = self.batches, scores == -math.inf
        grad = torch.where(is_unreached, scores.new_zeros(()), grad.to(scores.dtype)).contiguous()
        if log_semiring:
            scores = scores.masked_fill(is_unreached, _UNREACHED)
        run = functools.partial(batches.run, dtype=scores.dtype, log_semiring=log_semiring)
        if self.is_reversed:
            return run(
                "backprop_get_backward_scores",
                entering_arc_batches=batches.entering,
                backward_scores=scores,
                backward_scores_deriv=grad,
            )
        return run(
            "backprop_get_forward_scores",
            leaving_arc_batches=batches.leaving,
            entering_arcs=chosen,
            forward_scores=scores,
            forward_scores_deriv=grad,
        )

    def _on_host(self) -> Any:
        from k2grad.ops.dag.sweep import make_dag  # late, as the CUDA path needs no Numba

        arcs = self.batches.arcs
        parts = to_host(arcs.values(), arcs.row_splits(1), arcs.row_splits(2))
        graphs = make_dag(*(part.numpy() for part in parts))
        return graphs.reversed() if self.is_reversed else graphs


class _DeviceSweep:
    @staticmethod
    def forward(
        weights: Tensor, graphs: DeviceDag, log_semiring: bool, dtype: torch.dtype
    ) -> Tensors:
        scores, chosen = graphs._scores(log_semiring, dtype)
        return scores.to(torch.float64, copy=True), scores, chosen  # the caller may edit the copy

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensors) -> None:
        weights, ctx.graphs, ctx.log_semiring, _ = inputs
        ctx.save_for_backward(weights, *output[1:])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *_: None) -> Grads:
        weights, scores, chosen = ctx.saved_tensors
        if grad is None:
            to_weights = None
        elif not torch.is_grad_enabled():
            to_weights = ctx.graphs._gradient(ctx.log_semiring, scores, chosen, grad)
        else:  # k2's gradients have no derivative, so the host sweeps again
            again = ctx.graphs._on_host().sweep(weights.cpu(), ctx.log_semiring, scores.dtype)
            (to_weights,) = torch.autograd.grad(again, weights, grad.cpu(), create_graph=True)
        return to_weights, None, None, None


_sweep = as_function(_DeviceSweep)
