"""The autograd Function around a fused pass.

The forward pass computes the gradients as well, in a compact form, and returns them as
outputs. Backward only scales them. A gradient that arrives *at* those outputs asks for a second
derivative, which is one more pass, in dual numbers.

The arc counts of one graph for many rows may be too many to keep. Then a second Function
computes them in the backward pass, where the rows' weights are known.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from k2grad.kernels.counts import count_limit, ordered_sum, weigh_rows
from k2grad.kernels.interface import Pass
from k2grad.kernels.transfer import move
from k2grad.ops.function import (
    as_function,
    is_transformed,
    map_over_batch,
    refuse_derivative,
    times,
)
from k2grad.ops.fused_passes import OPERATORS, Wanted, graph_pass, snapshot, weighted_counts
from k2grad.ops.kernel_choice import kernels_for

_NO_THIRD_DERIVATIVE = (
    "k2grad's fused scores have first and second derivatives only; "
    "get_tot_scores on a lattice has all orders"
)


@dataclass(frozen=True)
class _Call:
    run: Callable[..., Pass]
    wanted: Wanted
    traced: bool
    transformed: bool  # torch.func wraps what is saved, even after it has returned
    recounts: bool = False  # the scores' first derivative is left to _Recount

    def with_counts(self) -> "_Call":
        return replace(self, wanted=replace(self.wanted, counts=True), recounts=False)


class _FusedTotals:
    @staticmethod
    def forward(call: _Call, log_probs: Tensor, scores: Tensor | None, *rest: Any) -> Any:
        if call.traced:
            flags = [call.wanted.posteriors, call.wanted.counts]
            result = Pass(*OPERATORS[call.run](flags, log_probs, scores, *rest))
        else:
            result = call.run(call.wanted, None, log_probs, scores, *rest)
        # Only second derivatives read these. `.data` lets the caller edit log_probs before a
        # first-order backward pass, and the copy of the totals shows whether that happened.
        return *result, log_probs.detach() if call.traced else log_probs.data, result.totals.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, ctx.rest = inputs[0], inputs[3:]
        ctx.save_for_backward(*output[1:], inputs[2])
        ctx.mark_non_differentiable(*output[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, weights: Any, to_posteriors: Any, to_counts: Any, *_: Any) -> Any:
        posteriors, counts, columns, segments, log_probs, totals, scores = ctx.saved_tensors
        call, (_, needs_log_probs, needs_scores, *_) = ctx.call, ctx.needs_input_grad
        recounts = call.recounts
        call = call.with_counts() if recounts else call
        if needs_log_probs > call.wanted.posteriors or needs_scores > call.wanted.counts:
            raise RuntimeError(
                "k2grad: an input did not appear to require grad in the forward call, "
                "so its gradient was not kept"
            )
        # The tropical total is piecewise linear.
        is_curved = call.run is not graph_pass or ctx.rest[-1]
        second = None
        if is_curved and (to_posteriors is not None or to_counts is not None):
            arc_scores = None if scores is None else scores.detach()
            kept = (totals, columns, log_probs, arc_scores, *ctx.rest)
            along_frames = torch.zeros_like(posteriors) if to_posteriors is None else to_posteriors
            second = _hessian_product(call, along_frames, to_counts, *kept)
            refusal = refuse_derivative(_NO_THIRD_DERIVATIVE, posteriors, counts)
            second = [part + refusal.to(part.dtype) for part in second]
        if weights is None:
            weights = torch.zeros_like(totals)

        to_log_probs = to_scores = None
        is_plain = not (call.traced or call.transformed or torch.is_grad_enabled())
        if needs_log_probs and second is None and is_plain:
            spread = kernels_for(posteriors.device).spread
            to_log_probs = spread(posteriors, weights, columns, segments, log_probs)
        if needs_log_probs and to_log_probs is None:
            terms = times(posteriors, weights.to(posteriors.dtype)[:, None, None])
            terms = terms if second is None else terms + second[0]
            to_log_probs = _spread_by_torch(terms, columns, segments, log_probs.shape)
        if needs_scores and not recounts:
            to_scores = _sum_counts(counts, weights, ctx.rest[1], scores.shape[0], is_plain)
        if needs_scores and second is not None:
            is_shared = ctx.rest[1].shape[0] == 1
            curvature = (
                ordered_sum(second[1].view(len(totals), len(scores))) if is_shared else second[1]
            )
            to_scores = curvature if to_scores is None else to_scores + curvature
        return None, to_log_probs, to_scores, *[None] * len(ctx.rest)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *inputs: Any) -> Any:
        # A batched tensor hides that it requires grad, so look again.
        wanted = _wanted(inputs[0], inputs[1], static_shapes=True)
        wanted = replace(
            wanted,
            posteriors=wanted.posteriors or call.wanted.posteriors,
            counts=wanted.counts or call.wanted.counts,
        )
        arguments = (replace(call, wanted=wanted), *inputs)
        return map_over_batch(_fused_totals, info.batch_size, in_dims, arguments)


class _HessianProduct:
    """Linear and symmetric in its direction, so it is its own backward pass."""

    @staticmethod
    def forward(call: _Call, along_frames: Any, along_arcs: Any, *kept: Any) -> Any:
        totals, columns, *inputs = kept
        result = call.run(call.wanted, (along_frames, along_arcs), *inputs)
        tolerance = 1e-11 if totals.dtype == torch.float64 else 1e-6
        is_same = torch.allclose(result.totals, totals, tolerance, tolerance, equal_nan=True)
        # Each set of kernels has its own order of columns, which matters where there is a path.
        is_moved = (result.columns != columns) & totals.isfinite()[:, None]
        if not is_same or is_moved.any():
            raise RuntimeError(
                "k2grad: log_probs, lengths or targets were edited in place after the forward "
                "call, or K2GRAD_KERNELS changed, and a second derivative needs their old values"
            )
        return result.posteriors, result.counts

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, ctx.kept = inputs[0], inputs[3:]

    @staticmethod
    def backward(ctx: Any, along_frames: Tensor, along_arcs: Tensor) -> Any:
        products = _hessian_product(ctx.call, along_frames, along_arcs, *ctx.kept)
        needed = [
            p if need else None for p, need in zip(products, ctx.needs_input_grad[1:3], strict=True)
        ]
        return None, *needed, *[None] * len(ctx.kept)


class _Recount:
    """Passes a shared graph's totals on, and sweeps again for the gradient of its scores.

    Its backward pass comes first, so its copy of log_probs is gone before their gradient is made.
    """

    @staticmethod
    def forward(call: _Call, totals: Tensor, log_probs: Tensor, scores: Tensor, *rest: Any) -> Any:
        _, _, _, spans, _ = rest
        return totals.clone(), snapshot(log_probs), snapshot(spans)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, ctx.rest = inputs[0], inputs[4:]
        ctx.save_for_backward(*output[1:], inputs[3])
        ctx.set_materialize_grads(False)
        if not ctx.call.wanted.posteriors:
            ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, weights: Any, to_log_probs: Any, _: Any) -> Any:
        log_probs, spans, scores = ctx.saved_tensors
        arcs, sizes, slots, _, log_semiring = ctx.rest
        if weights is None:
            to_scores = None
        elif torch.is_grad_enabled():  # a second derivative needs each row's counts
            inputs = (log_probs, scores, arcs, sizes, slots, spans, log_semiring)
            counts = Pass(*_fused_totals(ctx.call.with_counts(), *inputs)[:5]).counts
            to_scores = _sum_counts(counts, weights, sizes, scores.shape[0], is_plain=False)
        else:
            to_scores = weighted_counts(
                weights, log_probs, scores, arcs, sizes, spans, log_semiring
            )
        return None, weights, to_log_probs, to_scores, *[None] * len(ctx.rest)


_fused_totals = as_function(_FusedTotals)
_recount = as_function(_Recount)
_hessian_product = as_function(_HessianProduct)


def _spread_by_torch(terms: Tensor, columns: Tensor, segments: Tensor, shape: torch.Size) -> Tensor:
    rows, num_frames, classes = shape
    time = segments[:, 1, None] + torch.arange(terms.shape[1], device=terms.device)
    frame = segments[:, 0, None] * num_frames + time.clamp(max=num_frames - 1)  # padding adds 0
    places = frame[:, :, None] * classes + columns[:, None, :]
    flat = terms.new_zeros(rows * num_frames * classes)
    return flat.scatter_add(0, places.flatten(), terms.flatten()).view(shape)


def _sum_counts(
    counts: Tensor, weights: Tensor, sizes: Tensor, num_arcs: int, is_plain: bool
) -> Tensor:
    if sizes.shape[0] != 1:
        repeats = move(sizes[:, 1], weights.device)
        return times(counts, weights.repeat_interleave(repeats, output_size=num_arcs))
    by_row = counts.view(weights.shape[0], num_arcs)
    return weigh_rows(by_row, weights) if is_plain else ordered_sum(times(by_row, weights[:, None]))


def _has_too_many_counts(scores: Tensor, sizes: Tensor, spans: Tensor) -> bool:
    rows = spans.shape[0]
    return sizes.shape[0] == 1 and rows > 1 and rows * scores.shape[0] > count_limit(scores.device)


def _wanted(log_probs: Tensor, scores: Tensor | None, static_shapes: bool) -> Wanted:
    if is_transformed():  # which hides what an outer transform will differentiate
        return Wanted(True, scores is not None, static_shapes)
    recording = torch.is_grad_enabled()
    to_scores = recording and scores is not None and scores.requires_grad
    return Wanted(recording and log_probs.requires_grad, to_scores, static_shapes)


def fused_totals(
    run: Callable[..., Pass], traced: bool, log_probs: Tensor, scores: Tensor | None, *rest: Any
) -> Tensor:
    """The differentiable totals of a pass. `scores` must be a tensor that nobody will edit."""
    call = _Call(run, _wanted(log_probs, scores, static_shapes=traced), traced, is_transformed())
    if scores is not None and call.wanted.counts and not call.transformed:
        _, sizes, _, spans, _ = rest
        if _has_too_many_counts(scores, sizes, spans):
            call = replace(call, wanted=replace(call.wanted, counts=False), recounts=True)
    totals: Tensor = _fused_totals(call, log_probs, scores, *rest)[0]
    if call.recounts:
        totals = _recount(call, totals, log_probs, scores, *rest)[0]
    return totals
