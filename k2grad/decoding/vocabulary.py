"""Joins a language model, spellings and hotwords into what the search walks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from k2grad.decoding.arpa import LanguageModel
from k2grad.decoding.results import notify
from k2grad.decoding.spelling import MARKER, Letters, Speller
from k2grad.decoding.tokens import Tokens
from k2grad.decoding.writing import plain_words
from k2grad.ops.beam.layout import ENTRY, NODE, PIECE, Network, bits_of
from k2grad.ops.beam.ngrams import Order, parents_of, tabulate
from k2grad.ops.beam.tree import grow_tree
from k2grad.runtime.arrays import Array, splits_of

# For each word of a phrase. A short word gets less, or it would be heard everywhere.
HOT_BONUS, _UNITS_FOR_FULL_BONUS = 10.0, 5


def spell_words(
    words: Sequence[str], spell: Callable[[str], Sequence[Sequence[int]]], speller: Speller
) -> list[tuple[int, Sequence[int]]]:
    """Each spelling with its word's id. Words that have none are left out, with a warning."""
    spelled: list[tuple[int, Sequence[int]]] = []
    lost = []
    for i, word in enumerate(words):
        if not MARKER.fullmatch(word):
            spellings = spell(word)
            spelled += [(i, spelling) for spelling in spellings]
            lost += [] if spellings else [word]
    if lost:
        cause = f"the tokens cannot be joined into {lost[0]!r}"
        try:
            speller.spellings(lost[0])
        except ValueError as error:
            cause = str(error)
        if not spelled:
            raise ValueError(f"the graph would have no words; {cause}")
        notify(f"the graph leaves out {len(lost)} of the words; first, {cause}")
    return spelled


def distinct_words(words: Iterable[str], speller: Speller) -> list[str]:
    """Of words that differ only in a case that the tokens lack, the first. A lexicon tells more."""
    firsts: dict[str, str] = {}
    for word in words:
        firsts.setdefault(speller.cased(word) if isinstance(speller, Letters) else word, word)
    return list(firsts.values())


def _case_of(words: Iterable[str]) -> Callable[[str], str]:
    """Writes other words as these are written, if all are in one case."""
    text = "".join(itertools.filterfalse(MARKER.fullmatch, words))
    return str.lower if text.islower() else str.upper if text.isupper() else str


def _phrase_table(phrases: Sequence[tuple[int, ...]], bonuses: Sequence[float]) -> Array:
    """Aho and Corasick's automaton, whose failures are backoffs. A phrase earns its words' bonus.

    The start of one is lent some of that, so that the beam keeps it, and pays back if it fails.
    """
    prefixes = {phrase[:n] for phrase in phrases for n in range(1, len(phrase) + 1)}
    whole, orders = set(phrases), []
    for n, group in itertools.groupby(sorted(prefixes, key=len), key=len):
        rows = list(group)
        own = [sum(bonuses[word] for word in row) * (row in whole) for row in rows]
        # With a backoff weight, every row is a history.
        orders.append(Order(np.array(rows).reshape(-1, n), np.array(own), np.ones(len(rows))))
    table = tabulate(orders, 0.0)
    grams, parents = table[:-1], np.append(0, parents_of(table))
    loans, earned = (np.diff(table["first"]) > 0) * HOT_BONUS, grams["score"].astype(np.float64)
    loans[0] = 0.0
    for row, shorter in enumerate(grams["shorter"].tolist()):
        earned[row] += earned[shorter]
    grams["score"] = earned + loans - loans[parents]
    grams["backoff"] = loans[grams["shorter"]] - loans
    return table


class Vocabulary:
    """The words that can be heard, by id, with their network."""

    def __init__(
        self,
        model: LanguageModel,
        speller: Speller,
        tokens: Tokens,
        hotwords: Sequence[str],
        lm_scale: float,
        is_open: bool,
    ) -> None:
        self.words, self.recase = list(model.words), _case_of(model.words)
        self._speller, self._model, self._grams = speller, model, list(range(len(model.words)))
        self._spelled = spell_words(model.words, self._units, speller)
        self._hot_ids: dict[int, int] = {}
        self._bonuses: list[float] = []
        phrases = _phrase_table(self._add_hotwords(hotwords), self._bonuses)
        if not self._spelled and not is_open:
            raise ValueError("the graph would have no words")
        self.has_hotwords = bool(self._bonuses)

        # <unk> stands for all other words together. To be one of them, each of its letters must be
        # drawn from the alphabet, and then its end.
        alphabet = "".join(tokens.letters.alphabet) or " "
        letter_score = -lm_scale * math.log(len(alphabet) + 1) * (model.unknown >= 0)
        unit_score = letter_score * len(alphabet) / len(alphabet.encode())
        self._unit_score, self._end_score = unit_score, letter_score
        nodes, entries = self._lay_out(lm_scale, is_open)
        roles, texts = zip(*speller.pieces, strict=True)
        pieces, splits = np.zeros(len(roles), PIECE), splits_of([len(text) for text in texts])
        pieces["first"], pieces["end"] = splits[:-1], splits[1:]
        units = np.fromiter(itertools.chain.from_iterable(texts), np.int32)
        firsts = np.where(np.diff(splits), bits_of(np.append(units, 0)[splits[:-1]]), -1)
        pieces["bits"] = firsts & np.array(roles, np.int64)
        self.network = Network(
            *(pieces, units, nodes, entries, model.grams, phrases),
            *(tokens.blank, model.start, model.end, model.unknown, is_open, speller.is_spaced),
            *(float(lm_scale), float(unit_score)),
        )

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(self.words)

    def spelling_score(self, word: str) -> float:
        spelled = self._unit_score * len(word.encode()) + self._end_score
        return 0.0 if word in self._known else spelled

    def _units(self, word: str) -> list[Sequence[int]]:
        """Where all words are in one case, that says nothing of how the model writes them."""
        speller = self._speller
        forms = (
            speller.forms(word)
            if isinstance(speller, Letters) and self.recase is not str
            else [word]
        )
        return [units for form in forms for units in speller.units(form)]

    def _add_hotwords(self, lines: Sequence[str]) -> list[tuple[int, ...]]:
        """Adds the words that are new, and returns the phrases in ids of their own."""
        speller, phrases, lost = self._speller, [], []
        hot: dict[str, tuple[int, str]] = {}
        for line in lines:
            words = plain_words(self.recase(line), speller)
            if not words or not all(map(self._units, words)):
                lost += [line] * bool(line.strip())
                continue
            for word in words:
                hot.setdefault(speller.cased(word), (len(hot), word))
            phrases.append(tuple(hot[speller.cased(word)][0] for word in words))
        if lost:
            notify(f"{len(lost)} of the hotwords cannot be spelled; first, {lost[0]!r}")

        keys = {i: speller.cased(self.words[i]) for i, _ in self._spelled} if hot else {}
        self._hot_ids = {i: hot[key][0] for i, key in keys.items() if key in hot}
        known = set(self._hot_ids.values())
        for key, (hot_id, word) in hot.items():
            spellings = self._units(word)
            self._bonuses.append(HOT_BONUS * min(len(spellings[0]) / _UNITS_FOR_FULL_BONUS, 1))
            if hot_id not in known:
                self._hot_ids[len(self.words)] = hot_id
                self._spelled += [(len(self.words), spelling) for spelling in spellings]
                # With no vocabulary, the words around it are in the tokens' case.
                self.words.append(word if self._model.words else key)
                self._grams.append(self._model.unknown)
        return phrases

    def _lay_out(self, lm_scale: float, is_open: bool) -> tuple[Array, Array]:
        tree = grow_tree([spelling for _, spelling in self._spelled])
        entries, size = np.zeros(len(self._spelled), ENTRY), len(tree.units)
        entries["word"] = [i for i, _ in self._spelled]
        entries["gram"] = [self._grams[i] for i, _ in self._spelled]
        entries["hot"] = [self._hot_ids.get(i, -1) for i, _ in self._spelled]

        # A node's outlook is its best word's unigram score, with a share of that word's bonus.
        lengths, model = np.diff(tree.splits), self._model
        alone = lm_scale * model.scores_alone(entries["gram"])
        shares = np.array([*self._bonuses, 0.0])[entries["hot"]] / lengths
        values = np.repeat(alone, lengths) + np.repeat(shares, lengths) * tree.depths[tree.paths]
        outlooks = tree.best_below(values)
        spelled = self._unit_score * tree.depths + self._end_score
        unknown = lm_scale * model.scores_alone(np.array([model.unknown]))[0]
        if is_open and self._speller.is_spaced:
            outlooks[1:] = np.maximum(outlooks, unknown + spelled)[1:]

        nodes, counts = np.zeros(size + 2, NODE), np.bincount(tree.ends, minlength=size + 1)
        nodes["child"], nodes["entry"] = np.append(tree.children, size), splits_of(counts)
        nodes["unit"][:size], nodes["spelled"][:size] = tree.units, spelled
        np.bitwise_or.at(nodes["bits"], tree.parents[1:], bits_of(tree.units[1:]))
        nodes["outlook"][: size + 1] = np.append(outlooks, unknown)
        nodes["can_end"][: size + 1] = (counts > 0) | (is_open and self._speller.is_spaced)
        nodes["can_end"][[0, size]] = 1
        return nodes, entries[np.argsort(tree.ends, kind="stable")]
