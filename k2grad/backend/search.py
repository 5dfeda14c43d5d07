"""k2grad's own dense intersections, which give k2's lattices. They run on the CPU."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.checks import host_arrays
from k2grad.backend.interface import Arcs, BeamSearch, CheckedGraphs, Dense, ExactSearch, Lattice
from k2grad.ops.search import numba_kernels as lattice
from k2grad.ops.search.rounding import largest_finite
from k2grad.ops.search.segments import (
    Found,
    HostGraphs,
    prune_exactly,
    prune_in_windows,
    search_segments,
)
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.threads import run_jobs


def host_graphs(graphs: CheckedGraphs) -> HostGraphs:
    scores = graphs.scores.cpu().numpy()
    return HostGraphs(*host_arrays(graphs.arcs), scores, graphs.magnitude.largest)


def segments_in(dense: Dense) -> list[Array]:
    return np.split(dense.scores.cpu().numpy(), dense.row_splits.numpy()[1:])[:-1]


def search_exactly(graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch) -> Lattice:
    arrays = host_arrays(graphs)
    scores = arrays[0].view(np.float32)[:, 3]
    host = HostGraphs(*arrays, scores, largest_finite(scores))
    everything, segments = lattice.Beam(math.inf, 0, 0), segments_in(dense)
    paired = [segments[segment] for segment in a_to_b_map.tolist()]
    while True:
        prune = partial(prune_exactly, search.output_beam)
        found = search_segments(host, paired, everything, False, prune)
        states = sum(each.num_states for each in found)
        arcs = sum(each.num_considered for each in found)
        excess = (
            states / search.max_states if states > search.max_states else arcs / search.max_arcs
        )
        if excess <= 1:
            return _assemble(host, dense, a_to_b_map, found)
        search = search.narrowed(excess)


def search_with_beam(graphs: CheckedGraphs, dense: Dense, search: BeamSearch) -> Lattice:
    host, segments = host_graphs(graphs), segments_in(dense)
    beam = lattice.Beam(search.search_beam, search.min_active_states, search.max_active_states)
    prune = partial(prune_in_windows, search.output_beam, max(map(len, segments)))
    found = search_segments(host, segments, beam, search.allow_partial, prune)
    return _assemble(host, dense, torch.arange(len(segments)), found)


def _assemble(graphs: HostGraphs, dense: Dense, segments: Tensor, found: list[Found]) -> Lattice:
    first_rows, columns = dense.row_splits.numpy()[segments.numpy()], dense.scores.shape[1]

    def point_at_scores(index: int) -> None:
        rows = found[index].rows
        rows[:, 4] = (rows[:, 4] + int(first_rows[index])) * columns + rows[:, 2] + 1

    run_jobs(point_at_scores, range(len(found)), sum(len(each.rows) for each in found))
    arcs, map_a, map_b = flat.stack_results(*zip(*(each[:2] for each in found), strict=True))
    labels, sources = arcs.values.numpy()[:, 2], map_a.numpy()
    emissions = dense.scores.view(-1).index_select(0, map_b.to(dense.scores.device)).cpu().numpy()
    finals = np.flatnonzero(labels == -1)
    emissions[finals[graphs.values[sources[finals], 2] != -1]] = 0.0  # made up, so it emits nothing
    flat.score_column(arcs.values).copy_(torch.from_numpy(graphs.scores[sources] + emissions))
    device = dense.scores.device
    return Lattice(arcs.to(device), map_a.to(device), map_b.to(device))
