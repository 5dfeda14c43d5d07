"""k2.decode: one-best decoding in three calls."""

from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.intersect import intersect_dense_pruned
from k2grad.autograd.shortest_path import shortest_path
from k2grad.fallback.algorithms.wiring import arcs_of
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_splits
from k2grad.runtime.checks import check_floats, one_per_row
from k2grad.runtime.k2_types import Fsa


def get_lattice(
    log_prob: Tensor,
    log_prob_len: Tensor,
    decoding_graph: Fsa,
    search_beam: float = 20,
    output_beam: float = 8,
    min_active_states: int = 30,
    max_active_states: int = 10000,
    subsampling_factor: int = 1,
) -> Fsa:
    """(N, T, C) and (N,) -> lattices. A length may exceed T by subsampling_factor - 1."""
    check_floats("log_prob", log_prob, 3, "(N, T, C)")
    lengths = one_per_row("log_prob_len", log_prob_len, len(log_prob)).cpu().long()
    segments = torch.stack([torch.arange(len(lengths)), torch.zeros_like(lengths), lengths], dim=1)
    dense = DenseFsaVec(log_prob, segments, allow_truncate=subsampling_factor - 1)
    limits = search_beam, output_beam, min_active_states, max_active_states
    return intersect_dense_pruned(decoding_graph, dense, *limits)


def one_best_decoding(lattice: Fsa, use_double_scores: bool = True) -> Fsa:
    return shortest_path(lattice, use_double_scores)


def outputs_by_graph(paths: Fsa) -> RaggedTensor:
    """[graph][label]: the positive aux_labels."""
    arcs, outputs = arcs_of("best_paths", paths), paths.aux_labels
    by_graph = shape_from_splits([arcs.arc_splits[arcs.state_splits.long()]])
    if isinstance(outputs, RaggedTensor):
        by_graph, outputs = by_graph.compose(outputs.shape).remove_axis(1), outputs.values
    return RaggedTensor(by_graph, outputs).remove_values_leq(0)


def get_aux_labels(best_paths: Fsa) -> list[Any]:
    """The output labels of each linear graph, as lists."""
    return outputs_by_graph(best_paths).tolist()
