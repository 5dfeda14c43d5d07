"""k2.decode: one-best decoding in three calls."""

from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.intersect import intersect_dense_pruned
from k2grad.autograd.shortest_path import shortest_path
from k2grad.fallback.algorithms.wiring import arcs_of
from k2grad.fallback.graphs.dense_fsa_vec import DenseFsaVec
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import shape_from_splits
from k2grad.runtime.checks import check_floats, one_per_row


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
    """Search a network's output with a decoding graph, by `intersect_dense_pruned`.

    Args:
        log_prob: Log-probabilities (N, T, C), for N utterances of up to T frames and C classes.
        log_prob_len: The number of frames of each utterance, as an integer tensor (N,).
        decoding_graph: One graph for all utterances, or an FsaVec of N, with labels below C.
        search_beam: How far below a frame's best score the search keeps a state.
        output_beam: How far below the best path the lattice keeps a path.
        min_active_states: The search widens its beam when a frame has fewer states than this.
        max_active_states: The search narrows its beam when a frame has more states than this.
        subsampling_factor: A length may exceed T by this less 1, and is then cut to T. The lengths
            are not divided by it.

    Returns:
        An FsaVec of N lattices, with the attributes of the graph.

    Raises:
        ValueError: If a shape or a length does not fit, or a label is not below C.

    Examples:
        >>> import torch
        >>> from k2grad import fallback as k2
        >>> log_prob = (5 * torch.eye(3)[[1, 1, 0, 2]]).log_softmax(dim=1)[None]  # (1, 4, 3)
        >>> lattice = k2.get_lattice(log_prob, torch.tensor([4]), k2.ctc_topo(2))
        >>> k2.get_aux_labels(k2.one_best_decoding(lattice))
        [[1, 2]]
    """
    check_floats("log_prob", log_prob, 3, "(N, T, C)")
    lengths = one_per_row("log_prob_len", log_prob_len, len(log_prob)).cpu().long()
    segments = torch.stack([torch.arange(len(lengths)), torch.zeros_like(lengths), lengths], dim=1)
    dense = DenseFsaVec(log_prob, segments, allow_truncate=subsampling_factor - 1)
    limits = search_beam, output_beam, min_active_states, max_active_states
    return intersect_dense_pruned(decoding_graph, dense, *limits)


def one_best_decoding(lattice: Fsa, use_double_scores: bool = True) -> Fsa:
    """Find the best path of each lattice, by `shortest_path`.

    Args:
        lattice: An acyclic Fsa or FsaVec, such as the result of `get_lattice`.
        use_double_scores: Whether to add up scores in float64 rather than float32.

    Returns:
        A linear graph for each lattice, with its attributes. It has no states if there is no path.

    Raises:
        ValueError: If a graph has a cycle or a self-loop.
    """
    return shortest_path(lattice, use_double_scores)


def outputs_by_graph(paths: Fsa) -> RaggedTensor:
    """[graph][label]: the positive aux_labels."""
    arcs, outputs = arcs_of("best_paths", paths), paths.aux_labels
    by_graph = shape_from_splits([arcs.arc_splits[arcs.state_splits.long()]])
    if isinstance(outputs, RaggedTensor):
        by_graph, outputs = by_graph.compose(outputs.shape).remove_axis(1), outputs.values
    return RaggedTensor(by_graph, outputs).remove_values_leq(0)


def get_aux_labels(best_paths: Fsa) -> list[Any]:
    """Read the output labels of linear graphs.

    Args:
        best_paths: A linear Fsa or FsaVec with `aux_labels`, plain or ragged, such as the result of
            `one_best_decoding`.

    Returns:
        A list of labels for each graph, without 0 and -1.
    """
    return outputs_by_graph(best_paths).tolist()
