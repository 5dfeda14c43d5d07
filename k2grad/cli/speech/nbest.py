"""The best distinct word sequences of a lattice, exactly and in order."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import k2grad
from k2grad.runtime.arrays import ranges_of

k2 = k2grad.get_backend()


class Sequence(NamedTuple):
    labels: tuple[int, ...]
    score: float
    lm_score: float  # the part of the score that is in the lattice's lm_scores


def word_sequences(lattice: Any) -> Iterator[Sequence]:
    """A* over word prefixes. k2's Nbest draws paths instead, and can miss some of the best."""
    words = k2.invert(lattice)
    del words.aux_labels
    words = k2.connect(k2.remove_epsilon(words))
    splits = words.arcs.shape().row_splits(2).numpy()
    dests, labels = words.arcs.values()[:, 1:3].numpy().T
    gains = np.column_stack([words.scores.double().numpy(), words.lm_scores.double().numpy()])
    onward = k2grad.get_backward_scores(words, True, log_semiring=False).numpy()

    # An entry is a prefix, with the states that it reaches and its two scores at each. It is
    # ranked by its best completion, rounded so that ties go by the words and not by noise.
    queue: list[Any] = [(0.0, (), np.zeros(1, int), np.zeros((1, 2)))]
    while queue:
        _, prefix, states, totals = heapq.heappop(queue)
        if prefix[-1:] == (-1,):
            yield Sequence(prefix[:-1], *totals[0].tolist())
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
