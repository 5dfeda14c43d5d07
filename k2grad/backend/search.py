"""k2grad's own dense intersections, which give k2's lattices. They run on the CPU."""

import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.checks import checked_arrays
from k2grad.backend.interface import Arcs, BeamSearch, Dense, ExactSearch, Lattice, StaleGraphs
from k2grad.backend.rounding import largest_finite, outgrows_float32
from k2grad.kernels.cpu import lattice
from k2grad.kernels.cpu.threads import run_jobs
from k2grad.kernels.cpu.workers import stoppably
from k2grad.kernels.interface import Array

# k2 searches in float32. Beyond this many frames its rounding would rival a beam.
_MAX_FLOAT32_FRAMES = 10_000

_local = threading.local()


class HostGraphs(NamedTuple):
    """Arrays that share the graphs' memory where they can."""

    values: Array
    state_splits: Array
    arc_splits: Array
    scores: Array
    largest_score: float


class _Found(NamedTuple):
    rows: Array = np.empty((0, 5), np.int32)
    num_states: int = 0
    num_considered: int = 0  # the arcs that leave those states


def load_graphs(graphs: Arcs, scores: Tensor) -> HostGraphs:
    array = scores.detach().cpu().numpy()
    return HostGraphs(*checked_arrays(graphs), array, largest_finite(array))


def search_exactly(graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch) -> Lattice:
    host = load_graphs(graphs, flat.score_column(graphs.values))
    everything = lattice.Beam(math.inf, 0, 0)
    while True:
        found = _search(host, dense, a_to_b_map, everything, False, search.output_beam, 0)
        states = sum(each.num_states for each in found)
        arcs = sum(each.num_considered for each in found)
        excess = (
            states / search.max_states if states > search.max_states else arcs / search.max_arcs
        )
        if excess <= 1:
            return _assemble(host, dense, a_to_b_map, found)
        search = search.narrowed(excess)


def search_with_beam(graphs: HostGraphs, dense: Dense, search: BeamSearch) -> Lattice:
    sizes = dense.row_splits.diff()
    beam = lattice.Beam(search.search_beam, search.min_active_states, search.max_active_states)
    segments, horizon = torch.arange(len(sizes)), int(sizes.max())
    found = _search(
        graphs, dense, segments, beam, search.allow_partial, search.output_beam, horizon
    )
    return _assemble(graphs, dense, segments, found)


def _memory_of(scores: Array) -> tuple[Array, int]:
    """All that the scores span, and their stride: one compiled kernel then reads any of them."""
    if scores.flags.c_contiguous:
        return scores, 1
    stride = scores.strides[0] // scores.itemsize
    size = (len(scores) - 1) * stride + 1
    return np.lib.stride_tricks.as_strided(scores, (size,), (scores.itemsize,)), stride


def _search_one(
    task: lattice.Task, dtype: type, beam: lattice.Beam, output_beam: float, horizon: int
) -> _Found:
    # Kept between calls, since filling it would cost more than a short search of a large graph.
    # A search that fails does not give it back.
    by_state = vars(_local).pop("by_state", None)
    if by_state is None or by_state.dtype != dtype or len(by_state) < len(task.arc_splits):
        by_state = np.full(len(task.arc_splits), -np.inf, dtype)
    tokens = stoppably(lattice.search, task, beam, by_state)
    if not len(tokens.splits):
        raise StaleGraphs
    found = _Found(*stoppably(lattice.extract, task, tokens, output_beam, horizon, by_state))
    _local.by_state = by_state
    return found


def _search(
    graphs: HostGraphs,
    dense: Dense,
    segments: Tensor,
    beam: lattice.Beam,
    allow_partial: bool,
    output_beam: float,
    horizon: int,
) -> list[_Found]:
    frames, splits = dense.scores.cpu().numpy(), dense.row_splits.tolist()
    found, scores = [_Found()] * len(segments), _memory_of(graphs.scores)

    def run(job: tuple[int, int]) -> None:
        index, segment = job
        states = flat.states_of(graphs.state_splits, graphs.arc_splits, index)
        if len(states) > 2:
            rows = frames[splits[segment] : splits[segment + 1]]
            task = lattice.Task(graphs.values, *scores, states, rows, allow_partial)
            is_wide = len(rows) > _MAX_FLOAT32_FRAMES or outgrows_float32(
                rows, graphs.largest_score
            )
            dtype = np.float64 if is_wide else np.float32
            found[index] = _search_one(task, dtype, beam, output_beam, horizon)

    work = len(frames) * len(graphs.values) // (len(graphs.state_splits) - 1)
    run_jobs(run, enumerate(segments.tolist()), work, spare_main=True)
    return found


def _assemble(graphs: HostGraphs, dense: Dense, segments: Tensor, found: list[_Found]) -> Lattice:
    first_rows, columns = dense.row_splits.numpy()[segments.numpy()], dense.scores.shape[1]
    for (rows, _, _), first in zip(found, first_rows.tolist(), strict=True):
        rows[:, 4] = (rows[:, 4] + first) * columns + rows[:, 2] + 1
    arcs, map_a, map_b = flat.stack_results(*zip(*(each[:2] for each in found), strict=True))
    labels, sources = arcs.values.numpy()[:, 2], map_a.numpy()
    emissions = dense.scores.view(-1)[map_b.long().to(dense.scores.device)].cpu().numpy()
    emissions[labels != graphs.values[sources, 2]] = 0.0  # a made-up final arc emits nothing
    flat.score_column(arcs.values).copy_(torch.from_numpy(graphs.scores[sources] + emissions))
    device = dense.scores.device
    return Lattice(arcs.to(device), map_a.to(device), map_b.to(device))
