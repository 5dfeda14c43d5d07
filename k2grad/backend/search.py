"""k2grad's own dense intersections, which give k2's lattices. They run on the CPU."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.checks import host_arrays
from k2grad.backend.interface import BeamSearch, CheckedGraphs, Dense, ExactSearch, Lattice
from k2grad.backend.numba_kernels import write_lattice
from k2grad.ops.search import numba_kernels as lattice
from k2grad.ops.search.segments import (
    Found,
    HostGraphs,
    memory_of,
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
    scores = dense.scores.cpu().numpy()
    return [scores[begin:end] for begin, end in pairwise(dense.row_splits.tolist())]


def search_exactly(
    graphs: CheckedGraphs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
) -> Lattice:
    host, everything = host_graphs(graphs), lattice.Beam(math.inf, 0, 0)
    segments, chosen = segments_in(dense), a_to_b_map.tolist()
    paired = [segments[segment] for segment in chosen]
    while True:
        prune = partial(prune_exactly, search.output_beam)
        found = search_segments(host, paired, everything, False, prune)
        states = sum(each.num_states for each in found)
        arcs = sum(each.num_considered for each in found)
        excess = (
            states / search.max_states if states > search.max_states else arcs / search.max_arcs
        )
        if excess <= 1:
            return _assemble(host, dense, chosen, paired, found)
        search = search.narrowed(excess)


def search_with_beam(graphs: CheckedGraphs, dense: Dense, search: BeamSearch) -> Lattice:
    host, segments = host_graphs(graphs), segments_in(dense)
    beam = lattice.Beam(search.search_beam, search.min_active_states, search.max_active_states)
    prune = partial(prune_in_windows, search.output_beam, max(map(len, segments)))
    found = search_segments(host, segments, beam, search.allow_partial, prune)
    return _assemble(host, dense, range(len(segments)), segments, found)


def _assemble(
    graphs: HostGraphs,
    dense: Dense,
    segments: Sequence[int],
    frames: list[Array],
    found: list[Found],
) -> Lattice:
    """Lattice i is of segments[i], whose rows are frames[i]."""
    firsts = [0, *accumulate(len(each.rows) for each in found)]
    states = [0, *accumulate(each.num_states for each in found)]
    flat.check_total(max(count := firsts[-1], states[-1]))
    values, arc_splits = np.empty((count, 4), np.int32), np.empty(states[-1] + 1, np.int32)
    out = values, np.empty(count, np.float32), np.empty(count, np.int32), np.empty(count, np.int32)
    graph, first_rows = (graphs.values, *memory_of(graphs.scores)), dense.row_splits.tolist()

    def write(i: int) -> None:
        own_splits, first_row = arc_splits[states[i] : states[i + 1]], first_rows[segments[i]]
        write_lattice(found[i].rows, graph, frames[i], first_row, firsts[i], own_splits, out)

    run_jobs(write, range(len(found)), count)
    arc_splits[-1], device = count, dense.scores.device
    arcs = flat.as_arcs(values, np.array(states, np.int32), arc_splits).to(device)
    scores, map_a, map_b = (torch.from_numpy(part).to(device) for part in out[1:])
    return Lattice(arcs, map_a, map_b, scores)
