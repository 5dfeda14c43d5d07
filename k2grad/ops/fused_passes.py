"""One run of the fused kernels: totals and, where wanted, their gradients."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from k2grad.kernels.interface import Array, Pass, Request, Targets, Topology
from k2grad.kernels.transfer import widest_float
from k2grad.ops.fused_inputs import checked_ctc, segments_of
from k2grad.ops.kernel_choice import kernels_for
from k2grad.ops.registry import opaque_operator

_Direction: TypeAlias = tuple[Tensor, Tensor | None] | None

# By the identity of a tensor of arcs, which is all that an operator can be given.
_topologies: dict[int, tuple[Topology, Any]] = {}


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


def _topology_of(arcs: Tensor, sizes: Tensor) -> Topology:
    """`arcs` is a private copy that never changes, so its layouts last as long as it does."""
    key = id(arcs)
    if key not in _topologies:
        topology = Topology(arcs.detach().numpy(), sizes.numpy())
        # Not a lambda: Python swallows a Ctrl-C that lands in a callback's own code.
        _topologies[key] = topology, weakref.ref(arcs, functools.partial(_topologies.pop, key))
    return _topologies[key][0]


def _request(
    wanted: Wanted, direction: _Direction, log_probs: Tensor, segments: Array, slots: int
) -> Request:
    if direction is not None:
        _, num_frames, slots = direction[0].shape
    elif wanted.static_shapes:
        num_frames = log_probs.shape[1]
    else:
        num_frames = max(segments[:, 2].tolist(), default=0)
    flags = wanted.posteriors, wanted.counts
    return Request(log_probs, segments, num_frames, slots, *flags, direction)


def ctc_request(
    wanted: Wanted,
    direction: _Direction,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
) -> tuple[Request, Targets]:
    shape = log_probs.shape
    segments, spelled = checked_ctc(shape, targets, input_lengths, target_lengths, blank)
    longest = (
        targets.shape[-1] if wanted.static_shapes else max(spelled.lengths.tolist(), default=0)
    )
    return _request(wanted, direction, log_probs, segments, min(shape[2], longest + 1)), spelled


def ctc_pass(
    wanted: Wanted, direction: _Direction, log_probs: Tensor, scores: None, *rest: Any
) -> Pass:
    return kernels_for(log_probs.device).sum_ctc(*ctc_request(wanted, direction, log_probs, *rest))


def graph_pass(
    wanted: Wanted,
    direction: _Direction,
    log_probs: Tensor,
    scores: Tensor,
    arcs: Tensor,
    sizes: Tensor,
    slots: int,
    spans: Tensor,
    log_semiring: bool,
) -> Pass:
    """`sizes` is each graph's states and arcs, and no graph has more labels than `slots`."""
    segments = segments_of("lengths", spans.cpu(), log_probs.shape)
    graphs, num_classes = _topology_of(arcs, sizes), log_probs.shape[2]
    if graphs.max_label >= num_classes:
        arc = int(np.argmax(graphs.arcs[:, 2] >= num_classes))
        graph = np.count_nonzero(graphs.sizes[:, 1].cumsum() <= arc)
        raise label_error(int(graph), graphs.arcs[arc, 2], num_classes)
    request = _request(wanted, direction, log_probs, segments, slots * wanted.static_shapes)
    return kernels_for(log_probs.device).sum_graphs(request, graphs, scores, log_semiring)


def _weighted_counts(
    weights: Tensor,
    log_probs: Tensor,
    scores: Tensor,
    arcs: Tensor,
    sizes: Tensor,
    spans: Tensor,
    log_semiring: bool,
) -> Tensor:
    """The gradient of one graph's scores, for inputs that `graph_pass` has accepted."""
    segments = segments_of("lengths", spans.cpu(), log_probs.shape)
    request = Request(log_probs, segments, 0, 0, posteriors=False, counts=True)
    count = kernels_for(log_probs.device).weighted_counts
    return count(request, _topology_of(arcs, sizes), scores, log_semiring, weights)


def _fake(wanted: list[bool], log_probs: Tensor, count: int, slots: int, counts: int) -> Any:
    widest = widest_float(log_probs.device)
    return (
        log_probs.new_empty(count, dtype=widest),
        log_probs.new_empty((count if wanted[0] else 0, log_probs.shape[1], slots)),
        log_probs.new_empty(counts if wanted[1] else 0, dtype=widest),
        log_probs.new_empty((count, slots), dtype=torch.int64),
        log_probs.new_empty((count, 3), dtype=torch.int64),
    )


def _fake_ctc(wanted: list[bool], log_probs: Tensor, _: None, targets: Tensor, *rest: Any) -> Any:
    slots = torch.sym_min(log_probs.shape[2], targets.shape[-1] + 1)
    return _fake(wanted, log_probs, log_probs.shape[0], slots, 0)


def _fake_graph(wanted: list[bool], log_probs: Tensor, scores: Tensor, *rest: Any) -> Any:
    _, sizes, slots, spans, _ = rest
    counts = scores.shape[0] * (spans.shape[0] if sizes.shape[0] == 1 else 1)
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
        "_graph_pass(bool[] wanted, Tensor log_probs, Tensor scores, Tensor arcs, Tensor sizes, "
        f"SymInt slots, Tensor spans, bool log_semiring) -> {_RESULTS}",
        lambda wanted, *inputs: tuple(
            graph_pass(Wanted(wanted[0], wanted[1], True), None, *inputs)
        ),
        _fake_graph,
    ),
}
weighted_counts = opaque_operator(
    "_weighted_counts(Tensor weights, Tensor log_probs, Tensor scores, Tensor arcs, Tensor sizes, "
    "Tensor spans, bool log_semiring) -> Tensor",
    _weighted_counts,
    lambda weights, log_probs, scores, *_: scores.new_empty(scores.shape),
)
# A copy that torch.compile cannot see through, and so will not replace with the original.
snapshot = opaque_operator("_snapshot(Tensor values) -> Tensor", torch.clone, torch.empty_like)
