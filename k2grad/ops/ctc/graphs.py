"""Between CTC targets and their graphs, either of which may be the better one to sweep.

State 2u is the blank before token u, and state 2u + 1 is that token.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from k2grad.ops.ctc.targets import CtcSums, Targets
from k2grad.ops.ctc.totals import kernels
from k2grad.ops.graph.topology import GraphRequest, GraphSums, Topology, topology_of
from k2grad.ops.graph.totals import GraphTotals, checked_request
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.frames import Request
from k2grad.runtime.fused import Wanted

# The arcs of states 0 and 1, in the order of k2's ctc_graph: source and destination.
_FIRST_ARCS = np.array([[0, 0], [0, 1], [1, 2], [1, 1], [1, 3]])


@functools.lru_cache(maxsize=2)
def _pattern(bits: int, blank: int) -> Array:
    """(2 ** bits, 5, 4): the arcs of each position, with the blank for every label."""
    pattern = np.zeros((1 << bits, 5, 4), np.int32)
    pattern[:, :, :2] = _FIRST_ARCS + 2 * np.arange(len(pattern))[:, None, None]
    pattern[:, :, 2] = blank
    return pattern


def _arcs_of(targets: Targets) -> tuple[Array, Array]:
    """k2's arcs (arcs, 4), with scores of 0, and each graph's numbers of states and of arcs."""
    tokens, starts, lengths, blank = targets
    counts = lengths + 1  # of positions, where the last has the final label for a token
    splits = splits_of(counts)
    positions, lasts = np.arange(splits[-1]) - splits[:-1].repeat(counts), splits[1:] - 1
    indices = starts.repeat(counts) + positions
    labels = np.concatenate((tokens, [0]), dtype=np.int32, casting="unsafe").take(
        indices, mode="clip"
    )
    labels[lasts] = -1

    arcs = _pattern(int(counts.max(initial=0)).bit_length(), blank).take(positions, axis=0)
    arcs[:, 1, 2] = arcs[:, 3, 2] = labels
    arcs[:-1, 4, 2] = labels[1:]

    skips = np.zeros(len(arcs), bool)  # the blank, between unequal tokens
    skips[:-1], skips[lasts] = labels[1:] != labels[:-1], False
    exists = np.ones((len(arcs), 5), bool)
    exists[:, 4], exists[lasts, 2:] = skips, False
    sizes = np.empty((len(counts), 2), np.int64)
    sizes[:, 0], sizes[:, 1] = 2 * counts, 4 * lengths + 2 + np.add.reduceat(skips, splits[:-1])
    # NumPy selects items of 16 bytes several times faster than rows of four numbers.
    return arcs.view("V16").ravel()[exists.ravel()].view(np.int32).reshape(-1, 4), sizes


def as_graphs(request: Request, targets: Targets, log_semiring: bool = True) -> GraphRequest:
    lengths = np.minimum(targets.lengths, request.segments[:, 2] + 1)  # already too long for a path
    graphs = Topology(*_arcs_of(targets._replace(lengths=lengths)))
    scores = request.log_probs.new_zeros(len(graphs.arcs))
    direction = None if request.direction is None else scores[:0]
    return GraphRequest(request, graphs, scores, log_semiring, direction=direction)


def rehearsals(dtype: torch.dtype) -> list[list[Callable[[], object]]]:
    """For `runtime.ahead`: the kernels that sum CTC graphs on the CPU."""
    values, segments = torch.zeros(1, 1, 1, dtype=dtype), np.array([[0, 0, 1]])
    chosen, zero, index = kernels(values.device), np.zeros(1, np.int64), torch.tensor(segments)
    return [[
        lambda: chosen.sums(Request(values, segments, 1, 1, True), Targets(zero, zero, zero, 0)),
        lambda: chosen.spread(values, values[0, 0].double(), index[:, :1], index, values),
    ]]  # fmt: skip


def without_counts(sums: GraphSums) -> CtcSums:
    return CtcSums(sums.totals, sums.posteriors, sums.columns, sums.segments)


def recognise(arcs: Array, sizes: Array, any_scores: bool = True) -> Targets | None:
    """The targets, if these are the graphs that ctc_graph makes of some. Then they are valid.

    Without `any_scores`, the arcs' score bits must be 0 too.
    """
    (states, counts), (sources, dests, labels, scores) = sizes.T, arcs.T
    lengths = states // 2 - 1
    if not ((lengths >= 0) & (4 * lengths + 2 <= counts) & (counts <= 5 * lengths + 2)).all():
        return None
    tokens = labels[(sources == dests) & (labels > 0)].astype(np.int64)
    splits = splits_of(lengths)
    if len(tokens) != splits[-1]:
        return None
    targets = Targets(tokens, splits[:-1], lengths, 0)
    expected, expected_sizes = _arcs_of(targets)
    if (expected_sizes != sizes).any():
        return None
    if any_scores:  # whole rows compare several times faster than three columns
        expected[:, 3] = scores
    return targets if np.array_equal(expected, arcs) else None


class _CtcGraphTotals(GraphTotals):
    """For graphs that may have targets. On the CPU, CTC's kernels serve those with no scores."""

    def run(self, wanted: Wanted, *arguments: Any) -> GraphSums:
        log_probs, scores, arcs, sizes, *_, log_semiring = arguments
        is_by_numba = scores.is_cpu and kernels.name(scores.device) == "numba"
        may_serve = is_by_numba and log_semiring and not wanted.gradients[1]
        graphs, targets = topology_of(arcs, sizes), None
        if may_serve and not np.count_nonzero(scores.numpy(force=True)):
            targets = graphs.layout(recognise, lambda: recognise(graphs.arcs, graphs.sizes))
        if targets is None:
            return super().run(wanted, *arguments)
        frames = checked_request(wanted, *arguments).frames
        count = len(frames.segments)
        starts, lengths = (x if len(x) == count else x.repeat(count) for x in targets[1:3])
        slots = frames.slots or min(log_probs.shape[2], lengths.max(initial=0) + 1)
        totals, posteriors, *indices = kernels(scores.device).sums(
            frames._replace(slots=slots), targets._replace(starts=starts, lengths=lengths)
        )
        return GraphSums(totals, posteriors, totals.new_empty(0), *indices)


ctc_graph_totals = _CtcGraphTotals("ctc_graph")
