"""Forward and backward scores of acyclic graphs, differentiable to any order.

A sweep also returns each arc's *share* of the state that it enters. Its backward pass lets the
gradient flow along those shares, and a flow's backward pass is the flow the other way.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from k2grad.ops.dag import numba_kernels as dag
from k2grad.ops.index.functions import gather, scatter
from k2grad.runtime.arrays import Array
from k2grad.runtime.function import Context, Grads, Tensors, as_function, needs_autograd, times


@dataclass
class Dag:
    """Acyclic graphs in one direction, with states numbered across them. All arrays are int32."""

    order: Array
    tail: Array
    head: Array
    starts: Array  # of each graph; -1 where it has no states
    ends: Array
    num_states: int

    def reversed(self) -> "Dag":
        order = self.order[::-1].copy()
        return Dag(order, self.head, self.tail, self.ends, self.starts, self.num_states)

    def initial_scores(self, dtype: DTypeLike = np.float64) -> Array:
        scores = np.full(self.num_states, -np.inf, dtype)
        scores[self.starts[self.starts >= 0]] = 0.0
        return scores

    def sweep(self, weights: Tensor, log_semiring: bool, dtype: torch.dtype) -> Tensor:
        """Float64 CPU weights (arcs,) -> scores (states,). Best paths are compared in `dtype`."""
        if not needs_autograd(weights):
            return torch.from_numpy(_scores(self, weights, log_semiring, dtype, np.empty(0)))
        scores: Tensor = _sweep(weights, self, log_semiring, dtype)[0]
        return scores


def make_dag(arcs: Array, state_splits: Array, arc_splits: Array) -> Dag:
    source, dest, is_sorted = dag.global_ends(arcs, state_splits, arc_splits)
    order = np.arange(len(arcs), dtype=np.int32)
    if not is_sorted:
        order, _, is_stuck = dag.topological_order(dest, arc_splits)
        is_stuck[source[source == dest]] = True
        if is_stuck.any():
            stuck = is_stuck.argmax()
            graph = int(np.searchsorted(state_splits, stuck, side="right")) - 1
            raise ValueError(
                f"graph {graph} has a cycle or self-loop, at or before state "
                f"{stuck - state_splits[graph]}; scores need an acyclic graph, such as a lattice"
            )
    starts, ends = state_splits[:-1].copy(), state_splits[1:] - 1
    empty = ends < starts
    starts[empty] = ends[empty] = -1
    return Dag(order, source, dest, starts, ends, len(arc_splits) - 1)


def best_arcs(graphs: Dag, weights: Tensor, dtype: torch.dtype) -> tuple[Array, Array]:
    """Each state's best score, and the arc that gives it."""
    scores = graphs.initial_scores(np.float64 if dtype == torch.float64 else np.float32)
    values = np.ascontiguousarray(weights.numpy(force=True), np.float64)
    chosen = np.full(graphs.num_states, -1, np.int32)
    dag.best_arcs(graphs.order, graphs.tail, graphs.head, values, scores, chosen)
    return scores, chosen


def _scores(
    graphs: Dag, weights: Tensor, log_semiring: bool, dtype: torch.dtype, shares: Array
) -> Array:
    """The states' scores. `shares` is empty, or else zeros that get the arcs' shares."""
    if log_semiring:
        scores, values = graphs.initial_scores(), np.ascontiguousarray(weights.numpy(force=True))
        dag.log_sweep(graphs.order, graphs.tail, graphs.head, values, scores, shares)
        return scores
    scores, chosen = best_arcs(graphs, weights, dtype)
    if len(shares):
        reached = chosen >= 0
        shares[chosen[reached]] = np.where(np.isnan(scores[reached]), np.nan, 1.0)
    return scores.astype(np.float64, copy=False)


class _Sweep:
    @staticmethod
    def forward(weights: Tensor, graphs: Dag, log_semiring: bool, dtype: torch.dtype) -> Tensors:
        scores = _scores(graphs, weights, log_semiring, dtype, shares := np.zeros(len(weights)))
        return torch.from_numpy(scores), torch.from_numpy(shares)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensors) -> None:
        ctx.graphs, ctx.log_semiring = inputs[1:3]
        ctx.save_for_backward(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, to_states: Tensor | None, to_shares: Tensor | None) -> Grads:
        graphs, (shares,) = ctx.graphs, ctx.saved_tensors
        tail, head = torch.from_numpy(graphs.tail), torch.from_numpy(graphs.head)
        size = graphs.num_states
        if to_states is None:
            to_states = shares.new_zeros(size)
        direct = None
        if to_shares is not None and ctx.log_semiring:  # share = exp(tail + weight - head)
            direct = _product(shares, to_shares)
            to_states = to_states + scatter(tail, direct, size) - scatter(head, direct, size)
        grad = _product(shares, gather(_flow(to_states, shares, graphs.reversed()), head))
        return grad if direct is None else grad + direct, None, None, None


class _Flow:
    @staticmethod
    def forward(amounts: Tensor, shares: Tensor, graphs: Dag) -> Tensor:
        result = amounts.detach().clone(memory_format=torch.contiguous_format)
        dag.flow(graphs.order, graphs.tail, graphs.head, shares.detach().numpy(), result.numpy())
        return result

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.graphs = inputs[2]
        ctx.save_for_backward(inputs[1], output)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        graphs, (shares, amounts) = ctx.graphs, ctx.saved_tensors
        back = _flow(grad, shares, graphs.reversed())
        tail, head = torch.from_numpy(graphs.tail), torch.from_numpy(graphs.head)
        return back, _product(gather(amounts, tail), gather(back, head)), None


def _product(x: Tensor, y: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return times(x, y)
    plain = x * y
    return times(x, y) if plain.sum().isnan() else plain


_sweep, _flow = as_function(_Sweep), as_function(_Flow)
