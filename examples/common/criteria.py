"""CTC and LF-MMI on segments of a batch, each with the way to decode a model trained by it."""

import itertools
import math
from collections import Counter
from typing import Any

from torch import Tensor

import k2grad

k2 = k2grad.get_backend()


class Ctc:
    def losses(self, log_probs: Tensor, segments: Tensor, targets: list[list[int]]) -> Tensor:
        """One for each segment, which is +inf where the target does not fit."""
        graphs = k2grad.prepare_graphs(k2.ctc_graph(targets)).to(log_probs.device)
        return -k2grad.intersect_tot_scores(graphs, log_probs, segments=segments)

    def best_labels(self, log_probs: Tensor, segments: Tensor) -> list[Tensor]:
        best = log_probs.argmax(2)
        return [best[row, start : start + size] for row, start, size in segments.tolist()]


class Mmi:
    """The transcript's paths against all paths, both weighted by a bigram model of the tokens."""

    def __init__(self, transcripts: list[list[int]], num_tokens: int) -> None:
        self._bigram = _bigram(transcripts, num_tokens)
        self._denominator = self._weighted(k2.ctc_topo(num_tokens - 1))
        self._loss = k2grad.nn.LFMMILoss(self._denominator, reduction="none")

    def _weighted(self, graphs: Any) -> Any:
        return k2.connect(k2.compose(graphs, self._bigram))

    def losses(self, log_probs: Tensor, segments: Tensor, targets: list[list[int]]) -> Tensor:
        numerators = k2grad.prepare_graphs(self._weighted(k2.ctc_graph(targets)))
        losses: Tensor = self._loss.to(log_probs.device)(
            log_probs, numerators.to(log_probs.device), segments=segments
        )
        return losses

    def best_labels(self, log_probs: Tensor, segments: Tensor) -> list[Tensor]:
        dense = k2.DenseFsaVec(log_probs.cpu(), segments)
        lattices = k2grad.intersect_dense_pruned(self._denominator, dense, 20.0, 1.0, 30, 10000)
        paths = k2.shortest_path(lattices, use_double_scores=True)
        return [paths[i].labels for i in range(len(segments))]


def _bigram(transcripts: list[list[int]], num_tokens: int) -> Any:
    """State i follows token i. Each count gets one more, so that any transcript has a path."""
    counts = Counter(pair for ids in transcripts for pair in itertools.pairwise([0, *ids, -1]))
    labels, lines = [*range(1, num_tokens), -1], []
    for state in range(num_tokens):
        total = sum(counts[state, label] + 1 for label in labels)
        for label in labels:
            score = math.log((counts[state, label] + 1) / total)
            lines.append(f"{state} {label if label > 0 else num_tokens} {label} {score}")
    return k2.arc_sort(k2.Fsa.from_str("\n".join([*lines, str(num_tokens)])))
