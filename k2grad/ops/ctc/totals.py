"""The operation, and the loss that is made of it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from k2grad.ops.ctc.targets import CtcSums, Targets, fetch_ctc, targets_from
from k2grad.runtime.checks import segments_from
from k2grad.runtime.devices import KernelChoice, move, widest_float
from k2grad.runtime.frames import Request, spread_by_torch
from k2grad.runtime.function import Tensors
from k2grad.runtime.fused import FusedOperation, Reduction, Wanted


class Kernels(Protocol):
    """Each module of kernels. Results are on the device of the log-probs.

    One may also have a `Loss`, for `loss.py`.
    """

    spread: Callable[..., Tensor]

    def sums(self, request: Request, targets: Targets) -> CtcSums: ...

    def align(self, request: Request, targets: Targets) -> Tensors:
        """The best paths' labels (N, T) and scores. Padding, and a row with none, get -1."""


kernels = KernelChoice[Kernels](__package__)


class _CtcTotals(FusedOperation):
    """(T, N, C) log-probs, and targets as `ctc_arguments` returns them -> (N,) totals.

    In place of the input lengths there may be (S, 3) segments, each with a target.
    """

    num_inputs, num_indices = 1, 2
    schema = (
        "Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank"
    )

    def __init__(self, name: str, name_of_lengths: str) -> None:
        super().__init__(name)
        self._name_of_lengths = name_of_lengths  # for errors

    def run(self, wanted: Wanted, *arguments: Any) -> CtcSums:
        log_probs = arguments[0].transpose(0, 1)
        shape = log_probs.shape
        tokens, spans, sizes, num_frames, longest = fetch_ctc(
            shape, arguments[1:], self._name_of_lengths
        )
        segments, targets, classes = (
            segments_from(spans),
            targets_from(tokens, sizes, arguments[4]),
            shape[2],
        )
        if wanted.static_shapes:
            num_frames, longest = shape[1], tokens.shape[-1]
        slots, direction = min(classes, longest + 1), None
        if wanted.direction:
            _, num_frames, slots = (direction := wanted.direction[0]).shape
        request = Request(log_probs, segments, num_frames, slots, wanted.gradients[0], direction)
        return kernels(log_probs.device).sums(request, targets)

    def fake(self, gradients: Sequence[bool], *arguments: Any) -> Tensors:
        log_probs, targets, spans, *_ = arguments
        (num_frames, _, classes), rows = log_probs.shape, spans.shape[0]
        slots = torch.sym_min(classes, targets.shape[-1] + 1)
        return (
            log_probs.new_empty(rows, dtype=widest_float(log_probs.device)),
            log_probs.new_empty((rows if gradients[0] else 0, num_frames, slots)),
            log_probs.new_empty((rows, slots), dtype=torch.int64),
            log_probs.new_empty((rows, 3), dtype=torch.int64),
        )

    def gradient(
        self, index: int, found: Tensors, weights: Tensor, arguments: Sequence[Any], is_plain: bool
    ) -> Tensor:
        like = arguments[0].transpose(0, 1)
        spread = kernels(like.device).spread if is_plain else spread_by_torch
        return spread(found[1], weights, found[2], found[3], like).transpose(0, 1)


ctc_totals = _CtcTotals("ctc", "input_lengths")
graph_target_totals = _CtcTotals("graph_target", "lengths")


def ctc_reduction(
    reduction: str, target_lengths: Tensor | None, zero_infinity: bool, like: Tensor
) -> Reduction:
    """From totals to a loss `like` this tensor. "mean" counts an empty target as one token."""
    if reduction != "mean" or target_lengths is None or not target_lengths.numel():
        return Reduction(reduction, like.dtype, zero_infinity)
    # The sign and the mean are in the divisors, as each operation on a GPU is a launch.
    device, rows = like.device, target_lengths.shape[0]
    divisors = target_lengths.clamp(min=1).type(widest_float(device)).mul_(-rows)
    return Reduction("sum", like.dtype, zero_infinity, move(divisors, device))


def loss_by_totals(
    log_probs: Tensor, arguments: tuple[Any, ...], kind: str, zero_infinity: bool
) -> Tensor:
    """(T, N, C) log-probs, and what `ctc_arguments` returns -> the loss."""
    reduction = ctc_reduction(kind, arguments[2], zero_infinity, log_probs)
    return ctc_totals(log_probs, *arguments, reduction=reduction)
