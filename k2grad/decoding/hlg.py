"""The decoder's words and model as one graph, for k2, laid out directly and with no epsilons.

Each history has a copy of the tree above the words that it has n-grams for. As in k2's recipes,
backing off is one more path, which is open even to a word that has its own n-gram.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.decoding.arpa import LanguageModel
from k2grad.decoding.results import notify
from k2grad.decoding.spelling import Speller
from k2grad.decoding.vocabulary import spell_words
from k2grad.ops.beam.ngrams import follow_each, parents_of
from k2grad.ops.beam.tree import grow_tree
from k2grad.runtime.arrays import Array, ranges_of

MOST_ARCS = 50_000_000
_MOST_PAIRED = 32  # a state with more tokens into it gets no arc for each pair of tokens


class Arcs(NamedTuple):
    """State 0 is the start. A word is its id plus 1, and 0 is none."""

    sources: Array
    dests: Array
    labels: Array
    words: Array
    scores: Array


def _joined(parts: Sequence[Sequence[Array | float]]) -> Arcs:
    columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    kinds = zip(columns, [np.int32] * 4 + [np.float32], strict=True)
    return Arcs(*(np.concatenate(x, dtype=kind, casting="unsafe") for x, kind in kinds))


def _check_size(arcs: int) -> None:
    if arcs > MOST_ARCS:
        raise ValueError(
            f"the graph would have over {MOST_ARCS:,} arcs, which is the limit for saving one; "
            "prune the model, or decode without --save-hlg, which needs no graph"
        )


def _ranges(starts: Array, ends: Array) -> tuple[Array, Array]:
    """For every index in each range: which range, and the index."""
    sizes = ends - starts
    _check_size(int(sizes.sum(dtype=np.int64)))
    return np.repeat(np.arange(len(sizes)), sizes), ranges_of(sizes, starts)


def _distinct(keys: Array) -> Array:
    keys = np.sort(keys)  # np.unique would hash first, which takes longer
    distinct: Array = keys[np.diff(keys, prepend=-1) != 0]
    return distinct


def _warn_of_better_backoffs(grams: Array) -> None:
    parents = parents_of(grams)
    longer, parents = grams[1:-1][parents > 0], grams[parents[parents > 0]]
    backed_off = parents["backoff"] + follow_each(grams, parents["shorter"], longer["word"])[0]
    if count := np.count_nonzero(backed_off > longer["score"] + 0.01):
        notify(
            f"a saved graph can back off past an n-gram, which raises the scores of {count} of "
            "this model's; --rescore with the same model gives its own"
        )


def _with_backoffs(grams: Array, histories: Array) -> tuple[Array, ...]:
    """Each history and each that it backs off to: which was given, the history, and the weight."""
    parts: list[tuple[Array, ...]]
    parts = [(np.arange(len(histories)), histories.astype(np.int64), np.zeros(len(histories)))]
    while parts[-1][1].any():
        given, rows, weights = (column[parts[-1][1] > 0] for column in parts[-1])
        parts.append((given, grams["shorter"][rows], weights + grams["backoff"][rows]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _spelled_model(model: LanguageModel, speller: Speller) -> tuple[Arcs, Array]:
    """LG, from tokens to words, and the score of ending in each state."""
    if not (spelled := spell_words(model.words, speller.spellings, speller)):
        raise ValueError("the graph would have no words")
    ids, grams = np.array([i for i, _ in spelled]), model.grams
    tree = grow_tree([tokens for _, tokens in spelled])
    # Each word's unigram score is taken early, and put right at its end, so that beams prune well.
    early = tree.best_below(np.repeat(model.scores_alone(ids), np.diff(tree.splits)))
    # A state's key is history * width + node. One more node waits for the separator.
    width, word_end = np.int64(len(tree.units) + 1), len(tree.units) * speller.needs_pause
    firsts = np.searchsorted(ids, np.arange(len(model.words) + 1))
    rows, spellings = _ranges(firsts[grams["word"][1:-1]], firsts[grams["word"][1:-1] + 1])
    ends, said = tree.ends[spellings], grams[rows + 1]
    closing = parents_of(grams)[rows] * width + tree.parents[ends]
    roots = _distinct(np.append(0, grams["after"][:-1])) * width
    levels, found = [closing], len(closing)
    while len(inner := _distinct(levels[-1][levels[-1] % width > 0])):
        levels[-1:] = inner, inner - inner % width + tree.parents[inner % width]
        _check_size(found := found + len(inner))
    keys = _distinct(np.concatenate([roots, roots + word_end, *levels]))
    histories, nodes = np.divmod(keys, width)

    def states(wanted: Array) -> Array:
        return np.searchsorted(keys, wanted) + 1  # 0 is the start

    inner = np.flatnonzero((nodes > 0) & (nodes != word_end))
    own, parents = nodes[inner], tree.parents[nodes[inner]]
    sources = states(keys[inner] - own + parents)
    parts: list[Sequence[Array | float]]
    parts = [(sources, inner + 1, tree.units[own], 0, early[own] - early[parents])]
    scores = said["score"] - early[tree.parents[ends]]
    words = states(closing), tree.units[ends], said["word"] + 1
    if speller.needs_pause:
        parts.append((words[0], states(said["after"] * width + word_end), *words[1:], scores))
        i, after, weights = _with_backoffs(grams, roots // width)
        waiting = states(roots + word_end)[i]
        parts.append((waiting, states(after * width), *speller.pauses, 0, weights))
    else:
        i, after, weights = _with_backoffs(grams, said["after"])
        source, *outputs = (column[i] for column in words)
        parts.append((source, states(after * width), *outputs, scores[i] + weights))
    parts += [(states(roots), states(roots), token, 0, 0.0) for token in speller.pauses]

    graph = _joined(parts)
    parts = [graph]
    for _, history, weight in zip(*_with_backoffs(grams, np.array([model.start])), strict=True):
        arcs = Arcs(*(column[graph.sources == states(history * width)] for column in graph))
        parts.append((0, *arcs[1:-1], arcs.scores + weight))
    finals = np.full(len(keys) + 1, -np.inf)
    between = np.flatnonzero(np.append(True, (nodes == 0) | (nodes == word_end)))
    last_words = np.append(model.start, histories)[between]
    finals[between] = follow_each(grams, last_words, np.array(model.end))[0]
    return _joined(parts), finals


def _with_topology(graph: Arcs, finals: Array, width: int) -> Arcs:
    """CTC's: a state rests on blanks, or holds a token that it came by and may not take it again.

    Where many tokens lead into one state, they go in groups. A token's own state has arcs only
    within its group. For the others, its last frame leads to a state that the group shares.
    """
    width64, rests = np.int64(width), np.arange(len(finals))
    exits = graph.sources * width64 + graph.labels
    order = np.argsort(exits)
    graph, exits = Arcs(*(column[order] for column in graph)), exits[order]
    pairs, targets = np.unique(graph.dests * width64 + graph.labels, return_inverse=True)
    states, tokens = np.divmod(pairs, width)
    counts = np.bincount(states)[states]
    group_sizes = np.where(counts > _MOST_PAIRED, np.sqrt(counts).astype(int), counts)
    ranks = np.arange(len(pairs)) - np.searchsorted(states, states)
    leads = np.flatnonzero(ranks % group_sizes == 0)
    groups = np.cumsum(ranks % group_sizes == 0) - 1

    # The arcs of each state, and within those, of each group.
    splits = np.searchsorted(graph.sources, np.arange(len(rests) + 1))
    firsts, lasts = splits[states[leads]], splits[states[leads] + 1]
    lows = np.where(ranks[leads] == 0, firsts, np.searchsorted(exits, pairs[leads]))
    highs = np.where(np.append(ranks[leads][1:], 0) == 0, lasts, np.append(lows[1:], 0))
    is_shared = counts[leads] > _MOST_PAIRED
    holds = len(rests) + np.arange(len(pairs))
    shared = np.where(is_shared, holds[-1] + np.cumsum(is_shared), -1)
    spans = [
        (rests, splits[:-1], splits[1:]),
        (holds, lows[groups], np.searchsorted(exits, pairs)),
        (holds, np.searchsorted(exits, pairs, "right"), highs[groups]),
        (shared, firsts, lows),
        (shared, highs, lasts),
    ]
    sources, starts, ends = (np.concatenate(column) for column in zip(*spans, strict=True))
    owners, arcs = _ranges(starts, ends)
    onward = sources[owners], holds[targets[arcs]], *(column[arcs] for column in graph[2:])
    moves = _joined([onward, (holds, holds, tokens, 0, 0.0)])
    del owners, arcs, onward
    twins = shared[groups][moves.dests - len(rests)]
    _check_size(len(twins) + int(np.count_nonzero(twins >= 0)))
    ending = np.append(finals, finals[states])
    last, ends = max(holds[-1], shared.max()) + 1, np.flatnonzero(ending > -np.inf)
    to_shared = [column[twins >= 0] for column in moves._replace(dests=twins)]
    blanks = np.append(rests, holds), np.append(rests, states), 0, 0, 0.0
    return _joined([moves, to_shared, blanks, (ends, last, -1, -1, ending[ends])])


def compile_hlg(model: LanguageModel, speller: Speller, blank: int) -> Arcs:
    """Sorted by source. As k2 wants, label 0 is the blank, which trades places with token 0."""
    _warn_of_better_backoffs(model.grams)
    graph, finals = _spelled_model(model, speller)
    graph.labels[graph.labels == 0] = blank
    graph = _with_topology(graph, finals, len(speller.pieces))
    order = np.argsort(graph.sources, kind="stable")
    return Arcs(*(column[order] for column in graph))
