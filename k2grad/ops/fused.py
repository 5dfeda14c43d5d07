"""Totals of CTC targets and of graphs over log-probabilities, with no lattice."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from k2grad.kernels.transfer import move, widest_float
from k2grad.ops.checks import as_int, as_integers, check_floats
from k2grad.ops.function import is_compiling
from k2grad.ops.fused_function import fused_totals
from k2grad.ops.fused_inputs import MAX_CLASSES, MAX_FRAMES
from k2grad.ops.fused_passes import ctc_pass, graph_pass
from k2grad.ops.registry import differentiable_operator

Integers: TypeAlias = Tensor | Sequence[Any] | int
KERNEL_TYPES = (torch.float32, torch.float64)


def kernel_input(log_probs: Tensor) -> Tensor:
    """(N, T, C) log-probabilities in float32 or float64."""
    check_floats("log_probs", log_probs, 3, "(N, T, C)")
    _, frames, classes = log_probs.shape
    if frames > MAX_FRAMES or classes > MAX_CLASSES:
        raise ValueError(
            f"log_probs has {frames} frames and {classes} classes, "
            f"and the limits are {MAX_FRAMES} and {MAX_CLASSES}"
        )
    return log_probs.resolve_neg() if log_probs.dtype in KERNEL_TYPES else log_probs.float()


def one_per_row(name: str, values: Integers, rows: int) -> Tensor:
    result = as_integers(name, values)
    if result.dim() != 1 or result.shape[0] != rows:
        raise ValueError(
            f"{name} must have shape ({rows},), an entry a row, but has {tuple(result.shape)}"
        )
    return result


def spans_of(log_probs: Tensor, lengths: Integers | None, segments: Integers | None) -> Tensor:
    """The frames to score: (N,) lengths or (S, 3) segments."""
    if segments is None:
        if lengths is None:
            return torch.full((log_probs.shape[0],), log_probs.shape[1])
        return one_per_row("lengths", lengths, log_probs.shape[0])
    if lengths is not None:
        raise ValueError("give lengths or segments, not both")
    spans = as_integers("segments", segments)
    if spans.dim() != 2 or spans.shape[1] != 3:
        raise ValueError(
            f"segments must have shape (S, 3), each (row, start, duration), "
            f"but has {tuple(spans.shape)}"
        )
    return spans


def checked_targets(targets: Integers, rows: int) -> Tensor:
    tokens = as_integers("targets", targets)
    if tokens.dim() != 1 and (tokens.dim() != 2 or tokens.shape[0] != rows):
        raise ValueError(
            f"targets must have shape ({rows}, U) or be concatenated in 1-D, "
            f"but has shape {tuple(tokens.shape)}"
        )
    return tokens


def ctc_arguments(
    rows: int, targets: Integers, input_lengths: Integers, target_lengths: Integers, blank: int
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The same four, with their types and shapes checked but not yet their values."""
    return (
        checked_targets(targets, rows),
        one_per_row("input_lengths", input_lengths, rows),
        one_per_row("target_lengths", target_lengths, rows),
        as_int("blank", blank),
    )


def _ctc_totals(
    log_probs: Tensor,
    targets: Integers,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int,
    traced: bool = True,
) -> Tensor:
    values = kernel_input(log_probs)
    arguments = ctc_arguments(values.shape[0], targets, input_lengths, target_lengths, blank)
    return fused_totals(ctc_pass, traced, values, None, *arguments)


def _graph_totals(
    log_probs: Tensor,
    scores: Tensor,
    arcs: Tensor,
    sizes: Tensor,
    slots: int,
    spans: Tensor,
    log_semiring: bool,
    traced: bool = True,
) -> Tensor:
    values = kernel_input(log_probs)
    if sizes.shape[0] != 1 and sizes.shape[0] != spans.shape[0]:
        raise ValueError(
            f"there are {sizes.shape[0]} graphs for {spans.shape[0]} rows; "
            "give one graph for all rows, or one for each"
        )
    widest = widest_float(values.device)
    narrowed = scores if widest == torch.float64 else scores.float()  # before MPS sees them
    weights = move(narrowed, values.device, widest, copy=True)
    inputs = (arcs, sizes, slots, spans, bool(log_semiring))
    return fused_totals(graph_pass, traced, values, weights, *inputs)


_ctc_totals_op = differentiable_operator(
    "ctc_totals(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank) -> Tensor",
    _ctc_totals,
)
_graph_totals_op = differentiable_operator(
    "graph_totals(Tensor log_probs, Tensor scores, Tensor arcs, Tensor sizes, SymInt slots, "
    "Tensor spans, bool log_semiring) -> Tensor",
    _graph_totals,
)


def _dispatch(operator: Any, direct: Any) -> Callable[..., Tensor]:
    """Eager calls skip the dispatcher, which would cost more than a small batch."""
    return lambda *args: operator(*args) if is_compiling() else direct(*args, traced=False)


ctc_totals = _dispatch(_ctc_totals_op, _ctc_totals)
graph_totals = _dispatch(_graph_totals_op, _graph_totals)
