"""The intersect_dense of `patch(fuse=True)`: its lattice is built only if it is looked at."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from k2grad.autograd import intersect, requests, scores
from k2grad.autograd.attributes import derive
from k2grad.autograd.copies import first_of_copies
from k2grad.autograd.dense import as_segments
from k2grad.autograd.fused import totals_over, with_final_scores
from k2grad.backend.edits import Record, read_graphs, record
from k2grad.backend.interface import Arcs, CheckedGraphs, ExactSearch
from k2grad.ops.graph.totals import is_worth_fusing
from k2grad.patching.lazy_copies import one_for_all
from k2grad.runtime.k2_types import DenseFsaVec, Fsa
from k2grad.runtime.versions import backward_hooks, eager
from k2grad.runtime.waits import Question


@dataclass
class _Plan:
    request: requests.Request  # on copies of the caller's graphs and scores
    segments: Tensor
    limits: ExactSearch
    built: Record[tuple[object, ...]] | None = None  # the lattice, and its scores' history


def _history(weights: Tensor) -> tuple[object, ...]:
    return weights, weights.grad_fn, weights.requires_grad


def _is_edited(plan: _Plan, lattice: Fsa) -> bool:
    if plan.built is None:
        return False
    weights = lattice.scores
    if weights.retains_grad or backward_hooks(weights) != {}:  # these want a gradient through it
        return True
    if any(map(operator.is_not, _history(weights), plan.built.kept)):
        return True
    return not plan.built.describes(plan.request.backend.read_arcs(lattice), weights).answer


def _build(plan: _Plan, lattice: Fsa) -> None:
    # The copies have a history exactly if the intersect call was recorded.
    with torch.inference_mode(False), torch.enable_grad():
        real = intersect.exact_lattice(plan.request, plan.segments, plan.limits)
    lattice.__dict__.update(vars(real))
    plan.built = record(plan.request.backend.read_arcs(real), real.scores, _history(real.scores))


@functools.cache
def _lazy_type(base: Any) -> type:
    """A subclass, so that its objects outlive the patch."""

    def get_attribute(self: Fsa, name: str) -> Any:
        # Reached for every field of an Fsa, since one that is not built has none.
        if "_tensor_attr" not in vars(self):
            _build(self._plan, self)
            return getattr(self, name)
        return base.__getattr__(self, name)

    @eager
    def get_tot_scores(self: Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
        plan = self._plan
        if _is_edited(plan, self):
            return scores.get_tot_scores(self, use_double_scores, log_semiring)
        log_probs, spans = as_segments(plan.request.dense)
        graphs = plan.request.a_fsas
        totals = totals_over("a_fsas", graphs, log_probs, spans[plan.segments], log_semiring)
        totals = with_final_scores(totals, plan.request.dense, plan.segments)
        return totals if use_double_scores else totals.float()

    return type("Fsa", (base,), {"__getattr__": get_attribute, "get_tot_scores": get_tot_scores})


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
    if a_to_b_map is None and hasattr(b_fsas, "dim0"):
        a_fsas = one_for_all(a_fsas, b_fsas.dim0())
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
    request = request._replace(a_fsas=graphs, checked=checked, dense=dense)
    lattice: Fsa = object.__new__(_lazy_type(request.backend.fsa_type))
    lattice.__dict__["_plan"] = _Plan(request, segments, limits)
    return lattice
