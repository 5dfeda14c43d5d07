"""Dense intersections: the backend builds the lattice, and gradients return through its maps."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import carry_attributes
from k2grad.autograd.dense import as_segments, with_borders
from k2grad.autograd.fused import totals_over
from k2grad.autograd.phantom import phantom_intersect_scores
from k2grad.autograd.prepared import PreparedGraphs
from k2grad.autograd.requests import (
    Request,
    beam_search,
    check_graph_count,
    exact_search,
    make_request,
    paired_segments,
)
from k2grad.autograd.scores import get_tot_scores, keep_unrounded
from k2grad.backend import arcs as flat
from k2grad.backend.checks import host_magnitude
from k2grad.backend.interface import CheckedGraphs, Dense, ExactSearch, Lattice
from k2grad.backend.partial import with_made_up_sources
from k2grad.ops.index.functions import gather
from k2grad.runtime.devices import upload, widest_float
from k2grad.runtime.function import needs_autograd
from k2grad.runtime.k2_types import DenseFsaVec, Fsa, FsaT
from k2grad.runtime.scores import LARGE_OFFSET
from k2grad.runtime.versions import eager

MAX_STATES, MAX_ARCS = 15000000, 1073741824  # k2's defaults
# The search sees one of these for NaN and +inf: high enough to survive in a row that has one on a
# path, and elsewhere too low to push other paths out of the beam.
_ON_A_PATH, _OFF_ALL_PATHS = 0.0, -100.0
_TOO_LARGE = (
    "the scores are too large for the beam to show in float32; intersect_tot_scores has no such "
    "limit"
)

_Search = Callable[[CheckedGraphs, Dense], Lattice]


def _best_scores(request: Request, segments: Tensor) -> Tensor:
    """The unpruned best score of each lattice, on the CPU."""
    log_probs, spans = as_segments(request.dense)
    with torch.no_grad():
        graphs = PreparedGraphs(request.graphs, request.checked.scores, log_probs.shape[2], True)
        return totals_over("a_fsas", graphs, log_probs, spans[segments], log_semiring=False).cpu()


def _tame(scores: Tensor, on_a_path: Tensor) -> Tensor:
    stand_in = torch.where(on_a_path, _ON_A_PATH, _OFF_ALL_PATHS).to(scores)
    return torch.where(scores < math.inf, scores, stand_in)


def _poison(lattice: Lattice, poisoned: Tensor) -> None:
    """Put NaN on the final arcs of each row that has one on a path, pruned away or not."""
    values, rows = lattice.arcs.values, flat.graph_of_arcs(lattice.arcs)
    ends = poisoned.to(rows.device)[rows] & (values[:, 2] == -1)
    lattice.scores.masked_fill_(ends, math.nan)
    for row in set(poisoned.nonzero().flatten().tolist()) - set(rows[ends].tolist()):
        raise ValueError(f"row {row} has NaN on a path, and the search found no path to carry it")


def _search(request: Request, segments: Tensor, search: _Search) -> Lattice:
    if not segments.numel():
        nothing, no_arcs = flat.select_graphs(request.graphs, segments)
        return Lattice(nothing, no_arcs, no_arcs, flat.score_column(nothing.values))
    checked, dense = request.checked, with_borders(request.dense)
    size = request.magnitude or host_magnitude(dense.scores)
    if not (size.has_poison or checked.magnitude.has_poison):
        return search(checked, dense)
    poisoned = _best_scores(request, segments).isnan()
    frames = torch.isin(flat.row_ids(dense.row_splits), segments[poisoned])
    if checked.magnitude.has_poison:
        checked = checked._replace(scores=_tame(checked.scores, poisoned.any()))
    lattice = search(checked, dense._replace(scores=_tame(dense.scores, frames[:, None])))
    _poison(lattice, poisoned)
    return lattice


def _as_fsa(request: Request, lattice: Lattice, allow_partial: bool = False) -> Fsa:
    try:
        result = request.backend.make_lattice(lattice)
    except ValueError:  # k2's message would list every arc
        raise ValueError(f"the search lost the end of a lattice: {_TOO_LARGE}") from None
    graph_scores, dense_scores = request.backend.read_scores(request.a_fsas), request.dense.scores
    score_map, attribute_map, dense_map = lattice.arc_map_a, lattice.arc_map_a, lattice.arc_map_b
    if allow_partial:  # a made-up final arc has the score of a graph's arc, and nothing else
        labels = gather(request.graphs.values[:, 2], score_map, -2)  # k2 maps it to -1
        is_made_up = lattice.arcs.values[:, 2] != labels
        attribute_map, dense_map = (x.masked_fill(is_made_up, -1) for x in lattice[1:3])
        if needs_autograd(graph_scores):
            graphs = flat.with_scores(request.graphs, request.checked.scores)
            score_map = with_made_up_sources(graphs, lattice.arcs, score_map)
    carry_attributes(request.a_fsas, result, attribute_map)
    _add_frame_indexes(request, result, lattice.arc_map_b)
    if needs_autograd(graph_scores) or needs_autograd(dense_scores):
        phantom_intersect_scores(result, graph_scores, score_map, dense_scores, dense_map)
    if request.checked.magnitude.largest and _has_huge_scores(request, lattice):
        weights = gather(graph_scores.detach(), score_map).to(widest_float(dense_scores.device))
        keep_unrounded(result.scores, weights + gather(dense_scores.detach().flatten(), dense_map))
    return result


def _has_huge_scores(request: Request, lattice: Lattice) -> bool:
    """A device goes by its inputs, which costs no wait."""
    if request.magnitude:
        return request.largest_score >= LARGE_OFFSET
    return host_magnitude(lattice.scores).largest >= LARGE_OFFSET


def _add_frame_indexes(request: Request, lattice: Fsa, arc_map_b: Tensor) -> None:
    if request.frame_idx_name is None and request.seqframe_idx_name is None:
        return
    rows = torch.div(arc_map_b, request.dense.scores.shape[1], rounding_mode="floor")
    if request.frame_idx_name is not None:
        splits = request.dense.row_splits
        first_rows = upload(splits[flat.row_ids(splits)].numpy(), rows.device)
        setattr(lattice, request.frame_idx_name, rows - gather(first_rows, rows))
    if request.seqframe_idx_name is not None:
        setattr(lattice, request.seqframe_idx_name, rows)


def _could_lose_a_path(request: Request, segments: Tensor, limits: ExactSearch) -> bool:
    """False where the beam was never narrowed, and is wider than float32's worst rounding."""
    if limits.bounds is None:
        return True
    steps = np.diff(request.dense.row_splits.numpy())[segments.numpy()] + 1.0
    states = steps.sum() * limits.bounds.most_states
    # Each of T steps rounds a sum of up to T steps twice, in each of two sweeps.
    rounding = steps.max(initial=0) ** 2 * limits.bounds.largest_step * 2.0**-23
    return bool(
        states > limits.max_states
        or states * limits.bounds.most_arcs > limits.max_arcs
        or rounding >= limits.output_beam
    )


def _check_paths_kept(request: Request, segments: Tensor, limits: ExactSearch, result: Fsa) -> None:
    if request.backend.surely_has_paths(result) or not _could_lose_a_path(
        request, segments, limits
    ):
        return
    with torch.no_grad():
        is_lost = get_tot_scores(result, True, log_semiring=False).cpu() == -math.inf
    if is_lost.any():
        best = _best_scores(request, segments)
        for row in (is_lost & best.isfinite()).nonzero().flatten().tolist():
            raise ValueError(
                f"row {row} has a path with score {best[row]:.6g}, but the search lost it: either "
                f"max_states or max_arcs is too low, or {_TOO_LARGE}"
            )


def exact_lattice(request: Request, segments: Tensor, limits: ExactSearch) -> Fsa:
    limits = request.bounded(limits)
    if request.graphs.num_graphs < len(segments):  # k2 copies it for each, and any search scans it
        flat.check_total(len(request.graphs.values) * len(segments))

    def search(checked: CheckedGraphs, dense: Dense) -> Lattice:
        return request.backend.intersect_dense(checked, dense, segments, limits)

    result = _as_fsa(request, _search(request, segments, search))
    _check_paths_kept(request, segments, limits, result)
    return result


@eager
def intersect_dense(
    a_fsas: FsaT,
    b_fsas: DenseFsaVec,
    output_beam: float,
    max_states: int = MAX_STATES,
    max_arcs: int = MAX_ARCS,
    a_to_b_map: Tensor | None = None,
    seqframe_idx_name: str | None = None,
    frame_idx_name: str | None = None,
) -> FsaT:
    """Graphs and S segments of log-probabilities -> an FsaVec of lattices.

    A lattice holds the paths that score within `output_beam` of its best one. It has the graph's
    attributes, and its gradients reach both inputs. Where only totals are wanted,
    `intersect_tot_scores` is exact and faster.

    Args:
        a_fsas: One graph for all segments, or an FsaVec with one for each.
        b_fsas: The segments, in any order, on the device of the graphs.
        output_beam: How far below the best path a path may score. It may be infinite.
        max_states: The beam narrows while the result would have more states than this.
        max_arcs: The same for arcs.
        a_to_b_map: (graphs,): the segment of each graph. The result then has a lattice a graph.
        seqframe_idx_name: The name of a new attribute: each arc's row in `b_fsas.scores`.
        frame_idx_name: The name of a new attribute: each arc's frame within its segment.

    Returns:
        A lattice for each segment, with float32 scores. One with no path has the total -inf.

    Raises:
        ValueError: The graphs do not fit the segments or their classes. Or a best path would be
            lost, to `max_states`, `max_arcs` or float32 rounding.
        IndexError: `a_to_b_map` names a segment that does not exist.
        TypeError: The graphs and the segments are not of one library.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> segments = torch.tensor([[0, 0, 2]], dtype=torch.int32)
        >>> dense = k2.DenseFsaVec(torch.full((1, 2, 2), 0.5).log(), segments)
        >>> lattices = k2grad.intersect_dense(k2.ctc_graph([[1]]), dense, output_beam=10.0)
        >>> round(k2grad.get_tot_scores(lattices, True, True).exp().item(), 4)
        0.75
    """
    request = make_request(a_fsas, b_fsas, seqframe_idx_name, frame_idx_name, integers=a_to_b_map)
    limits = exact_search(output_beam, max_states, max_arcs)
    return cast(FsaT, exact_lattice(request, paired_segments(request, request.integers), limits))


@eager
def intersect_dense_pruned(
    a_fsas: FsaT,
    b_fsas: DenseFsaVec,
    search_beam: float,
    output_beam: float,
    min_active_states: int,
    max_active_states: int,
    seqframe_idx_name: str | None = None,
    frame_idx_name: str | None = None,
    allow_partial: bool = False,
) -> FsaT:
    """Graphs and S segments of log-probabilities -> an FsaVec of lattices, by a beam search.

    It is `intersect_dense` for a graph that is too large to visit whole, such as an HLG. The search
    can lose the best path, or every path.

    Args:
        a_fsas: One graph for all segments, or an FsaVec with one for each.
        b_fsas: The segments, in any order, on the device of the graphs.
        search_beam: How far below a frame's best state a state may score, and stay active.
        output_beam: How far below the best path that was found a path may score, and be kept.
        min_active_states: The search beam widens while fewer states than this are active.
        max_active_states: It narrows while more than this are.
        seqframe_idx_name: The name of a new attribute: each arc's row in `b_fsas.scores`.
        frame_idx_name: The name of a new attribute: each arc's frame within its segment.
        allow_partial: Whether a segment that reaches no final arc ends anyway. The arcs that leave
            its last states then become final arcs: they keep their scores, and lose their labels
            and attributes. It needs k2 1.24 or the fallback.

    Returns:
        A lattice for each segment, with float32 scores. One with no path has the total -inf.

    Raises:
        ValueError: The graphs do not fit the segments or their classes, a beam is not positive,
            or `max_active_states` is not above `min_active_states`.
        TypeError: The graphs and the segments are not of one library.

    Examples:
        >>> import torch, k2grad
        >>> k2 = k2grad.get_backend()
        >>> log_probs = torch.tensor([[[0.01, 0.98, 0.01], [0.01, 0.01, 0.98]]]).log()
        >>> dense = k2.DenseFsaVec(log_probs, torch.tensor([[0, 0, 2]], dtype=torch.int32))
        >>> k2grad.intersect_dense_pruned(k2.ctc_topo(2), dense, 20, 1, 1, 100).labels.tolist()
        [1, 2, -1]
    """
    request = make_request(a_fsas, b_fsas, seqframe_idx_name, frame_idx_name)
    check_graph_count(request)
    limits = beam_search(
        search_beam, output_beam, min_active_states, max_active_states, allow_partial
    )

    def search(checked: CheckedGraphs, dense: Dense) -> Lattice:
        return request.backend.intersect_dense_pruned(checked, dense, request.bounded(limits))

    lattice = _search(request, torch.arange(request.num_segments), search)
    return cast(FsaT, _as_fsa(request, lattice, limits.allow_partial))
