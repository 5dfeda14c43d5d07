"""Tables of n-grams with backoff, which score a word after any history.

Row 0 is the empty history, and holds the score of a word that the table lacks. The other rows are
the n-grams, shortest first, and then one that only ends the last row's children. A history is the
row of its longest suffix that matters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import inlined, int64, is_set, kernel
from k2grad.runtime.numba.threads import run_jobs, stoppably

GRAM = np.dtype(
    [
        ("word", np.int32),
        ("first", np.int32),  # of the rows that add one word to this, which are sorted by it
        ("after", np.int32),  # the history that this n-gram leaves
        ("shorter", np.int32),  # the history that it backs off to
        ("score", np.float32),
        ("backoff", np.float32),
    ]
)


class Order(NamedTuple):
    """The n-grams of one length."""

    words: Array  # (count, n), each 0 or more
    scores: Array
    backoffs: Array


@inlined
def find(keys: Array, low: int, end: int, key: int) -> int:
    """The key's place in a sorted range, or -1."""
    high = end
    if 0 <= key < end - low and keys[low + key] == key:  # as among the unigrams
        return low + key
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low if low < end and keys[low] == key else -1


@inlined
def follow(grams: Array, history: int, word: int) -> tuple[float, int]:
    """The word's score, and the next history. It backs off only where the n-gram is absent."""
    total, row = 0.0, int64(history)
    while True:
        found = find(grams["word"], int64(grams[row].first), int64(grams[row + 1].first), word)
        if found >= 0:
            return total + grams[found].score, int64(grams[found].after)
        if row == 0:
            return total + grams[0].score, row
        total += grams[row].backoff
        row = int64(grams[row].shorter)


@kernel
def _link(stop: Array, grams: Array) -> None:
    for parent in range(len(grams) - 1):
        if is_set(stop):
            return
        for row in range(grams[parent].first, grams[parent + 1].first):
            gram, score = grams[row], grams[0].score
            if parent:
                score, gram.shorter = follow(grams, int64(grams[parent].shorter), int64(gram.word))
            if np.isnan(gram.score):
                gram.score = grams[parent].backoff + score
            matters = gram.backoff != 0 or grams[row + 1].first > gram.first
            gram.after = row if matters else gram.shorter


@kernel
def _follow_each(stop: Array, grams: Array, histories: Array, words: Array, scores: Array) -> None:
    for i in range(len(words)):
        if is_set(stop):
            return
        scores[i], histories[i] = follow(grams, histories[i], words[i])


def follow_each(grams: Array, histories: Array, words: Array) -> tuple[Array, Array]:
    """(N,) histories and a word for each -> their scores, and the next histories."""
    after, scores = np.array(histories, np.int64), np.empty(len(histories))
    if len(after) and not 0 <= after.min() <= after.max() < len(grams) - 1:
        raise IndexError("a history is not a row of the table")
    each = np.array(np.broadcast_to(words, after.shape), np.int64)
    run_jobs(lambda _: stoppably(_follow_each, grams, after, each, scores), [0], 20 * len(after))
    return scores, after


def parents_of(grams: Array) -> Array:
    """The row that each n-gram adds its last word to. Entry i is for row i + 1."""
    return np.repeat(np.arange(len(grams) - 1), np.diff(grams["first"]))


def tabulate(orders: Sequence[Order], absent: float) -> Array:
    """`orders[i]` has i + 1 words. A prefix that pruning removed gets its backed-off score."""
    width = max((int(order.words.max(initial=0)) for order in orders), default=0) + 1
    rows = [np.zeros(len(order.words), np.int64) for order in orders]
    levels, child_counts, begin, end = [np.zeros(1, GRAM)], [], 0, 1
    for n, order in enumerate(orders):
        longer = zip(rows[n:], orders[n:], strict=True)
        keys = np.concatenate([row * width + each.words[:, n] for row, each in longer])
        keys, places = np.unique(keys, return_inverse=True)
        level, own = np.zeros(len(keys), GRAM), places[: len(order.words)]
        level["word"], level["score"] = keys % width, np.nan
        level["score"][own], level["backoff"][own] = order.scores, order.backoffs
        if np.count_nonzero(~np.isnan(level["score"])) < len(own):  # of repeats, the best counts
            np.fmax.at(level["score"], own, order.scores)
        levels.append(level)
        child_counts.append(np.bincount(keys // width - begin, minlength=end - begin))
        rows[n:] = np.split(places + end, np.cumsum([len(row) for row in rows[n:-1]], dtype=int))
        begin, end = end, end + len(keys)
    del rows
    grams = np.concatenate([*levels, np.zeros(1, GRAM)])
    grams["first"], grams["score"][0] = end, absent
    grams["first"][: begin + 1] = np.cumsum(np.concatenate([[1], *child_counts]))
    run_jobs(lambda _: stoppably(_link, grams), [0], 20 * len(grams))
    return grams
