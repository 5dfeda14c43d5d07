"""k2.Nbest: lists of paths from lattices."""

import copy
from typing import Any

import numpy as np
import torch

from k2grad.autograd.attributes import select_attribute
from k2grad.autograd.shortest_path import shortest_path
from k2grad.backend.arcs import MAX_INT32, select_rows
from k2grad.fallback.algorithms.builders import follow_labels, linear_fsa
from k2grad.fallback.algorithms.composition import intersect_device
from k2grad.fallback.algorithms.epsilons import remove_epsilon
from k2grad.fallback.algorithms.expansion import invert
from k2grad.fallback.algorithms.linear import levenshtein_graph
from k2grad.fallback.algorithms.ops import index_fsa
from k2grad.fallback.algorithms.unary import (
    add_epsilon_self_loops,
    arc_sort,
    connect,
    draw_paths,
    random_paths,
    top_sort,
)
from k2grad.fallback.algorithms.wiring import Wiring
from k2grad.fallback.graphs.fsa import Fsa, adopt
from k2grad.fallback.kernels import chains
from k2grad.fallback.speech.decode import outputs_by_graph
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import RaggedShape, shape_from_splits
from k2grad.ops.index.functions import gather
from k2grad.runtime.devices import upload


def _along(labels: Any, paths: RaggedTensor) -> RaggedTensor:
    """[graph][path][label]: the positive labels of an attribute, which may be ragged."""
    is_ragged = isinstance(labels, RaggedTensor)
    found = labels.index(paths).remove_axis(2) if is_ragged else ragged.index(labels, paths)
    return found.remove_values_leq(0)


class Nbest:
    """Several paths for each utterance, as linear graphs. Most come from `Nbest.from_lattice`.

    The three arguments are kept as attributes of the same names.

    Args:
        fsa: An FsaVec with a linear graph for each path, ordered by utterance.
        shape: A shape with axes `[utterance][path]`, and an element for each graph of `fsa`.
        kept_path: The lattice's arcs on each path, with axes `[path][arc]`, if they are known.

    Raises:
        ValueError: If `fsa` is not an FsaVec, or `shape` does not fit it.

    Examples:
        >>> from k2grad import fallback as k2
        >>> lattice = k2.Fsa.from_str('''
        ...     0 1 1 10 -1
        ...     0 1 2 20 -2
        ...     1 2 -1 -1 0
        ...     2
        ... ''', acceptor=False)
        >>> nbest = k2.Nbest.from_lattice(k2.create_fsa_vec([lattice]), num_paths=10)
        >>> nbest.total_scores().tolist()
        [[-1.0, -2.0]]
        >>> k2.get_aux_labels(nbest.top_k(1).fsa)
        [[10]]
    """

    def __init__(self, fsa: Fsa, shape: RaggedShape, kept_path: RaggedTensor | None = None) -> None:
        if len(fsa.shape) != 3 or shape.num_axes != 2 or shape.numel() != fsa.shape[0]:
            raise ValueError(
                "an Nbest needs an FsaVec, and a shape of 2 axes with an entry a graph"
            )
        self.fsa, self.shape, self.kept_path = fsa, shape, kept_path

    def __str__(self) -> str:
        return f"Nbest(num_seqs:{self.shape.dim0}, num_fsas:{self.fsa.shape[0]})"

    @staticmethod
    def from_lattice(
        lattice: Fsa, num_paths: int, use_double_scores: bool = True, nbest_scale: float = 0.5
    ) -> "Nbest":
        """Draw paths from lattices by `random_paths`, and keep one for each word sequence.

        The path that is kept is the first one drawn, which need not be the sequence's best.

        Args:
            lattice: An FsaVec with a lattice for each utterance, and words in `aux_labels`.
            num_paths: How many paths to draw from each lattice, before repeats are dropped.
            use_double_scores: Whether paths are drawn in float64 rather than float32.
            nbest_scale: The factor on the scores while paths are drawn. Lower gives more varied
                paths.

        Returns:
            The paths, not ordered by score. They have the lattice's labels, `aux_labels` and
                unscaled scores, and gradients flow back to it.

        Raises:
            ValueError: If `num_paths` is below 1, or a lattice has a cycle.
        """
        old, device = Wiring(lattice, "lattice", MAX_INT32), lattice.device
        drawn = draw_paths(old, nbest_scale, use_double_scores, num_paths)
        outputs = lattice.aux_labels
        by_lattice, _, distinct = _along(outputs, drawn)._rows().distinct()
        splits, entries = select_rows(drawn.shape.row_splits(2), upload(distinct, device))
        arcs, firsts = gather(drawn.values, entries), splits.cpu().numpy()
        labels = old.labels[arcs.cpu().numpy()]
        kept = np.flatnonzero(labels != -1)
        chain, _ = follow_labels(
            labels[kept], kept.searchsorted(firsts).astype(np.int32), chains.linear
        )
        graphs = adopt(chain.to(device), False, gather(lattice.scores, arcs))
        graphs.aux_labels = select_attribute(lattice, "aux_labels", outputs, arcs)
        paths = RaggedTensor(shape_from_splits([splits]), arcs.clone())
        return Nbest(graphs, shape_from_splits([upload(by_lattice, device)]), paths)

    def intersect(self, lats: Fsa) -> "Nbest":
        """Rescore each path by its best match in its utterance's lattice.

        Args:
            lats: An FsaVec with a lattice for each utterance. Its labels are matched with the
                paths' labels, and its scores are added to theirs.

        Returns:
            An Nbest of the same shape, with the best matches, without epsilons.

        Raises:
            ValueError: If the number of lattices is wrong, or the paths and the lattices have an
                integer attribute of the same name, such as `aux_labels`. Rename or delete one.
        """
        if len(lats.shape) != 3 or lats.shape[0] != self.shape.dim0:
            raise ValueError(f"lats must be an FsaVec of {self.shape.dim0} lattices")
        looped = add_epsilon_self_loops(self.fsa)
        matched = intersect_device(arc_sort(lats), looped, self.shape.row_ids(1), True)
        return Nbest(remove_epsilon(shortest_path(matched, use_double_scores=True)), self.shape)

    def total_scores(self) -> RaggedTensor:
        """Return each path's score, in float32 with axes `[utterance][path]`, differentiably."""
        return RaggedTensor(self.shape, self.fsa.get_tot_scores(True, False).float())

    def top_k(self, k: int) -> "Nbest":
        """Keep the best paths of each utterance, best first.

        Args:
            k: How many paths to keep. An utterance with fewer repeats its last one.

        Returns:
            An Nbest with exactly k paths for each utterance.

        Raises:
            ValueError: If k is below 1, or an utterance has no path.
        """
        sizes = self.shape.row_splits(1).diff()
        if k < 1 or (sizes == 0).any():
            raise ValueError("top_k needs k of at least 1, and a path for every utterance")
        with torch.no_grad():
            best_first = self.total_scores().sort_(descending=True, need_new2old_indexes=True)
        ranks = torch.arange(k, device=sizes.device).minimum(sizes[:, None] - 1)
        chosen = best_first[(self.shape.row_splits(1)[:-1, None] + ranks).flatten()]
        shape = ragged.regular_ragged_shape(len(sizes), k).to(sizes.device)
        return Nbest(index_fsa(self.fsa, chosen), shape)

    def build_levenshtein_graphs(self) -> Fsa:
        """Return the `levenshtein_graph` of each path's words, which are its `aux_labels`."""
        return levenshtein_graph(outputs_by_graph(self.fsa))


def whole_lattice_rescoring(lats: Fsa, G_with_epsilon_loops: Fsa) -> Fsa:
    """Replace the language model's part of the lattices' scores with another model's.

    Args:
        lats: An FsaVec with words in `aux_labels`, and the old model's scores in `lm_scores`. As in
            k2, it loses those scores and that attribute.
        G_with_epsilon_loops: The new model, as an arc-sorted FsaVec of one graph, after
            `add_epsilon_self_loops`.

    Returns:
        The rescored lattices, connected and in topological order.

    Raises:
        ValueError: If `lats` is not an FsaVec with `lm_scores`, or the model is not one graph.
    """
    if len(lats.shape) != 3 or not hasattr(lats, "lm_scores"):
        raise ValueError("lats must be an FsaVec with the attribute lm_scores")
    if G_with_epsilon_loops.shape != (1, None, None):
        raise ValueError("G_with_epsilon_loops must be an FsaVec of one graph; see create_fsa_vec")
    acoustic = copy.copy(lats)
    acoustic.scores = lats.scores - lats.lm_scores
    del acoustic.lm_scores
    by_word = invert(acoustic)
    same_model = torch.zeros(by_word.shape[0] or 0, dtype=torch.int32, device=lats.device)
    rescored = intersect_device(G_with_epsilon_loops, by_word, same_model, sorted_match_a=True)
    result: Fsa = invert(top_sort(connect(rescored)))
    lats.scores = acoustic.scores  # last, so that an error leaves `lats` as it was
    del lats.lm_scores
    return result


def generate_nbest_list(lats: Fsa, num_paths: int) -> Nbest:
    """Draw paths from lattices by `random_paths`, and keep their distinct token sequences.

    Args:
        lats: An FsaVec with tokens in the attribute `phones`. As in k2, it gains `tokens`.
        num_paths: How many paths to draw from each lattice, before repeats are dropped.

    Returns:
        A linear graph for each sequence, with no epsilons and scores of 0.

    Raises:
        ValueError: If `lats` is not an FsaVec with `phones`, or has `tokens` already.
    """
    if len(lats.shape) != 3 or not hasattr(lats, "phones") or hasattr(lats, "tokens"):
        raise ValueError("lats must be an FsaVec with the attribute phones, and without tokens")
    distinct = _along(lats.phones, random_paths(lats, True, num_paths)).unique()[0]
    lats.tokens = lats.phones
    return Nbest(linear_fsa(distinct.remove_axis(0)), distinct.shape.get_layer(0))
