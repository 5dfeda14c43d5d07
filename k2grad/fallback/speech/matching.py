"""k2.get_best_matching_stats: a word's score, estimated from words with the same left context."""

import itertools

import numpy as np
import torch
from torch import Tensor

from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.runtime.arrays import Array, ranges_of
from k2grad.runtime.checks import as_int, check_tensor


class _Histories:
    """The history of an index is its token, and then each one before. Doubling sorts them."""

    def __init__(self, tokens: Array) -> None:
        # levels[k][i + 1] ranks the first 2 ** k tokens of history i. Entry 0 is the empty history.
        ranks = np.r_[0, np.unique(tokens, return_inverse=True)[1] + 1]
        self._levels, indices = [ranks], np.arange(len(ranks))
        while ranks.max() < len(tokens):
            earlier = ranks[np.maximum(indices - 2 ** (len(self._levels) - 1), 0)]
            ranks = np.unique(ranks * len(ranks) + earlier, return_inverse=True)[1]
            self._levels.append(ranks)
        self.order = ranks[1:].argsort()

    def shared(self, first: Array, second: Array) -> Array:
        """How many tokens two histories share, by their indices in `order`. Outside it, none."""
        indices = np.r_[0, self.order + 1, 0]
        a, b, length = indices[first + 1], indices[second + 1], np.zeros(len(first), np.int64)
        for level, ranks in reversed(list(enumerate(self._levels))):
            step = (ranks[a] == ranks[b]) * (a > 0) * 2**level
            a, b, length = np.maximum(a - step, 0), np.maximum(b - step, 0), length + step
        return length


def _reach(shared_with_next: Array, length: Array) -> Array:
    """For each sorted history, how many of the following ones share `length` tokens with it."""
    minima, size = [shared_with_next], len(length)
    while (span := 2 ** (len(minima) - 1)) < size:
        minima.append(np.minimum(minima[-1], np.r_[minima[-1][span:], [-1] * span]))
    ends = np.arange(size)
    for level, least in reversed(list(enumerate(minima))):
        ends += (least[ends] >= length) * 2**level
    reach: Array = ends - np.arange(size)
    return reach


def _stats(tokens: Array, scores: Array, counts: Array, eos: int) -> tuple[Array, ...]:
    """The mean, the variance, the keys and the matched length for each word of one collection."""
    histories = _Histories(np.r_[eos, tokens])
    scores, counts = (np.r_[0, each][histories.order] for each in (scores, counts))
    indices, keys = np.arange(len(counts)), np.r_[-1, np.flatnonzero(counts), len(counts)]
    # A key matches any other word, since it is counted itself. A query must match a key.
    following = keys[keys.searchsorted(indices)]
    before = np.where(counts > 0, indices - 1, keys[keys.searchsorted(indices) - 1])
    after = np.where(counts > 0, indices + 1, following)
    length = np.maximum(histories.shared(before, indices), histories.shared(indices, after))
    adjacent = histories.shared(indices[:-1], indices[1:])
    first = indices - _reach(np.r_[adjacent[::-1], -1], length[::-1])[::-1]
    end = indices + _reach(np.r_[adjacent, -1], length) + 1

    totals = np.cumsum(np.pad([counts, counts * scores, counts * scores**2], [(0, 0), (1, 0)]), 1)
    number, total, squares = totals[:, end] - totals[:, first]
    mean = total / np.maximum(number, 1)
    variance = np.maximum(squares / np.maximum(number, 1) - mean**2, 0) * (number > 1)
    words = histories.order.argsort()[1:]
    return mean[words], variance[words], (number * (length > 0))[words], length[words]


def get_best_matching_stats(
    tokens: RaggedTensor,
    scores: Tensor,
    counts: Tensor,
    eos: int,
    min_token: int,
    max_token: int,
    max_order: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Estimate each word's score from the scored words that share its longest left context.

    Words with known scores are *keys*, and the others are *queries*. It serves to guess a language
    model's scores for an n-best list of which only some paths were scored. It has no gradient.

    Args:
        tokens: `[sentence][word]`, or `[collection][sentence][word]`. Words match within their
            collection. Each sentence should end with `eos`.
        scores: (words,): the score of each key.
        counts: (words,): 1 for a key, and 0 for a query.
        eos: The token that ends a sentence.
        min_token: No token is lower.
        max_token: No token is higher.
        max_order: The highest n-gram order to report.

    Returns:
        Four tensors (words,): the mean and the variance of the best matching keys' scores, in
            float32, and their number and the order of the match, in int32. A match back to the
            start of the sentence has order `max_order`. With no match, the number and the order
            are 0, and the mean and the variance are those of all keys.

    Raises:
        ValueError: If the shapes do not fit, a token is out of range, or a count is not 0 or 1.
    """
    if not isinstance(tokens, RaggedTensor) or tokens.num_axes > 3:
        raise ValueError("tokens must be a RaggedTensor with 2 or 3 axes")
    for name, tensor in (("scores", scores), ("counts", counts)):
        check_tensor(name, tensor)
        if tensor.shape != (tokens.numel(),):
            shape = tuple(tensor.shape)
            raise ValueError(f"{name} must have shape ({tokens.numel()},), but has {shape}")
    words, weights = tokens.values.cpu().long().numpy(), counts.cpu().double().numpy()
    for token in (words.min(initial=eos), words.max(initial=eos)):
        if not min_token <= token <= max_token:
            raise ValueError(f"token {token} is outside the range {min_token} to {max_token}")
    if not np.isin(weights, (0, 1)).all():
        raise ValueError("counts must be 1 for a key and 0 for a query")
    values = np.where(weights > 0, scores.detach().cpu().double().numpy(), 0)
    if not np.isfinite(values).all():
        raise ValueError(f"key {np.isfinite(values).argmin()} has a score that is not finite")

    *outer, splits = (tokens.shape.row_splits(i).cpu().numpy() for i in range(1, tokens.num_axes))
    found = np.zeros((4, len(words)))
    for begin, end in itertools.pairwise(splits[outer[0]] if outer else (0, len(words))):
        found[:, begin:end] = _stats(words[begin:end], values[begin:end], weights[begin:end], eos)
    so_far = ranges_of(np.diff(splits), 1)
    highest = as_int("max_order", max_order)
    found[3] = np.where(found[3] >= so_far, highest, np.minimum(found[3], highest))
    mean, variance, number, order = torch.from_numpy(found).to(tokens.device)
    return mean.float(), variance.float(), number.int(), order.int()
