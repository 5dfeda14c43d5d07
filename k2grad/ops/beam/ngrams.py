"""Tables of n-grams with backoff, which score a word after any history.

Row 0 is the empty history, and holds the score of a word that the table lacks. The other rows are
the n-grams, shortest first, and then one that only ends the last row's children. A history is the
row of its longest suffix that matters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.ops.beam.layout import uint64
from k2grad.runtime.arrays import Array, splits_of
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64, is_set
from k2grad.runtime.numba.threads import run_one, stoppably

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
    """The key's index in a sorted range, or -1."""
    size = end - low
    if 0 <= key < size and keys[uint64(low + key)] == key:  # as among the unigrams
        return low + key
    while size > 1:  # with no branch to mispredict
        half = size >> 1
        low += half & ((keys[uint64(low + half)] - key - 1) >> 63)
        size -= half
    return low if size and keys[uint64(low)] == key else -1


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


@borrowing_kernel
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


@borrowing_kernel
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
    run_one(stoppably, _follow_each, grams, after, each, scores, work=20 * len(after))
    return scores, after


def parents_of(grams: Array) -> Array:
    """The row that each n-gram adds its last word to. Entry i is for row i + 1."""
    return np.repeat(np.arange(len(grams) - 1), np.diff(grams["first"]))


@borrowing_kernel
def _rank_children(
    parents: Array, words: Array, starts: Array, by_word: Array, children: Array, ranks: Array
) -> None:
    """Ranks each word among its parent's distinct ones, by a counting sort.

    `starts` are those of each word in that sort. `children` has each parent's count and last word.
    """
    for i in range(len(words)):
        word = uint64(words[i])
        by_word[uint64(starts[word])] = i
        starts[word] += 1
    word = 0
    for at in range(len(words)):
        while at >= starts[word]:
            word += 1
        i = uint64(by_word[at])
        parent = uint64(parents[i])
        children[parent, 0] += children[parent, 0] == 0 or children[parent, 1] != word
        children[parent, 1], ranks[i] = word, children[parent, 0] - 1


@borrowing_kernel
def _fill(
    grams: Array, parents: Array, words: Array, rows: Array, scores: Array, backoffs: Array
) -> None:
    """Turns ranks into rows. The n-grams that have scores come first, and then the prefixes."""
    for i in range(len(words)):
        rows[i] += grams[uint64(parents[i])].first
    for i in range(len(words)):
        gram = grams[uint64(rows[i])]
        gram.word = words[i]
        if i < len(scores):
            gram.backoff = backoffs[i]
            if not gram.score > scores[i]:  # of repeats, the best counts
                gram.score = scores[i]


def tabulate(orders: Sequence[Order], absent: float) -> Array:
    """`orders[i]` has i + 1 words. A prefix that pruning removed gets its backed-off score."""
    grams, begin, end = np.zeros(2, GRAM), 0, 1  # the last level's rows are from `begin` to `end`
    parents = np.zeros(sum(len(order.words) for order in orders), np.int32)
    for n, order in enumerate(orders):
        words = np.concatenate([each.words[:, n] for each in orders[n:]], dtype=np.int32)
        rows, children = np.empty_like(words), np.zeros((end, 2), np.int32)
        starts = splits_of(np.bincount(words))
        _rank_children(parents, words, starts, np.empty_like(words), children, rows)
        firsts = end + splits_of(children[begin:, 0])
        grams.resize(firsts[-1] + 1, refcheck=False)
        grams["first"][begin:end], grams["score"][end:-1] = firsts[:-1], np.nan
        _fill(grams, parents, words, rows, *(np.asarray(x, np.float32) for x in order[1:]))
        parents, begin, end = rows[len(order.words) :], end, firsts[-1]
    grams["first"][begin:], grams["score"][0] = end, absent
    run_one(stoppably, _link, grams, work=20 * len(grams))
    return grams
