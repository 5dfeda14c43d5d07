"""k2.Nbest."""

from typing import Any

import torch

from k2grad.autograd.shortest_path import shortest_path
from k2grad.fallback.algorithms.builders import linear_fsa
from k2grad.fallback.algorithms.composition import intersect_device
from k2grad.fallback.algorithms.epsilons import remove_epsilon
from k2grad.fallback.algorithms.linear import levenshtein_graph
from k2grad.fallback.algorithms.ops import index_fsa
from k2grad.fallback.algorithms.unary import add_epsilon_self_loops, arc_sort, random_paths
from k2grad.fallback.graphs.fsa import Fsa
from k2grad.fallback.speech.decode import outputs_by_graph
from k2grad.fallback.tensors import ragged
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.shape import RaggedShape
from k2grad.ops.index.functions import index_select


class Nbest:
    """Linear graphs in `fsa`, grouped by utterance in `shape`: [utterance][path]."""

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
        """Draw paths with the scores times `nbest_scale`, and keep one for each word sequence."""
        flattened = lattice.detach()
        flattened.scores = flattened.scores * nbest_scale
        drawn = random_paths(flattened, use_double_scores, num_paths)
        outputs: Any = lattice.aux_labels
        is_ragged = isinstance(outputs, RaggedTensor)
        words = outputs.index(drawn).remove_axis(2) if is_ragged else ragged.index(outputs, drawn)
        distinct = words.remove_values_leq(0).unique(need_new2old_indexes=True)[2]
        grouped = drawn.index(distinct, axis=1)[0]
        paths = grouped.remove_axis(0)

        graphs = linear_fsa(ragged.index(lattice.labels, paths).remove_values_eq(-1))
        graphs.aux_labels = (
            outputs[paths.values] if is_ragged else index_select(outputs, paths.values)
        )
        graphs.scores = index_select(lattice.scores, paths.values)
        return Nbest(graphs, grouped.shape.get_layer(0), paths)

    def intersect(self, lats: Fsa) -> "Nbest":
        """Each path's best match in its utterance's lattice, without epsilons."""
        if len(lats.shape) != 3 or lats.shape[0] != self.shape.dim0:
            raise ValueError(f"lats must be an FsaVec of {self.shape.dim0} lattices")
        looped = add_epsilon_self_loops(self.fsa)
        matched = intersect_device(arc_sort(lats), looped, self.shape.row_ids(1), True)
        return Nbest(remove_epsilon(shortest_path(matched, use_double_scores=True)), self.shape)

    def total_scores(self) -> RaggedTensor:
        return RaggedTensor(self.shape, self.fsa.get_tot_scores(True, False).float())

    def top_k(self, k: int) -> "Nbest":
        """Each utterance's k best paths. One with fewer repeats its last."""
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
        return levenshtein_graph(outputs_by_graph(self.fsa))
