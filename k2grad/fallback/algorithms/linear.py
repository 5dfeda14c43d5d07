"""Linear transducers, and edit distances between label sequences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import with_final_arcs
from k2grad.autograd.shortest_path import shortest_path
from k2grad.fallback.algorithms import builders
from k2grad.fallback.algorithms.composition import intersect_device
from k2grad.fallback.algorithms.unary import add_epsilon_self_loops, remove_epsilon_self_loops
from k2grad.fallback.algorithms.wiring import Wiring, arcs_of
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_sizes

_OFFSETS = "__ins_del_score_offset_internal_attr_"


def linear_fst(labels: Any, aux_labels: Any) -> Fsa:
    """A list of labels and one of aux_labels -> an Fsa. Lists of those -> an FsaVec."""
    fsa, outputs = builders.linear_fsa(labels), builders.linear_fsa(aux_labels)
    if fsa.arcs.shape() != outputs.arcs.shape():
        raise ValueError("labels and aux_labels must have the same lengths")
    fsa.aux_labels = outputs.labels.clone()
    return fsa


def _without_epsilons(old: Wiring) -> Fsa:
    lengths = np.bincount(old.graph[old.labels > 0], minlength=len(old.sizes))
    labels = RaggedTensor(shape_from_sizes(lengths), torch.from_numpy(old.labels[old.labels > 0]))
    return builders.linear_fsa(labels.to(old.fsa.device))


def _with_loops(old: Wiring, fsas: Fsa) -> Fsa:
    looped: Fsa = add_epsilon_self_loops(fsas)
    return looped[0] if old.single else looped


def linear_fsa_with_self_loops(fsas: Fsa) -> Fsa:
    """Linear graphs' labels alone, with epsilon self-loops in place of their epsilon arcs."""
    old = Wiring(fsas, "fsas")
    return _with_loops(old, _without_epsilons(old))


def linear_fst_with_self_loops(fsts: Fsa) -> Fsa:
    """The same for transducers. An epsilon arc's score and outputs move to the next arc."""
    arcs_of("fsts", fsts)
    fsts = with_final_arcs(fsts)
    old = Wiring(fsts, "fsts")
    outputs = getattr(fsts, "aux_labels", None)
    if not isinstance(outputs, Tensor):
        raise ValueError("fsts must be linear graphs with a plain tensor of aux_labels")
    runs = shape_from_sizes(np.diff(np.flatnonzero(old.labels), prepend=-1)).to(fsts.device)
    result = _without_epsilons(old)
    result.aux_labels = RaggedTensor(runs, outputs).remove_values_leq(0)
    result.scores = RaggedTensor(runs, fsts.scores).sum()
    return _with_loops(old, result)


def levenshtein_graph(symbols: Any, ins_del_score: float = -0.501, device: Any = "cpu") -> Fsa:
    """Lists of labels -> graphs whose intersection scores each edit -0.5 from either side."""
    token, position, sizes = builders.ended_lists("symbols", symbols)
    zero = np.zeros_like(token)
    # At each position: stand still, pass the token unmatched, or match it.
    candidates = np.array(
        [
            [position, position, zero, zero, zero + 1],
            [position, position + 1, zero, token, token != -1],
            [position, position + 1, token, token, zero + 1],
        ]
    )
    fsa, kinds = builders.from_candidates(candidates, sizes, sizes + 1)
    scores = torch.tensor([ins_del_score, -0.5, 0.0])
    fsa.scores = scores[kinds]
    setattr(fsa, _OFFSETS, (scores[0] + 0.5) * (kinds == 0) + 0.0)
    return builders.place(fsa, symbols, device)


def levenshtein_alignment(
    refs: Fsa, hyps: Fsa, hyp_to_ref_map: Tensor, sorted_match_ref: bool = False
) -> Fsa:
    """Each hypothesis's best alignment, with ref_labels and hyp_labels. Its total is -errors."""
    if not all(
        hasattr(graphs, _OFFSETS) and hasattr(graphs, "aux_labels") for graphs in (refs, hyps)
    ):
        raise ValueError("refs and hyps must come from levenshtein_graph")
    named = hyps.clone().rename_tensor_attribute_("aux_labels", "hyp_labels")
    lattice = intersect_device(refs, named, hyp_to_ref_map, sorted_match_ref)
    path: Fsa = shortest_path(remove_epsilon_self_loops(lattice), use_double_scores=True)
    path.rename_tensor_attribute_("aux_labels", "ref_labels")
    path.scores = path.scores - getattr(path, _OFFSETS)
    return path
