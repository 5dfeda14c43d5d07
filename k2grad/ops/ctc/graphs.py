"""Between CTC targets and their graphs, either of which may be the better one to sweep.

State 2u is the blank before token u, and state 2u + 1 is that token.
"""

from typing import Any

import numpy as np

from k2grad.ops.ctc.targets import CtcSums, Targets
from k2grad.ops.ctc.totals import kernels
from k2grad.ops.graph.topology import GraphRequest, GraphSums, Topology
from k2grad.ops.graph.totals import GraphTotals, checked_request
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.frames import Request
from k2grad.runtime.fused import Wanted


def _arcs_of(targets: Targets) -> tuple[Array, Array]:
    """The arcs in the order of k2's ctc_graph, and each graph's numbers of states and of arcs."""
    finals = 2 * targets.lengths[:, None] + 1
    states = np.arange(finals.max(initial=1) + 2)
    tokens = np.append(targets.tokens, 0).take(targets.starts[:, None] + states // 2, mode="clip")
    labels = np.where(states == finals, -1, np.where(states % 2, tokens, targets.blank))
    dests = states[:-2, None] + np.array([[0, 1, 2], [1, 0, 2]])[states[:-2] % 2]
    exists = (dests <= finals[:, :, None]) & (states[:-2] < finals)[:, :, None]
    exists[:, :, 2] &= labels[:, 2:] != labels[:, :-2]
    graphs, sources, steps = exists.nonzero()
    arcs = np.stack([sources, dests[sources, steps], labels[graphs, dests[sources, steps]]], axis=1)
    return arcs, np.stack([finals[:, 0] + 1, exists.sum((1, 2))], axis=1)


def as_graphs(request: Request, targets: Targets, log_semiring: bool = True) -> GraphRequest:
    lengths = np.minimum(targets.lengths, request.segments[:, 2] + 1)  # already too long for a path
    graphs = Topology(*_arcs_of(targets._replace(lengths=lengths)))
    scores = request.log_probs.new_zeros(len(graphs.arcs))
    direction = None if request.direction is None else scores[:0]
    return GraphRequest(request, graphs, scores, log_semiring, direction=direction)


def without_counts(sums: GraphSums) -> CtcSums:
    return CtcSums(sums.totals, sums.posteriors, sums.columns, sums.segments)


def _recognise(graphs: Topology) -> Targets | None:
    (states, arcs), (sources, dests, labels) = graphs.sizes.T, graphs.arcs.T[:3]
    lengths = states // 2 - 1
    if not ((states % 2 == 0) & (4 * lengths + 2 <= arcs) & (arcs <= 5 * lengths + 2)).all():
        return None
    tokens = labels[(sources == dests) & (sources % 2 == 1)].astype(np.int64)
    splits = splits_of(lengths)
    if len(tokens) != splits[-1] or (tokens <= 0).any():
        return None
    targets = Targets(tokens, splits[:-1], lengths, 0)
    is_same = all(map(np.array_equal, _arcs_of(targets), (graphs.arcs[:, :3], graphs.sizes)))
    return targets if is_same else None


def targets_of(graphs: Topology) -> Targets | None:
    """The targets, if these are the graphs that ctc_graph makes of some."""
    return graphs.layout(_recognise, lambda: _recognise(graphs))


class _CtcGraphTotals(GraphTotals):
    """For graphs that have targets. On the CPU, CTC's kernels serve while they have no scores."""

    def run(self, wanted: Wanted, *arguments: Any) -> GraphSums:
        log_probs, scores, *_, log_semiring = arguments
        is_by_numba = scores.is_cpu and kernels.name(scores.device) == "numba"
        if wanted.slopes[1] or not (log_semiring and is_by_numba) or scores.numpy(force=True).any():
            return super().run(wanted, *arguments)
        frames, graphs, *_ = checked_request(wanted, *arguments)
        targets, count = targets_of(graphs), len(frames.segments)
        assert targets is not None
        starts, lengths = np.resize(targets.starts, count), np.resize(targets.lengths, count)
        slots = frames.slots or min(log_probs.shape[2], lengths.max(initial=0) + 1)
        totals, posteriors, *places = kernels(scores.device).sums(
            frames._replace(slots=slots), targets._replace(starts=starts, lengths=lengths)
        )
        return GraphSums(totals, posteriors, totals.new_empty(0), *places)


ctc_graph_totals = _CtcGraphTotals("ctc_graph")
