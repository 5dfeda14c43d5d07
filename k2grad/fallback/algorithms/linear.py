"""Linear transducers, and edit distances between label sequences."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k2grad.autograd.attributes import with_final_arcs
from k2grad.autograd.shortest_path import shortest_path
from k2grad.fallback.algorithms import builders
from k2grad.fallback.algorithms.composition import intersect_device
from k2grad.fallback.algorithms.unary import add_epsilon_self_loops, remove_epsilon_self_loops
from k2grad.fallback.algorithms.wiring import Wiring
from k2grad.fallback.graphs.fsa import Fsa, check_fsa
from k2grad.fallback.kernels import chains
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_sizes

_OFFSETS = "__ins_del_score_offset_internal_attr_"


def linear_fst(
    labels: Sequence[int] | Sequence[Sequence[int]] | RaggedTensor,
    aux_labels: Sequence[int] | Sequence[Sequence[int]] | RaggedTensor,
) -> Fsa:
    """Build the transducer with one path, from a sequence of labels to one of outputs.

    Args:
        labels: A list of labels, or several lists, as for `linear_fsa`.
        aux_labels: The output labels, in lists of the same lengths.

    Returns:
        A single Fsa for one list, and an FsaVec for several. All scores are 0, and each final arc
            has -1 on both sides.

    Raises:
        ValueError: If the lengths differ, or a label is negative.
    """
    fsa, outputs = builders.linear_fsa(labels), builders.linear_fsa(aux_labels)
    if fsa.shape != outputs.shape or not torch.equal(
        fsa.arcs.row_splits(1), outputs.arcs.row_splits(1)
    ):
        raise ValueError("labels and aux_labels must have the same lengths")
    fsa.aux_labels = outputs.labels.clone()
    return fsa


def _without_epsilons(old: Wiring) -> Fsa:
    kept = (old.labels > 0).nonzero()[0]
    splits = kept.searchsorted(old.arc_splits[old.state_splits]).astype(np.int32)
    arcs, _ = builders.follow_labels(old.labels[kept], splits, chains.linear)
    return builders.unscored(arcs, old.single).to(old.fsa.device)


def linear_fsa_with_self_loops(fsas: Fsa) -> Fsa:
    """Rebuild linear graphs with epsilon self-loops in place of their epsilon arcs.

    Args:
        fsas: A linear Fsa or FsaVec, such as best paths. Only its labels are used.

    Returns:
        Linear graphs of the positive labels, with a loop on every state but the final one. All
            scores are 0, and there are no attributes.
    """
    return cast(Fsa, add_epsilon_self_loops(_without_epsilons(Wiring(fsas, "fsas"))))


def linear_fst_with_self_loops(fsts: Fsa) -> Fsa:
    """Rebuild linear transducers with epsilon self-loops in place of their epsilon arcs.

    An epsilon arc's score and output move to the next arc that has another label.

    Args:
        fsts: A linear Fsa or FsaVec whose `aux_labels` are a plain tensor.

    Returns:
        Linear graphs of the positive labels, with a loop on every state but the final one. Their
            `aux_labels` are ragged, without 0 and -1, and they have no other attributes.

    Raises:
        ValueError: If `aux_labels` is missing or ragged.
    """
    check_fsa("fsts", fsts)
    fsts = with_final_arcs(fsts)
    old = Wiring(fsts, "fsts")
    outputs = getattr(fsts, "aux_labels", None)
    if not isinstance(outputs, Tensor):
        raise ValueError("fsts must be linear graphs with a plain tensor of aux_labels")
    runs = shape_from_sizes(np.diff(np.flatnonzero(old.labels), prepend=-1)).to(fsts.device)
    result = _without_epsilons(old)
    result.aux_labels = RaggedTensor(runs, outputs).remove_values_leq(0)
    result.scores = RaggedTensor(runs, fsts.scores).sum()
    return cast(Fsa, add_epsilon_self_loops(result))


def levenshtein_graph(
    symbols: Sequence[Sequence[int]] | RaggedTensor,
    ins_del_score: float = -0.501,
    device: Any = "cpu",
) -> Fsa:
    """Build the graphs that `levenshtein_alignment` compares label sequences with.

    At each position, a graph can match its symbol for a score of 0, pass it unmatched for -0.5, or
    stand still for `ins_del_score`. An edit takes one of the last two from each of two graphs.

    Args:
        symbols: Lists of positive labels, or an int32 ragged tensor with 2 axes.
        ins_del_score: The score of standing still, which an insertion or a deletion needs. Just
            below -0.5, it settles ties in favour of substitutions.
        device: The device of the result. A ragged tensor's own device takes its place.

    Returns:
        An arc-sorted FsaVec with a graph for each list, and the symbols in `aux_labels`.

    Raises:
        ValueError: If a symbol is negative.
    """
    arcs, outputs = builders.follow_lists("symbols", symbols, chains.linear, True)
    fsa, values = builders.unscored(arcs, False, outputs), arcs.values.numpy()
    scores, stands_still = fsa.scores.numpy(), values[:, 0] == values[:, 1]
    scores[1:][stands_still[:-1] & (values[1:, 2] == 0)] = -0.5  # passes a token unmatched
    scores[stands_still] = score = np.float32(float(ins_del_score))
    offsets = np.where(stands_still, score + np.float32(0.5), np.float32(0))
    setattr(fsa, _OFFSETS, torch.from_numpy(offsets))
    return builders.moved(fsa, symbols, device)


def levenshtein_alignment(
    refs: Fsa, hyps: Fsa, hyp_to_ref_map: Tensor, sorted_match_ref: bool = False
) -> Fsa:
    """Align each hypothesis with its reference, by edit distance.

    Args:
        refs: The references, from `levenshtein_graph`.
        hyps: The hypotheses, from `levenshtein_graph`.
        hyp_to_ref_map: An integer tensor with the number of each hypothesis's reference.
        sorted_match_ref: Whether to make use of `refs` being arc-sorted, as `sorted_match_a` does
            in `intersect_device`.

    Returns:
        An FsaVec with a linear graph for each hypothesis, whose total score is minus its number of
            errors. The attributes `ref_labels` and `hyp_labels` hold the aligned symbols, with 0 on
            the side that has none.

    Raises:
        IndexError: If an entry of `hyp_to_ref_map` is out of range.
        ValueError: If the graphs are not from `levenshtein_graph`, or the map has another length.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> refs, hyps = k2.levenshtein_graph([[1, 2, 3]]), k2.levenshtein_graph([[1, 3]])
        >>> path = k2.levenshtein_alignment(refs, hyps, torch.tensor([0], dtype=torch.int32))
        >>> path.ref_labels.tolist(), path.hyp_labels.tolist()
        ([1, 2, 3, -1], [1, 0, 3, -1])
        >>> round(-path.get_tot_scores(True, False).item())
        1
    """
    if not all(
        hasattr(graphs, _OFFSETS) and hasattr(graphs, "aux_labels") for graphs in (refs, hyps)
    ):
        raise ValueError("refs and hyps must come from levenshtein_graph")
    named = hyps.clone().rename_tensor_attribute_("aux_labels", "hyp_labels")
    lattice = intersect_device(refs, named, hyp_to_ref_map, sorted_match_ref)
    path = shortest_path(remove_epsilon_self_loops(lattice), use_double_scores=True)
    path.rename_tensor_attribute_("aux_labels", "ref_labels")
    path.scores = path.scores - getattr(path, _OFFSETS)
    return path
