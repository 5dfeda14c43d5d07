"""Decoding through a saved graph, which takes the backend's lattices."""

import itertools
from typing import Any

import torch
from torch import Tensor

import k2grad
from k2grad.cli.speech.graphs import Graph
from k2grad.cli.speech.nbest import word_sequences
from k2grad.decoding.results import Hypothesis, Word

k2 = k2grad.get_backend()
LATTICE_BEAMS, ACTIVE_STATES = (3.0, 8.0, 16.0), (30, 10000)


def _lattice(fsa: Any, log_probs: Tensor, beam: float, lattice_beam: float) -> Any:
    dense = k2.DenseFsaVec(log_probs[None], torch.tensor([[0, 0, len(log_probs)]]))
    # Where the audio stops within a word, a narrow beam can lose every path that may end.
    for width in (beam, 4 * beam, 16 * beam):
        lattice = k2grad.intersect_dense_pruned(fsa, dense, width, lattice_beam, *ACTIVE_STATES)
        if k2grad.get_tot_scores(lattice, True, log_semiring=False).isfinite().all():
            return k2.connect(lattice)
    raise ValueError(f"the search found no path through the graph in its {len(log_probs)} frames")


def search(graph: Graph, log_probs: Tensor, blank: int, beam: float, n: int) -> list[Hypothesis]:
    """The n best word sequences, of those within the beam. A graph cannot say when a word is."""
    swapped = log_probs.clone()
    swapped[:, [0, blank]] = log_probs[:, [blank, 0]]
    # Lattices grow fast with their beam, so take the narrowest that holds enough.
    for lattice_beam in [*(width for width in LATTICE_BEAMS if width < beam), beam]:
        lattice = _lattice(graph.fsa, swapped, beam, lattice_beam)
        if n == 1:
            lattice = k2.shortest_path(lattice, use_double_scores=True)
        best = list(itertools.islice(word_sequences(lattice), n))
        best = [found for found in best if found.score >= best[0].score - lattice_beam]
        if len(best) == n:
            break
    return [
        Hypothesis([Word(graph.words[i], 0.0, 0.0, 0.0) for i in labels], *scores)
        for labels, *scores in best
    ]
