"""Real k2 as a backend. It arranges each call so that k2's C++ can take it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import MAX_INT32, one_graph, select_graphs, select_rows
from k2grad.backend.interface import (
    Arcs,
    Backend,
    BeamSearch,
    Dense,
    DenseFsaVec,
    ExactSearch,
    Fsa,
    Lattice,
    RaggedTensor,
)
from k2grad.ops.index import gather

# _k2.intersect_dense keeps labels, states and frames in 16 bits, and wraps beyond them.
_MAX_16_BIT = 2**16 - 2
_NO_BEAM, _NO_LIMIT = 1e20, 2**30


def call_outside_inference_mode(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """k2.Fsa reads its labels' version, which a tensor made in inference mode does not have."""
    if not torch.is_inference_mode_enabled():
        return call(*args, **kwargs)
    with torch.inference_mode(False):
        return call(*args, **kwargs)


class RealK2(Backend):
    name = "k2"

    def __init__(self, k2: Any, native: Any) -> None:
        self._k2, self._native = k2, native
        self.fsa_type, self.dense_type = k2.Fsa, k2.DenseFsaVec
        self._has_allow_partial = "allow_partial" in (native.intersect_dense_pruned.__doc__ or "")

    def _read_arcs(self, fsa: Fsa) -> Arcs:
        return self._unwrap(fsa.arcs)

    def make_fsa(self, arcs: Arcs, single: bool) -> Fsa:
        return call_outside_inference_mode(self._k2.Fsa, self._wrap(arcs, single))

    def read_dense(self, dense: DenseFsaVec) -> Dense:
        return Dense(dense.scores, dense.dense_fsa_vec.shape().row_splits(1).cpu())

    def join_ragged(self, parts: Sequence[RaggedTensor]) -> RaggedTensor:
        return self._k2.ragged.cat(list(parts), axis=0)

    def intersect_dense(
        self, graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        sizes, paired_with = np.diff(dense.row_splits.numpy()), a_to_b_map.numpy()
        most_states = np.diff(graphs.state_splits.cpu().numpy()).max()
        if max(dense.scores.shape[1], most_states, sizes.max()) > _MAX_16_BIT:
            wide = BeamSearch(_NO_BEAM, search.output_beam, 0, _NO_LIMIT, False)
            paired, rows = _select_segments(dense, a_to_b_map)
            return _restore_rows(self.intersect_dense_pruned(graphs, paired, wide), rows, dense)
        if (sizes[1:] <= sizes[:-1]).all() and (paired_with[1:] >= paired_with[:-1]).all():
            return self._intersect_sorted(graphs, dense, a_to_b_map, search)

        # k2 wants the longest segment first, and the graphs in the order of their segments.
        longest_first = torch.from_numpy(np.argsort(-sizes, kind="stable"))
        sorted_dense, rows = _select_segments(dense, longest_first)
        sorted_map, order = longest_first.argsort()[a_to_b_map.long()].sort(stable=True)
        sorted_graphs, graph_arcs = select_graphs(graphs, order)
        lattice = self._intersect_sorted(sorted_graphs, sorted_dense, sorted_map, search)
        arcs, moved = select_graphs(lattice.arcs, order.argsort())
        arc_map_a = gather(graph_arcs, gather(lattice.arc_map_a, moved))
        return _restore_rows(
            Lattice(arcs, arc_map_a, gather(lattice.arc_map_b, moved)), rows, dense
        )

    def intersect_dense_pruned(self, graphs: Arcs, dense: Dense, search: BeamSearch) -> Lattice:
        options = search._asdict()
        if not self._has_allow_partial and options.pop("allow_partial"):
            raise ValueError("allow_partial needs k2 1.24 or newer, or k2grad's fallback")
        arcs, *maps = self._native.intersect_dense_pruned(
            a_fsas=self._wrap(graphs), b_fsas=self._wrap_dense(dense), **options
        )
        return Lattice(self._unwrap(arcs), *maps)

    def _intersect_sorted(
        self, graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        # Under a limit that one path a graph could exceed, k2 may narrow its beam for ever. So it
        # gets no less than that, and any more narrowing is done here.
        states = int((np.diff(dense.row_splits.numpy()) + 1)[a_to_b_map.numpy()].sum())
        arcs_needed = (
            min(states * int(graphs.arc_splits.diff().max()), MAX_INT32)
            if len(graphs.values)
            else 0
        )
        while True:
            arcs, *maps = self._native.intersect_dense(
                a_fsas=self._wrap(graphs),
                b_fsas=self._wrap_dense(dense),
                a_to_b_map=a_to_b_map.to(dense.scores.device, torch.int32).contiguous(),
                output_beam=search.output_beam,
                max_states=max(search.max_states, states),
                max_arcs=max(search.max_arcs, arcs_needed),
            )
            excess = max(arcs.tot_size(1) / search.max_states, arcs.tot_size(2) / search.max_arcs)
            if excess <= 1:
                return Lattice(self._unwrap(arcs), *maps)
            search = search.narrowed(excess)

    @staticmethod
    def _unwrap(arcs: Any) -> Arcs:
        values = arcs.values()
        if arcs.num_axes() == 3:
            return Arcs(values, arcs.row_splits(1), arcs.row_splits(2))
        return one_graph(values, arcs.row_splits(1))

    def _wrap(self, arcs: Arcs, single: bool = False) -> Any:
        make_shape = self._k2.ragged.create_ragged_shape2
        shape = make_shape(row_splits=arcs.arc_splits, cached_tot_size=len(arcs.values))
        if not single:
            states = make_shape(row_splits=arcs.state_splits, cached_tot_size=shape.dim0)
            shape = states.compose(shape)
        return self._native.RaggedArc(shape, arcs.values)

    def _wrap_dense(self, dense: Dense) -> Any:
        return self._native.DenseFsaVec(dense.scores, dense.row_splits.to(dense.scores.device))


def _select_segments(dense: Dense, segments: Tensor) -> tuple[Dense, Tensor]:
    row_splits, rows = select_rows(dense.row_splits, segments)
    rows = rows.to(dense.scores.device)
    return Dense(dense.scores.index_select(0, rows), row_splits), rows


def _restore_rows(lattice: Lattice, rows: Tensor, dense: Dense) -> Lattice:
    """Point arc_map_b back at `dense`, from a selection of its `rows`."""
    columns = dense.scores.shape[1]
    row = torch.div(lattice.arc_map_b, columns, rounding_mode="floor")
    return lattice._replace(arc_map_b=lattice.arc_map_b + (gather(rows, row) - row) * columns)
