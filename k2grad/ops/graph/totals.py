"""The operation: its checks, and the gradients of the log-probs and of the graphs' scores."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.graph.counts import count_limit, ordered_sum, weigh_rows
from k2grad.ops.graph.topology import GraphRequest, GraphSums, label_error, topology_of
from k2grad.runtime.arrays import row_of
from k2grad.runtime.checks import check_score_count, kernel_input, segments_of
from k2grad.runtime.devices import KernelChoice, move, widest_float
from k2grad.runtime.frames import Request, spread_by_torch
from k2grad.runtime.function import Context, Grads, Tensors, as_function, times
from k2grad.runtime.fused import FusedOperation, Reduction, Wanted
from k2grad.runtime.operators import opaque_operator
from k2grad.runtime.versions import is_transformed


class Kernels(Protocol):
    """Each module of kernels. Results are on the device of the log-probs."""

    spread: Callable[..., Tensor]

    def sums(self, request: GraphRequest) -> GraphSums: ...

    def weighted_counts(self, request: GraphRequest, weights: Tensor) -> Tensor:
        """One graph's counts (arcs,), summed over segments in memory that does not grow with them.

        Zero times NaN or infinity is zero.
        """


kernels = KernelChoice[Kernels](__package__)


def is_worth_fusing(device: torch.device) -> bool:
    """False on a GPU with no Triton, where k2's own lattices may beat a loop over frames."""
    return device.type == "cpu" or kernels.name(device) == "triton"


def checked_request(wanted: Wanted, *arguments: Any) -> GraphRequest:
    log_probs, scores, arcs, sizes, slots, spans, log_semiring = arguments
    segments = segments_of("lengths", spans.cpu(), log_probs.shape)
    graphs, (_, num_frames, num_classes) = topology_of(arcs, sizes), log_probs.shape
    if graphs.max_label >= num_classes:
        arc = int(np.argmax(graphs.arcs[:, 2] >= num_classes))
        raise label_error(row_of(arc, graphs.sizes[:, 1]), graphs.arcs[arc, 2], num_classes)
    along_frames, along_arcs = wanted.direction or (None, None)
    if along_frames is not None:
        _, num_frames, slots = along_frames.shape
    elif not wanted.static_shapes:
        num_frames, slots = max(segments[:, 2].tolist(), default=0), 0
    frames = Request(log_probs, segments, num_frames, slots, wanted.gradients[0], along_frames)
    return GraphRequest(frames, graphs, scores, log_semiring, wanted.gradients[1], along_arcs)


class GraphTotals(FusedOperation):
    """(N, T, C) log-probs and valid graphs -> the total of each of some segments.

    `sizes` has each graph's states and arcs, and no graph has more labels than `slots`. `spans`
    is (N,) lengths or (S, 3) segments.
    """

    num_inputs = num_indices = 2
    schema = (
        "Tensor log_probs, Tensor scores, Tensor arcs, Tensor sizes, SymInt slots, Tensor spans, "
        "bool log_semiring"
    )

    def totals(
        self, arguments: Sequence[Any], reduction: Reduction | None = None, traced: bool = False
    ) -> Tensor:
        log_probs, scores, *rest = arguments
        values, (arcs, sizes, _, spans, _) = kernel_input(log_probs), rest
        check_score_count(scores, arcs.shape[0])
        graphs, rows = sizes.shape[0], spans.shape[0]
        if graphs != 1 and graphs != rows:
            raise ValueError(
                f"there are {graphs} graphs for {rows} rows; "
                "give one graph for all rows, or one for each"
            )
        widest = widest_float(values.device)
        narrowed = scores if widest == torch.float64 else scores.float()  # before MPS sees them
        own = move(narrowed, values.device, widest, copy=True)  # which nobody will edit
        is_learned = own.requires_grad and graphs == 1 and rows > 1 and not is_transformed()
        if not (is_learned and rows * own.shape[0] > count_limit(own.device)):
            return super().totals((values, own, *rest), reduction, traced)
        totals = super().totals((values, own.detach(), *rest), None, traced)
        totals = _recount(totals, values, own, *rest)[0]
        return totals if reduction is None else reduction.loss(totals)

    def run(self, wanted: Wanted, *arguments: Any) -> GraphSums:
        return kernels(arguments[0].device).sums(checked_request(wanted, *arguments))

    def fake(self, gradients: Sequence[bool], *arguments: Any) -> Tensors:
        log_probs, scores, _, sizes, slots, spans, _ = arguments
        count = spans.shape[0]
        counts = scores.shape[0] * (count if sizes.shape[0] == 1 else 1)
        return (
            scores.new_empty(count),
            log_probs.new_empty((count if gradients[0] else 0, log_probs.shape[1], slots)),
            scores.new_empty(counts if gradients[1] else 0),
            log_probs.new_empty((count, slots), dtype=torch.int64),
            log_probs.new_empty((count, 3), dtype=torch.int64),
        )

    def gradient(
        self, index: int, found: Tensors, weights: Tensor, arguments: Sequence[Any], is_plain: bool
    ) -> Tensor:
        _, posteriors, counts, columns, segments = found
        log_probs, scores, _, sizes, *_ = arguments
        if index == 0:
            spread = kernels(log_probs.device).spread if is_plain else spread_by_torch
            return spread(posteriors, weights, columns, segments, log_probs)
        if sizes.shape[0] != 1:
            repeats = move(sizes[:, 1], weights.device)
            return times(counts, weights.repeat_interleave(repeats, output_size=scores.shape[0]))
        by_row = counts.view(weights.shape[0], scores.shape[0])
        if is_plain:
            return weigh_rows(by_row, weights)
        return ordered_sum(times(by_row, weights[:, None]))

    def is_linear(self, arguments: Sequence[object]) -> bool:
        return not arguments[-1]


graph_totals = GraphTotals("graph")


def _count_by_weight(weights: Tensor, *arguments: object) -> Tensor:
    request = checked_request(Wanted([False, True]), *arguments)
    return kernels(weights.device).weighted_counts(request, weights)


_weighted_counts = opaque_operator(
    f"_weighted_counts(Tensor weights, {GraphTotals.schema}) -> Tensor",
    _count_by_weight,
    lambda weights, log_probs, scores, *_: scores.new_empty(scores.shape),
)
# A copy that torch.compile cannot see through, and so will not replace with the original.
_snapshot = opaque_operator("_snapshot(Tensor values) -> Tensor", torch.clone, torch.empty_like)


class _Recount:
    """Gives totals the gradient of a shared graph whose counts are too many to keep row by row.

    It sweeps again in the backward pass, where the rows' weights are known. That comes before
    the totals' own backward pass, so this copy of log_probs is gone before their gradient is made.
    """

    @staticmethod
    def forward(totals: Tensor, log_probs: Tensor, scores: Tensor, *rest: object) -> Tensors:
        _, _, _, spans, _ = rest
        return totals.clone(), _snapshot(log_probs), _snapshot(spans)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.rest = inputs[3:]
        ctx.save_for_backward(*output[1:], inputs[2])
        ctx.set_materialize_grads(False)
        if not inputs[1].requires_grad:
            ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Context, weights: Any, to_log_probs: Any, _: object) -> Grads:
        if weights is None:
            return None, to_log_probs, *[None] * 6
        (log_probs, spans, scores), (arcs, sizes, slots, _, log_semiring) = (
            ctx.saved_tensors,
            ctx.rest,
        )
        arguments = log_probs, scores, arcs, sizes, slots, spans, log_semiring
        if not torch.is_grad_enabled():
            return weights, to_log_probs, _weighted_counts(weights, *arguments), *[None] * 5
        # A second derivative needs each row's counts, and mixes the two inputs.
        grad, to_scores = graph_totals.gradients_anew(weights, *arguments)
        return None, grad if to_log_probs is None else grad + to_log_probs, to_scores, *[None] * 5


_recount = as_function(_Recount)
