"""The best distinct word sequences of a lattice, exactly and in order."""

import heapq
from collections.abc import Iterator

import numpy as np

from k2grad.autograd.scores import get_backward_scores
from k2grad.runtime.arrays import Array, ranges_of
from k2grad.runtime.k2_types import Fsa
from k2grad.selection import get_backend


def word_sequences(lattice: Fsa) -> Iterator[tuple[tuple[int, ...], float, float]]:
    """Each with its score and its LM score, by A* over word prefixes.

    k2's Nbest draws paths instead, and can miss some of the best.
    """
    k2 = get_backend()
    words = k2.invert(lattice)
    del words.aux_labels
    words = k2.connect(k2.remove_epsilon(words))
    splits = words.arcs.shape().row_splits(2).numpy()
    dests, labels = words.arcs.values()[:, 1:3].numpy().T
    gains = np.column_stack([words.scores.double().numpy(), words.lm_scores.double().numpy()])
    onward = get_backward_scores(words, True, log_semiring=False).numpy()

    # An entry is a prefix, with the states that it reaches and its two scores at each. It is
    # ranked by its best completion, rounded so that ties go by the words and not by noise.
    queue: list[tuple[float, tuple[int, ...], Array, Array]]
    queue = [(0.0, (), np.zeros(1, int), np.zeros((1, 2)))]
    while queue:
        _, prefix, states, totals = heapq.heappop(queue)
        if prefix[-1:] == (-1,):
            yield prefix[:-1], float(totals[0, 0]), float(totals[0, 1])
            continue
        sizes = splits[states + 1] - splits[states]
        arcs = ranges_of(sizes, splits[states])
        totals = np.repeat(totals, sizes, axis=0) + gains[arcs]
        order = np.argsort(-totals[:, 0], kind="stable")
        arcs, totals = arcs[order], totals[order]
        for label in np.unique(labels[arcs]).tolist():
            own = np.flatnonzero(labels[arcs] == label)
            states, firsts = np.unique(dests[arcs[own]], return_index=True)
            best = totals[own[firsts]]
            rank = -round(float((best[:, 0] + onward[states]).max()), 4)
            heapq.heappush(queue, (rank, (*prefix, label), states, best))
