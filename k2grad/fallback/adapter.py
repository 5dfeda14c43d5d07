"""The fallback as a backend of the gradient layer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.interface import Arcs, Backend, BeamSearch, Dense, ExactSearch, Lattice
from k2grad.fallback import ragged
from k2grad.fallback.composition import stack_results, states_of
from k2grad.fallback.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.fsa import Fsa, adopt
from k2grad.fallback.ragged_arc import flatten, unflatten
from k2grad.kernels.cpu import lattice
from k2grad.kernels.cpu.jit import Array
from k2grad.kernels.cpu.threads import run_jobs, thread_count
from k2grad.ops.index import gather

# k2 searches in float32. Beyond this many frames its rounding would rival a beam.
_MAX_FLOAT32_FRAMES = 10_000


class Fallback(Backend):
    name = "k2grad's fallback"
    fsa_type, dense_type = Fsa, DenseFsaVec

    def _read_arcs(self, fsa: Fsa) -> Arcs:
        return flatten(fsa._arcs)

    def make_fsa(self, arcs: Arcs, single: bool) -> Fsa:
        return adopt(unflatten(arcs, single))

    def read_dense(self, dense: DenseFsaVec) -> Dense:
        return Dense(dense.scores, dense._row_splits)

    def join_ragged(self, parts: Sequence[ragged.RaggedTensor]) -> ragged.RaggedTensor:
        return ragged.cat(parts, axis=0)

    def intersect_dense(
        self, graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        everything = lattice.Beam(math.inf, 0, 0)
        while True:
            found = _search(graphs, dense, a_to_b_map, everything, False, search.output_beam, 0)
            states, arcs = sum(each[1] for each in found), sum(each[2] for each in found)
            excess = (
                states / search.max_states if states > search.max_states else arcs / search.max_arcs
            )
            if excess <= 1:
                return _assemble(graphs, dense, a_to_b_map, found)
            search = search.narrowed(excess)

    def intersect_dense_pruned(self, graphs: Arcs, dense: Dense, search: BeamSearch) -> Lattice:
        sizes = dense.row_splits.diff()
        beam = lattice.Beam(search.search_beam, search.min_active_states, search.max_active_states)
        segments, horizon = torch.arange(len(sizes)), int(sizes.max())
        found = _search(
            graphs, dense, segments, beam, search.allow_partial, search.output_beam, horizon
        )
        return _assemble(graphs, dense, segments, found)


def _search(
    graphs: Arcs,
    dense: Dense,
    segments: Tensor,
    beam: lattice.Beam,
    allow_partial: bool,
    output_beam: float,
    horizon: int,
) -> list[tuple[Array, int, int]]:
    values, state_splits, arc_splits = graphs.arrays()
    frames, splits = dense.scores.cpu().numpy(), dense.row_splits.tolist()
    found = [(np.empty((0, 5), np.int32), 0, 0)] * len(segments)

    def run(job: tuple[int, int]) -> None:
        index, segment = job
        states = states_of(state_splits, arc_splits, index)
        if len(states) < 3:
            return
        rows = frames[splits[segment] : splits[segment + 1]]
        task = lattice.Task(values, values.view(np.float32), states, rows, allow_partial)
        start = np.zeros(1, np.float32 if len(rows) <= _MAX_FLOAT32_FRAMES else np.float64)
        found[index] = lattice.extract(
            task, lattice.search(task, beam, start), output_beam, horizon
        )

    work = len(frames) * len(values) // graphs.num_graphs
    run_jobs(run, enumerate(segments.tolist()), thread_count(work))
    return found


def _assemble(
    graphs: Arcs, dense: Dense, segments: Tensor, found: list[tuple[Array, int, int]]
) -> Lattice:
    for (rows, _, _), segment in zip(found, segments.tolist(), strict=True):
        rows[:, 4] = (
            (rows[:, 4] + int(dense.row_splits[segment])) * dense.scores.shape[1] + rows[:, 2] + 1
        )
    arcs, *maps = stack_results([each[0] for each in found], [each[1] for each in found])
    device = dense.scores.device
    arcs, map_a, map_b = arcs.to(device), *(m.to(device) for m in maps)
    scores = gather(flat.score_column(graphs.values), map_a) + gather(dense.scores.view(-1), map_b)
    flat.score_column(arcs.values).copy_(scores)
    return Lattice(arcs, map_a, map_b)
