"""One run of the fused kernels on CPU tensors: totals and, where wanted, their gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.cpu.ctc import ctc_sums
from k2grad.kernels.cpu.frames import Frames, Sums
from k2grad.kernels.cpu.graph_sums import Direction, Problem, graph_sums
from k2grad.kernels.cpu.jit import Array
from k2grad.kernels.cpu.layout import MAX_LABEL
from k2grad.ops.fused_inputs import frames_of, segments_of, targets_of
from k2grad.ops.registry import opaque_operator

# Shaped like the posteriors and the counts; None is zero.
_Direction: TypeAlias = tuple[Tensor, Tensor | None] | None


class Pass(NamedTuple):
    """See `Sums`. With a direction, posteriors and counts are derivatives along it."""

    totals: Tensor
    posteriors: Tensor
    counts: Tensor
    columns: Tensor
    segments: Tensor


@dataclass(frozen=True)
class Wanted:
    posteriors: bool
    counts: bool
    # Shapes that follow from the inputs' shapes alone, as vmap and torch.compile need.
    static_shapes: bool = False


def label_error(graph: int, label: int, num_classes: int) -> ValueError:
    return ValueError(
        f"graph {graph} has label {label}, but log_probs has {num_classes} classes (labels 0 to "
        f"{num_classes - 1}); was the graph built for another token set?"
    )


def _new_sums(
    frames: Frames, num_frames: int, slots: int, counts: int, wanted: Wanted, direction: _Direction
) -> Sums:
    count = len(frames.segments)
    if direction is not None:
        _, num_frames, slots = direction[0].shape
    elif not wanted.static_shapes:
        num_frames = max(frames.segments[:, 2].tolist(), default=0)
    return Sums(
        np.empty(count),
        np.zeros((count, slots), np.int64),
        np.zeros((count * wanted.posteriors, num_frames, slots), frames.values.dtype),
        np.zeros(counts * wanted.counts),
    )


def _as_pass(sums: Sums, segments: Array) -> Pass:
    arrays = (sums.totals, sums.posteriors, sums.counts, sums.columns, segments)
    return Pass(*map(torch.from_numpy, arrays))


def _slopes(direction: Tensor | None, like: Array) -> Array:
    return like[:0] if direction is None else direction.detach().contiguous().numpy()


def ctc_pass(
    wanted: Wanted,
    direction: _Direction,
    log_probs: Tensor,
    scores: None,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
) -> Pass:
    _, num_frames, num_classes = log_probs.shape
    segments = segments_of("input_lengths", input_lengths, log_probs.shape)
    spelled = targets_of(targets, target_lengths, blank, segments, num_classes)
    longest = (
        targets.shape[-1] if wanted.static_shapes else max(spelled.lengths.tolist(), default=0)
    )
    frames = frames_of(log_probs, segments)
    sums = _new_sums(frames, num_frames, min(num_classes, longest + 1), 0, wanted, direction)
    slopes = None if direction is None else _slopes(direction[0], sums.posteriors)
    ctc_sums(frames, spelled, num_classes, sums, slopes)
    return _as_pass(sums, segments)


def graph_pass(
    wanted: Wanted,
    direction: _Direction,
    log_probs: Tensor,
    scores: Tensor,
    layout: Tensor,
    table: Tensor,
    slots: int,
    spans: Tensor,
    log_semiring: bool,
) -> Pass:
    _, num_frames, num_classes = log_probs.shape
    segments, graphs = segments_of("lengths", spans, log_probs.shape), table.numpy()
    too_large = np.flatnonzero(graphs[:, MAX_LABEL] >= num_classes)
    if len(too_large):
        raise label_error(too_large[0], graphs[too_large[0], MAX_LABEL], num_classes)
    frames = frames_of(log_probs, segments)
    counts = len(scores) * (len(segments) if len(graphs) == 1 else 1)
    sums = _new_sums(frames, num_frames, slots, counts, wanted, direction)
    weights = scores.detach().contiguous().numpy()
    along = None
    if direction is not None:
        along = Direction(
            _slopes(direction[0], sums.posteriors), _slopes(direction[1], sums.counts)
        )
    if len(segments):
        problem = Problem(layout.numpy(), graphs, weights, frames, num_classes, log_semiring)
        graph_sums(problem, sums, along)
    return _as_pass(sums, segments)


def _fake(wanted: list[bool], log_probs: Tensor, count: int, slots: int, counts: int) -> Any:
    return (
        log_probs.new_empty(count, dtype=torch.float64),
        log_probs.new_empty((count if wanted[0] else 0, log_probs.shape[1], slots)),
        log_probs.new_empty(counts if wanted[1] else 0, dtype=torch.float64),
        log_probs.new_empty((count, slots), dtype=torch.int64),
        log_probs.new_empty((count, 3), dtype=torch.int64),
    )


def _fake_ctc(wanted: list[bool], log_probs: Tensor, _: None, targets: Tensor, *rest: Any) -> Any:
    slots = torch.sym_min(log_probs.shape[2], targets.shape[-1] + 1)
    return _fake(wanted, log_probs, log_probs.shape[0], slots, 0)


def _fake_graph(wanted: list[bool], log_probs: Tensor, scores: Tensor, *rest: Any) -> Any:
    _, table, slots, spans, _ = rest
    counts = scores.shape[0] * (spans.shape[0] if table.shape[0] == 1 else 1)
    return _fake(wanted, log_probs, spans.shape[0], slots, counts)


_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
# The same passes, with no direction, as operators.
OPERATORS = {
    ctc_pass: opaque_operator(
        "_ctc_pass(bool[] wanted, Tensor log_probs, Tensor? scores, Tensor targets, "
        f"Tensor input_lengths, Tensor target_lengths, int blank) -> {_RESULTS}",
        lambda wanted, *inputs: tuple(ctc_pass(Wanted(wanted[0], wanted[1], True), None, *inputs)),
        _fake_ctc,
    ),
    graph_pass: opaque_operator(
        "_graph_pass(bool[] wanted, Tensor log_probs, Tensor scores, Tensor layout, Tensor table, "
        f"SymInt slots, Tensor spans, bool log_semiring) -> {_RESULTS}",
        lambda wanted, *inputs: tuple(
            graph_pass(Wanted(wanted[0], wanted[1], True), None, *inputs)
        ),
        _fake_graph,
    ),
}
