"""The results that `patch(fuse=True)` builds only if they are looked at.

A fused total needs no lattice from intersect_dense, nor the copies that index_fsa makes of a
denominator, as in icefall's MMI loss.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from k2grad.autograd import intersect, requests, scores
from k2grad.autograd.attributes import derive
from k2grad.autograd.copies import MIN_ARCS_EACH, first_of_copies
from k2grad.autograd.dense import as_segments
from k2grad.autograd.fused import totals_over, with_final_scores
from k2grad.backend.edits import Record, read_graphs, record
from k2grad.backend.interface import Arcs, CheckedGraphs, ExactSearch
from k2grad.backend.lookup import backend_of
from k2grad.ops.graph.totals import is_worth_fusing
from k2grad.runtime.k2_types import DenseFsaVec, Fsa
from k2grad.runtime.versions import backward_hooks, eager
from k2grad.runtime.waits import Question

_Index = Callable[[Fsa, Tensor], Fsa]
_no_lock = contextlib.nullcontext()


class _Pending:
    """An Fsa's first base, until it is looked at. It is then built, and loses this base."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__", "_plan", "_copied", "get_tot_scores"):
            return object.__getattribute__(self, name)
        state = vars(self)
        # Its attributes have a history exactly if the call was recorded.
        with state.get("_lock", _no_lock), torch.inference_mode(False), torch.enable_grad():
            if "_build" in state:  # or another thread has built it
                state.update(vars(state["_build"]()))
            if isinstance(self, _Pending):
                object.__setattr__(self, "__class__", type(self).__bases__[1])
            for own in ("_build", "_copied", "_lock"):
                state.pop(own, None)
        return getattr(self, name)


@functools.cache
def _pending_type(base: type) -> type:
    return type("Fsa", (_Pending, base), {})


def _put_off(kind: type, build: Callable[[], Fsa], **known: object) -> Fsa:
    fsa: Fsa = object.__new__(_pending_type(kind))
    vars(fsa).update(known, _build=build, _lock=threading.RLock())
    return fsa


def putting_off_copies(original: _Index) -> _Index:
    @eager
    @functools.wraps(original)
    def index_fsa(src: Fsa, indexes: Tensor) -> Fsa:
        base = backend_of("src", src).fsa_type
        is_plain = isinstance(indexes, Tensor) and indexes.dtype == torch.int32
        is_large = src.shape == (1, None, None) and src.num_arcs >= MIN_ARCS_EACH
        if not (is_plain and is_large and indexes.dim() == 1 and indexes.device == src.device):
            return original(src, indexes)
        if len(indexes) < 2 or src.requires_grad or indexes.any():
            return original(src, indexes)
        graph, zeros = src.clone(), torch.zeros_like(indexes)
        return _put_off(base, lambda: original(graph, zeros), _copied=(graph, len(zeros)))

    return index_fsa


@dataclass
class _Plan:
    request: requests.Request  # on copies of the caller's graphs and scores
    segments: Tensor
    limits: ExactSearch
    built: Record[tuple[object, ...]] | None = None  # the lattice, and its scores' history

    def build(self) -> Fsa:
        real = intersect.exact_lattice(self.request, self.segments, self.limits)
        self.built = record(
            self.request.backend.read_arcs(real), real.scores, _history(real.scores)
        )
        return real

    def is_edited(self, lattice: Fsa) -> bool:
        if self.built is None:
            return False
        weights = lattice.scores
        if (
            weights.retains_grad or backward_hooks(weights) != {}
        ):  # these need a gradient through it
            return True
        if any(map(operator.is_not, _history(weights), self.built.kept)):
            return True
        return not self.built.describes(self.request.backend.read_arcs(lattice), weights).answer


def _history(weights: Tensor) -> tuple[object, ...]:
    return weights, weights.grad_fn, weights.requires_grad


@eager
def _get_tot_scores(self: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
    plan = self._plan
    if plan.is_edited(self):
        return scores.get_tot_scores(self, use_double_scores, log_semiring)
    log_probs, spans = as_segments(plan.request.dense)
    graphs = plan.request.a_fsas
    totals = totals_over("a_fsas", graphs, log_probs, spans[plan.segments], log_semiring)
    totals = with_final_scores(totals, plan.request.dense, plan.segments)
    return totals if use_double_scores else totals.float()


@functools.cache
def _lattice_type(base: type) -> type:
    """A subclass, so that its objects outlive the patch."""
    return type("Fsa", (base,), {"get_tot_scores": _get_tot_scores})


def _read_once(
    fsa: Fsa, arcs: Arcs, scores: Tensor, num_classes: int, along: Sequence[Question[object]] = ()
) -> CheckedGraphs:
    """Of copies of one graph, only the first."""
    attributes = (value for _, value in fsa.named_tensor_attr(include_scores=False))
    if copies := first_of_copies(arcs, scores, attributes):
        first, are_copies = copies
        # Unless they are copies, these arcs need not even be a graph.
        with contextlib.suppress(ValueError):
            own = scores[: len(first.values)]
            checked = read_graphs(first, own, num_classes, [*along, are_copies])
            if are_copies.answer:
                return checked
    return read_graphs(arcs, scores, num_classes, along)


def _copy_of_graphs(request: requests.Request) -> Fsa:
    """Of those that were read."""
    arcs = request.graphs
    if arcs.num_graphs == request.num_graphs:
        return cast(Fsa, request.a_fsas.clone())
    arc_map = torch.arange(len(arcs.values), device=arcs.values.device)
    return derive(request.a_fsas, Arcs(*(part.clone() for part in arcs)), arc_map, single=False)


@eager
def intersect_dense(
    a_fsas: Fsa,
    b_fsas: DenseFsaVec,
    output_beam: float,
    max_states: int = intersect.MAX_STATES,
    max_arcs: int = intersect.MAX_ARCS,
    a_to_b_map: Tensor | None = None,
    seqframe_idx_name: str | None = None,
    frame_idx_name: str | None = None,
) -> Fsa:
    """k2.intersect_dense. Where fusing pays, the result's totals are unpruned until an edit."""
    if isinstance(a_fsas, _Pending) and a_to_b_map is None and hasattr(b_fsas, "dim0"):
        graph, count = getattr(a_fsas, "_copied", (a_fsas, -1))
        a_fsas = graph if count == b_fsas.dim0() else a_fsas
    read = functools.partial(_read_once, a_fsas)
    request = requests.make_request(
        a_fsas, b_fsas, seqframe_idx_name, frame_idx_name, read, a_to_b_map
    )
    limits = requests.exact_search(output_beam, max_states, max_arcs)
    segments = requests.paired_segments(request, request.integers)
    if not is_worth_fusing(request.dense.scores.device):
        return intersect.exact_lattice(request, segments, limits)
    graphs = _copy_of_graphs(request)
    dense = request.dense._replace(scores=request.dense.scores.clone())
    arcs = request.backend.read_arcs(graphs)
    checked = request.checked._replace(arcs=arcs, scores=graphs.scores.detach())
    plan = _Plan(request._replace(a_fsas=graphs, checked=checked, dense=dense), segments, limits)
    return _put_off(_lattice_type(request.backend.fsa_type), plan.build, _plan=plan)
