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

# A hotword earns its weight for each unit up to this. So a short one is not heard everywhere.
_MOST_UNITS = 5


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
    if lost and not spelled:
        raise ValueError(f"the graph would have no words; {speller.fault(lost[0])}")
    if lost:
        notify(f"the graph leaves out {len(lost)} of the words; first, {speller.fault(lost[0])}")
    return spelled


def _case_of(words: Iterable[str]) -> Callable[[str], str]:
    """Writes other words as these are written, if all are in one case."""
    text = "".join(itertools.filterfalse(MARKER.fullmatch, words))
    return str.lower if text.islower() else str.upper if text.isupper() else str


def _phrase_table(phrases: dict[tuple[int, ...], float], loan: float) -> Array:
    """Aho and Corasick's automaton, whose failures are backoffs. A phrase earns its bonus.

    The start of one is lent some of that, so that the beam keeps it, and pays back if it fails.
    """
    prefixes = {phrase[:n] for phrase in phrases for n in range(1, len(phrase) + 1)}
    orders = []
    for n, group in itertools.groupby(sorted(prefixes, key=len), key=len):
        rows = list(group)
        own = [phrases.get(row, 0.0) for row in rows]
        # With a backoff weight, every row is a history.
        orders.append(Order(np.array(rows).reshape(-1, n), np.array(own), np.ones(len(rows))))
    table = tabulate(orders, 0.0)
    grams, parents = table[:-1], np.append(0, parents_of(table))
    loans, earned = (np.diff(table["first"]) > 0) * loan, grams["score"].astype(np.float64)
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
        hotwords: Sequence[tuple[str, float]],
        lm_scale: float,
        is_open: bool,
    ) -> None:
        self.words, self.recase = list(model.words), _case_of(model.words)
        self._speller, self._model = speller, model
        self._spelled = spell_words(model.words, self._units, speller)
        self._hot_ids: dict[int, int] = {}
        self._bonuses: dict[int, float] = {}  # the most that each hotword earns
        self.loan = 0.0  # the most that one word can earn
        phrases = _phrase_table(self._add_hotwords(hotwords), self.loan)
        if not self._spelled and not is_open:
            raise ValueError("the graph would have no words")
        self.has_hotwords = bool(self._bonuses)

        # <unk> stands for all other words together. To be one of them, each of its letters must be
        # drawn from the alphabet, and then its end. That is for known words to win by. Where they
        # are few it would only make the search drop letters, so the alphabet counts as smaller.
        alphabet = "".join(tokens.letters.alphabet) or " "
        choices = min(len(alphabet) + 1, math.sqrt(len(model.words)) or 1)
        letter_score = -lm_scale * math.log(choices) * (model.unknown >= 0)
        unit_score = letter_score * len(alphabet) / len(alphabet.encode())
        self.refund = lm_scale * model.refund
        self._unit_score, self._end_score = unit_score, letter_score + self.refund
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
        speller, forms = self._speller, [word]
        if isinstance(speller, Letters) and self.recase is not str:
            forms = speller.forms(word)
        return [units for form in forms for units in speller.units(form)]

    def _add_hotwords(self, lines: Sequence[tuple[str, float]]) -> dict[tuple[int, ...], float]:
        """Adds the words that are new, and returns each phrase's bonus, in ids of their own."""
        speller, phrases, lost = self._speller, {}, []
        hot: dict[str, tuple[int, str]] = {}
        for line, weight in lines:
            words = plain_words(self.recase(line), speller)
            if not words or not all(map(self._units, words)):
                lost.append(line)
                continue
            ids = [hot.setdefault(speller.cased(word), (len(hot), word))[0] for word in words]
            bonuses = [weight * min(len(self._units(word)[0]), _MOST_UNITS) for word in words]
            phrases[tuple(ids)], self.loan = sum(bonuses), max(self.loan, weight * _MOST_UNITS)
            for i, bonus in zip(ids, bonuses, strict=True):
                self._bonuses[i] = max(self._bonuses.get(i, 0.0), bonus)
        if lost:
            notify(f"{len(lost)} of the hotwords cannot be spelled; first, {lost[0]!r}")

        keys = {i: speller.cased(self.words[i]) for i, _ in self._spelled} if hot else {}
        self._hot_ids = {i: hot[key][0] for i, key in keys.items() if key in hot}
        known = set(self._hot_ids.values())
        for key, (hot_id, word) in hot.items():
            if hot_id not in known:
                self._hot_ids[len(self.words)] = hot_id
                self._spelled += [(len(self.words), units) for units in self._units(word)]
                # With no vocabulary, the words around it are in the tokens' case.
                self.words.append(word if self._model.words else key)
        return phrases

    def _lay_out(self, lm_scale: float, is_open: bool) -> tuple[Array, Array]:
        tree = grow_tree([spelling for _, spelling in self._spelled])
        entries, size = np.zeros(len(self._spelled), ENTRY), len(tree.units)
        entries["word"] = [i for i, _ in self._spelled]
        is_new = entries["word"] >= len(self._model.words)
        entries["gram"] = np.where(is_new, self._model.unknown, entries["word"])
        entries["hot"] = [self._hot_ids.get(i, -1) for i, _ in self._spelled]

        # A node's look-ahead is its best word's unigram score, with a share of that word's bonus.
        lengths, model = np.diff(tree.splits), self._model
        alone = lm_scale * model.scores_alone(entries["gram"])
        shares = np.array([*self._bonuses.values(), 0.0])[entries["hot"]] / lengths
        values = np.repeat(alone, lengths) + np.repeat(shares, lengths) * tree.depths[tree.paths]
        lookaheads = tree.best_below(values)
        spelled = self._unit_score * tree.depths + self._end_score
        unknown = lm_scale * model.scores_alone(np.array([model.unknown]))[0]
        if is_open and self._speller.is_spaced:
            lookaheads[1:] = np.maximum(lookaheads, unknown + spelled)[1:]

        nodes, counts = np.zeros(size + 2, NODE), np.bincount(tree.ends, minlength=size + 1)
        nodes["child"], nodes["entry"] = np.append(tree.children, size), splits_of(counts)
        nodes["unit"][:size], nodes["spelled"][:size] = tree.units, spelled
        np.bitwise_or.at(nodes["bits"], tree.parents[1:], bits_of(tree.units[1:]))
        nodes["outlook"][: size + 1] = np.append(lookaheads, unknown)
        nodes["can_end"][: size + 1] = (counts > 0) | (is_open and self._speller.is_spaced)
        nodes["can_end"][[0, size]] = 1
        return nodes, entries[np.argsort(tree.ends, kind="stable")]
