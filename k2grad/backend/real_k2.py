"""Real k2 as a backend. It arranges each call so that k2's C++ can take it."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k2grad.backend.arcs import (
    MAX_INT32,
    one_graph,
    rescored,
    score_column,
    select_graphs,
    select_rows,
    shares_scores,
    with_scores,
)
from k2grad.backend.checks import check_dense_scores, checked_dense, host_magnitude
from k2grad.backend.edits import Record, record
from k2grad.backend.forking import is_forked
from k2grad.backend.interface import (
    Arcs,
    Backend,
    BeamSearch,
    Bounds,
    CheckedGraphs,
    Dense,
    Derived,
    ExactSearch,
    Lattice,
)
from k2grad.backend.questions import magnitude, split_masks, starts_have_arcs, survey
from k2grad.ops.dag.k2_kernels import MAX_SCORE, Batches, DeviceDag
from k2grad.ops.index.functions import gather
from k2grad.ops.search.rounding import outgrows_float32
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import has_numba, move, on_host, upload
from k2grad.runtime.k2_types import DenseFsaVec, Fsa, RaggedArcs, RaggedTensor
from k2grad.runtime.waits import Question, ask

# _k2.intersect_dense keeps labels, states and frames in 16 bits, and wraps beyond them.
_MAX_16_BIT = 2**16 - 2
_NO_BEAM = 1e20
# k2 sizes a table by 4 x segments x max_active_states in int32, and rounds that up.
_MAX_ACTIVE_IN_ALL = 2**28
_ROOMY_TABLE = 2**20
# From this size k2grad's own search is the faster one on the CPU, and needs no copy of the arcs.
_MANY_ARCS = 1 << 14
_LAST_SWEPT = "k2grad_batches"  # in an Fsa's cache: the record of its batches


def active_limits(lowest: int, highest: int, states: int, segments: int) -> tuple[int, int] | None:
    """Limits on the active states that prune alike and that k2 can take, if there are any."""
    if highest * segments > _ROOMY_TABLE:  # half of it counts too, so stay above twice the states
        lowest, highest = min(lowest, states + 1), min(highest, 2 * states + 2)
    return (lowest, highest) if highest * segments <= _MAX_ACTIVE_IN_ALL else None


def stored_arcs(fsa: Fsa) -> RaggedArcs:
    """`fsa.arcs`, whatever its score bits."""
    fsa._tensor_attr  # noqa: B018 - builds a lazy lattice
    return cast(RaggedArcs, fsa.__dict__["arcs"])


def call_outside_inference_mode(
    call: Callable[..., object], *args: object, **kwargs: object
) -> Any:
    """k2.Fsa reads its labels' version, which a tensor made in inference mode does not have."""
    if not torch.is_inference_mode_enabled():
        return call(*args, **kwargs)
    with torch.inference_mode(False):
        return call(*args, **kwargs)


class RealK2(Backend):
    name = "k2"

    def __init__(self, k2: Any, native: ModuleType) -> None:
        self._k2, self._native = k2, native
        self.fsa_type, self.dense_type = k2.Fsa, k2.DenseFsaVec
        self._has_allow_partial = "allow_partial" in (native.intersect_dense_pruned.__doc__ or "")
        self._has_searched = False

    def _read_arcs(self, fsa: Fsa) -> Arcs:
        return self._unwrap(stored_arcs(fsa))

    def make_fsa(self, arcs: Arcs, single: bool, scores: Tensor | None = None) -> Fsa:
        if scores is not None and not shares_scores(arcs.values, scores):
            score_column(arcs.values).copy_(scores)
        return cast(Fsa, call_outside_inference_mode(self._k2.Fsa, self._wrap(arcs, single)))

    def make_lattice(self, lattice: Lattice) -> Fsa:
        if lattice.native is None:
            return super().make_lattice(lattice)
        return cast(Fsa, call_outside_inference_mode(self._k2.Fsa, lattice.native))

    def read_dense(self, dense: DenseFsaVec) -> Dense:
        row_splits, shape = _dense_rows(dense)
        return checked_dense(dense.scores, row_splits.cpu(), shape)

    def ask_dense(self, dense: DenseFsaVec) -> Question[Dense]:
        row_splits, shape = _dense_rows(dense)
        check_dense_scores(dense.scores, shape)
        return Question(lambda fetched: checked_dense(dense.scores, fetched, shape), row_splits)

    def device_dag(self, fsa: Fsa, is_private: bool = False) -> DeviceDag | None:
        arcs, scores = self.read_arcs(fsa), self.read_scores(fsa)
        if not len(arcs.values):
            return None
        made = {} if is_private else self._batches_so_far(fsa, arcs, scores)
        if made is None:
            return None
        is_own = is_private and shares_scores(arcs.values, scores)
        swept = Record(arcs, made) if is_own else record(arcs, scores, made)
        fsa._cache[_LAST_SWEPT] = swept
        return DeviceDag(Batches(self._native, self._wrap(swept.arcs), made))

    def _batches_so_far(self, fsa: Fsa, arcs: Arcs, scores: Tensor) -> dict[object, object] | None:
        """Those of the last sweep, if the arcs are as they were. None if k2 cannot sweep."""
        top = Question(float, scores.detach().max())
        swept: Record[dict[object, object]] | None = fsa._cache.get(_LAST_SWEPT)
        if swept is not None:
            ask(top, is_same := swept.describes(arcs))
            if is_same.answer:
                return swept.kept if top.answer < MAX_SCORE else None
        ask(top, graphs := survey(arcs, with_labels=False))
        is_sorted = graphs.answer.is_valid and graphs.answer.is_sorted
        return {} if is_sorted and top.answer < MAX_SCORE else None

    def device_paths(self, fsa: Fsa, dtype: torch.dtype) -> Derived | None:
        if (graphs := self.device_dag(fsa)) is None:
            return None
        paths, arc_map = graphs.best_paths(dtype)
        return self._unwrap(paths), arc_map

    def device_union(self, arcs: Arcs) -> Derived | None:
        if not len(arcs.values):
            return None
        graphs, have_arcs = survey(arcs, with_labels=True), starts_have_arcs(arcs)
        # A graph with no states, which k2 refuses, drops out with no change to any index.
        splits = Question(lambda fetched: np.unique(fetched.numpy()), arcs.state_splits)
        ask(graphs, have_arcs, splits)
        # k2 enters a graph as it copies the start state's first arc.
        if graphs.answer.leaves_a_final or not (graphs.answer.fits(MAX_INT32) and have_arcs.answer):
            return None
        kept = arcs._replace(state_splits=upload(splits.answer, arcs.values.device))
        united, arc_map = self._native.union(self._wrap(kept), True)
        return self._unwrap(united), arc_map

    def join_ragged(self, parts: Sequence[RaggedTensor]) -> RaggedTensor:
        return cast(RaggedTensor, self._k2.ragged.cat(list(parts), axis=0))

    def intersect_dense(
        self, graphs: CheckedGraphs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        arcs, count = with_scores(graphs.arcs, graphs.scores), a_to_b_map.numel()
        if arcs.num_graphs == count:
            lattice = self._intersect_by_k2(arcs, dense, a_to_b_map, search)
        else:
            copies, originals = select_graphs(arcs, torch.zeros_like(a_to_b_map), count)
            lattice = self._intersect_by_k2(copies, dense, a_to_b_map, search)
            lattice = lattice._replace(arc_map_a=gather(originals, lattice.arc_map_a))
        if search.bounds:
            step = search.bounds.largest_step
        else:
            step = graphs.magnitude.largest + host_magnitude(dense.scores).largest
        if not (_outgrows(dense, step) and has_numba()) or self._has_small_sums(lattice, dense):
            return lattice
        from k2grad.backend.search import search_exactly  # late, as the CUDA path needs no Numba

        return search_exactly(graphs, dense, a_to_b_map, search)

    def _has_small_sums(self, lattice: Lattice, dense: Dense) -> bool:
        """k2 prunes in float32, which is sound where every row has paths that avoid all masks."""
        try:
            is_whole = self.surely_has_paths(self.make_lattice(lattice))
        except ValueError:
            return False
        return is_whole and not _outgrows(dense, magnitude(lattice.scores).answer.largest)

    def _intersect_by_k2(
        self, graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        sizes, paired_with = _sizes(dense.row_splits).tolist(), a_to_b_map.tolist()
        bounds = search.bounds
        most_states = bounds.most_states if bounds else _longest(graphs.state_splits)
        if max(dense.scores.shape[1], most_states, *sizes) > _MAX_16_BIT:
            wide = BeamSearch(_NO_BEAM, search.output_beam, 0, MAX_INT32, False, bounds)
            scores = score_column(graphs.values)
            checked = CheckedGraphs(graphs, scores, magnitude(scores).answer)
            paired, rows = _select_segments(dense, a_to_b_map)
            return _restore_rows(self.intersect_dense_pruned(checked, paired, wide), rows, dense)
        if sizes == sorted(sizes, reverse=True) and paired_with == sorted(paired_with):
            return self._intersect_sorted(graphs, dense, a_to_b_map, search)

        # k2 wants the longest segment first, and the graphs in the order of their segments.
        longest_first = torch.from_numpy(np.argsort(np.negative(sizes), kind="stable"))
        sorted_dense, rows = _select_segments(dense, longest_first)
        sorted_map, order = longest_first.argsort()[a_to_b_map.long()].sort(stable=True)
        sorted_graphs, graph_arcs = select_graphs(graphs, order, times=1)
        lattice = self._intersect_sorted(sorted_graphs, sorted_dense, sorted_map, search)
        arcs, moved = select_graphs(lattice.arcs, order.argsort(), times=1)
        arc_map_a = gather(graph_arcs, gather(lattice.arc_map_a, moved))
        arc_map_b, scores = gather(lattice.arc_map_b, moved), score_column(arcs.values)
        return _restore_rows(Lattice(arcs, arc_map_a, arc_map_b, scores), rows, dense)

    def _might_crash_k2(self, graphs: CheckedGraphs, dense: Dense, bounds: Bounds | None) -> bool:
        # k2's search waits for its thread pool, which a forked child lacks if the parent made it.
        if bounds:  # on a device
            is_huge = _outgrows(dense, bounds.largest_step)
            return (is_forked() and self._has_searched) or (is_huge and has_numba())
        if not has_numba():
            return False
        if is_forked():
            return True
        rows, largest = dense.scores.numpy(), graphs.magnitude.largest
        spans = itertools.pairwise(dense.row_splits.tolist())
        return any(outgrows_float32(rows[begin:end], largest) for begin, end in spans)

    def intersect_dense_pruned(
        self, graphs: CheckedGraphs, dense: Dense, search: BeamSearch
    ) -> Lattice:
        if search.allow_partial and not self._has_allow_partial:
            raise ValueError("allow_partial needs k2 1.24 or newer, or k2grad's fallback")
        counts = graphs.arcs.arc_splits.numel() - 1, dense.row_splits.numel() - 1
        limits = active_limits(search.min_active_states, search.max_active_states, *counts)
        is_large = on_host(graphs.scores) and len(graphs.scores) >= _MANY_ARCS and has_numba()
        if limits and not is_large:
            fitted = search._replace(min_active_states=limits[0], max_active_states=limits[1])
            if not self._might_crash_k2(graphs, dense, search.bounds):
                return self._beam_search(with_scores(graphs.arcs, graphs.scores), dense, fitted)
            if found := self._search_around_masks(graphs, dense, fitted):
                return found
        from k2grad.backend.search import search_with_beam  # late, as the CUDA path needs no Numba

        return search_with_beam(graphs, dense, search)

    def _beam_search(self, graphs: Arcs, dense: Dense, search: BeamSearch) -> Lattice:
        options = search._asdict()
        del options["bounds"]
        if not self._has_allow_partial:
            del options["allow_partial"]
        self._has_searched |= not is_forked()
        native, map_a, map_b = self._native.intersect_dense_pruned(
            a_fsas=self._wrap(graphs), b_fsas=self._wrap_dense(dense), **options
        )
        return self._lattice(native, map_a, map_b)

    def _search_around_masks(
        self, graphs: CheckedGraphs, dense: Dense, search: BeamSearch
    ) -> Lattice | None:
        """Keeps a search on its device, where k2 can take -inf but not a mask such as -1e9.

        None unless every row has a path that puts all the masked ones out of the output beam.
        """
        if search.bounds is None:
            return None
        arc_scores, arcs, arc_masks = split_masks(graphs.scores)
        frame_scores, frames, frame_masks = split_masks(dense.scores)
        ask(arcs, arc_masks, frames, frame_masks)
        step = arcs.answer.largest + frames.answer.largest
        if self._might_crash_k2(graphs, dense, search.bounds._replace(largest_step=step)):
            return None
        has_masks = arc_masks.answer.top > -math.inf
        tame = rescored(graphs.arcs, arc_scores) if has_masks else with_scores(*graphs[:2])
        lattice = self._beam_search(tame, dense._replace(scores=frame_scores), search)
        if not len(lattice.arcs.values):
            return None
        gain = max(arcs.answer.top, 0) + max(frames.answer.top, 0)
        best_masked = max(arc_masks.answer.top, frame_masks.answer.top) + gain * _longest(
            dense.row_splits
        )
        paths = DeviceDag(Batches(self._native, lattice.native, {}))
        worst = paths.totals(lattice.scores, False, torch.float32).min()
        is_whole = lattice.arc_map_a.min() >= 0  # allow_partial made nothing up
        return lattice if is_whole & (worst > best_masked + search.output_beam) else None

    def _intersect_sorted(
        self, graphs: Arcs, dense: Dense, a_to_b_map: Tensor, search: ExactSearch
    ) -> Lattice:
        # Under a limit that one path a graph could exceed, k2 may narrow its beam for ever. So it
        # gets no less than that, and any more narrowing is done here.
        states = sum((_sizes(dense.row_splits) + 1)[a_to_b_map.numpy()].tolist())
        most_arcs = search.bounds.most_arcs if search.bounds else _longest(graphs.arc_splits)
        arcs_needed = min(states * most_arcs, MAX_INT32)
        while True:
            arcs, map_a, map_b = self._native.intersect_dense(
                a_fsas=self._wrap(graphs),
                b_fsas=self._wrap_dense(dense),
                a_to_b_map=move(a_to_b_map, dense.scores.device, torch.int32).contiguous(),
                output_beam=search.output_beam,
                max_states=max(search.max_states, states),
                max_arcs=max(search.max_arcs, arcs_needed),
            )
            excess = max(arcs.tot_size(1) / search.max_states, arcs.tot_size(2) / search.max_arcs)
            if excess <= 1:
                return self._lattice(arcs, map_a, map_b)
            search = search.narrowed(excess)

    def _lattice(self, native: RaggedArcs, map_a: Tensor, map_b: Tensor) -> Lattice:
        arcs = self._unwrap(native)
        return Lattice(arcs, map_a, map_b, score_column(arcs.values), native)

    @staticmethod
    def _unwrap(arcs: RaggedArcs) -> Arcs:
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
        # An empty array from NumPy has strides of 0, which k2 refuses.
        values = arcs.values if len(arcs.values) else arcs.values.new_empty(0, 4)
        return self._native.RaggedArc(shape, values)

    def _wrap_dense(self, dense: Dense) -> object:
        return self._native.DenseFsaVec(dense.scores, move(dense.row_splits, dense.scores.device))


def _dense_rows(dense: Any) -> tuple[Tensor, tuple[int, int]]:
    """Its row splits, and the shape that its scores were made with."""
    inner = dense.dense_fsa_vec
    rows = inner.shape()
    return rows.row_splits(1), (rows.numel(), inner.scores_dim1())


def _sizes(splits: Tensor) -> Array:
    array = splits.numpy()
    return cast(Array, array[1:] - array[:-1])


def _longest(splits: Tensor) -> int:
    sizes = _sizes(splits)
    return int(sizes[sizes.argmax()]) if len(sizes) else 0


def _outgrows(dense: Dense, largest_step: float) -> bool:
    return outgrows_float32(np.zeros((_longest(dense.row_splits), 1)), largest_step)


def _select_segments(dense: Dense, segments: Tensor) -> tuple[Dense, Tensor]:
    row_splits, rows = select_rows(dense.row_splits, segments)
    rows = upload(rows.numpy(), dense.scores.device)
    return Dense(dense.scores.index_select(0, rows), row_splits), rows


def _restore_rows(lattice: Lattice, rows: Tensor, dense: Dense) -> Lattice:
    """Point arc_map_b back at `dense`, from a selection of its `rows`."""
    columns = dense.scores.shape[1]
    row = torch.div(lattice.arc_map_b, columns, rounding_mode="floor")
    return lattice._replace(arc_map_b=lattice.arc_map_b + (gather(rows, row) - row) * columns)
