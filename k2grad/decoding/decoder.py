"""Finds the words in log-probabilities, whole or as they come."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence

import numpy as np

from k2grad.decoding.arpa import LanguageModel, read_arpa
from k2grad.decoding.batches import Scores, check_positive, for_each_row, normalized, rows_of
from k2grad.decoding.lexicon import Lexicon, read_hotwords, read_word_list, speller_of
from k2grad.decoding.results import Hypothesis, Word, timed_words
from k2grad.decoding.spelling import Speller
from k2grad.decoding.tokens import Tokens
from k2grad.decoding.vocabulary import Vocabulary
from k2grad.ops.beam.layout import NO_WORD, STEP
from k2grad.ops.beam.search import Path, Search, join_steps
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import Integers, as_int
from k2grad.text import FilePath

MOST_HYPOTHESES = 10_000
_GREEDY_BEAM = 1e-3
_STEPS_AT_ONCE = 250  # settled steps wait until so many can be made into words


def language_model(
    speller: Speller, arpa: FilePath | None, words: FilePath | Iterable[str] | None
) -> LanguageModel:
    """With neither, that of the lexicon's words, or of none."""
    if arpa is not None and words is not None:
        raise ValueError("give arpa or words, not both")
    if arpa is not None:
        return read_arpa(arpa)
    if words is None:
        return LanguageModel.uniform(list(speller.words) if isinstance(speller, Lexicon) else [])
    listed = read_word_list(words) if isinstance(words, str | os.PathLike) else words
    # Of words that differ only in a case that the tokens lack, the first. A lexicon tells more.
    firsts: dict[str, str] = {}
    for word in listed:
        firsts.setdefault(word if isinstance(speller, Lexicon) else speller.cased(word), word)
    return LanguageModel.uniform(list(firsts.values()))


class Decoder:
    """(N, T, C) log-probabilities -> the words of each row, with times and confidences.

    With no vocabulary it gives the words of each frame's best token. Otherwise it is a beam search
    with CTC's exact topology, which allows every spelling of a word in the tokens.

    Args:
        tokens: The model's.
        arpa: An n-gram model's file, compressed or not.
        words: In its place, a list of words or a file of them. Any sequence is allowed, at no cost.
        lexicon: A file of `word token token ...` lines, for a model of phones. Alone, it is the
            list of words too.
        hotwords: Words and phrases to favour, or a file with one a line. They join the vocabulary.
        hotword_weight: A hotword's bonus for each letter, up to five a word. One that is written
            as `WORD :4.0` has its own.
        open_vocabulary: Whether other words can be spelled out, where `arpa` has `<unk>` and there
            is no lexicon. One costs that model's `<unk>`, and a little for each letter; both
            count for less in a model of few words.
        lm_scale: The weight of the language model.
        beam: How far below the best a hypothesis may fall, in natural logs.
        frame_shift: The seconds in a frame.

    Raises:
        ValueError: A file cannot be read or is over its limit, or the tokens can spell no word.

    Examples:
        >>> import torch
        >>> from k2grad.decoding import Decoder, Tokens
        >>> tokens = Tokens(["<blk>", "|", "N", "O"])
        >>> log_probs = 5 * torch.eye(4)[[2, 2, 3, 0, 3, 1, 3, 2]]
        >>> Decoder(tokens).decode([log_probs])[0].text
        'NOO ON'
        >>> Decoder(tokens, words=["no", "on"]).decode([log_probs])[0].text
        'no on'
    """

    def __init__(
        self,
        tokens: Tokens,
        *,
        arpa: FilePath | None = None,
        words: FilePath | Iterable[str] | None = None,
        lexicon: FilePath | None = None,
        hotwords: FilePath | Iterable[str] = (),
        hotword_weight: float = 2.0,
        open_vocabulary: bool = True,
        lm_scale: float = 0.5,
        beam: float = 20.0,
        frame_shift: float = 0.02,
    ) -> None:
        check_positive("beam", beam)
        check_positive("frame_shift", frame_shift)
        if not 0 <= lm_scale < math.inf:
            raise ValueError(f"lm_scale must be a finite number of 0 or more, not {lm_scale}")
        speller = speller_of(tokens, lexicon)
        phrases = read_hotwords(hotwords, hotword_weight)
        model = language_model(speller, arpa, words)
        is_free = arpa is None and words is None and lexicon is None
        has_unknown = arpa is not None and lexicon is None and model.unknown >= 0
        is_open = is_free or (has_unknown and bool(open_vocabulary))
        self._vocabulary = Vocabulary(model, speller, tokens, phrases, lm_scale, is_open)
        self._is_greedy = is_free and not self._vocabulary.has_hotwords
        # The start of a hotword is lent its bonus, which must not push the others out of the beam.
        self._beam = beam + self._vocabulary.loan
        self._tokens, self._frame_shift = tokens, frame_shift
        self._is_spoken = np.array([len(units) > 0 for _, units in speller.pieces])

    def decode(
        self, log_probs: Scores | Sequence[Scores], lengths: Integers | None = None
    ) -> list[Hypothesis]:
        """Decodes a batch, on as many threads as torch has.

        Args:
            log_probs: (N, T, C), or a list of N (T, C). Logits or probabilities will do.
            lengths: (N,): the frames of each row. By default, all.

        Returns:
            The best `Hypothesis` of each row.

        Raises:
            ValueError: A row has NaN, or has not as many columns as there are tokens.
        """
        return [found[0] for found in self.nbest(log_probs, 1, lengths)]

    def nbest(
        self, log_probs: Scores | Sequence[Scores], n: int, lengths: Integers | None = None
    ) -> list[list[Hypothesis]]:
        """The best distinct word sequences of each row of a batch.

        Args:
            log_probs: As for `decode`.
            n: How many, up to 10,000.
            lengths: As for `decode`.

        Returns:
            For each row, the best first. There are fewer than `n` if the beam holds fewer.

        Raises:
            ValueError: `n` is out of range, or as for `decode`.
        """
        if not 1 <= as_int("n", n) <= MOST_HYPOTHESES:
            raise ValueError(f"n must be from 1 to {MOST_HYPOTHESES}, not {n}")
        rows = rows_of(log_probs, lengths)

        def search(i: int) -> list[Hypothesis]:
            stream = Stream(self, int(n))
            stream._take(rows[i])
            return [stream._hypothesis(path) for path in stream._search.best()]

        return for_each_row(search, rows)

    def stream(self) -> "Stream":
        """Starts an utterance whose frames come in chunks. Any number may be open at once.

        Returns:
            A `Stream`.
        """
        return Stream(self, 1)

    def _words(self, steps: Array, closed: int) -> list[Word]:
        """From steps that start a word, and the word that is closed after them."""
        closes = steps["closed"] != NO_WORD
        closes[:1] = False  # that word came before
        ids = steps["closed"][closes].tolist() + [closed] * (closed != NO_WORD)
        owners, tokens, frames = np.cumsum(closes), steps["token"], steps["frame"]
        own = self._is_spoken[tokens] & (owners < len(ids))
        is_new = own.copy()
        is_new[1:] &= (np.diff(tokens) != 0) | (np.diff(frames) != 1)
        edges = np.searchsorted(owners[is_new], np.arange(len(ids) + 1)).tolist()
        said, vocabulary, texts = tokens[is_new].tolist(), self._vocabulary, []
        for i, (start, end) in zip(ids, itertools.pairwise(edges), strict=True):
            if i >= 0:
                texts.append(vocabulary.words[i])
            else:
                letters = b"".join(self._tokens.letters.texts[token] for token in said[start:end])
                texts.append(vocabulary.recase(letters.decode(errors="replace").lstrip(" ")))
        times = frames[own], steps["log_prob"][own], self._frame_shift
        words = timed_words(texts, owners[own], *times)
        if " " in "".join(texts):  # a token may hold the end of one word and the start of the next
            return [word._replace(text=part) for word in words for part in word.text.split()]
        return words


def rescore(
    first: list[Hypothesis], model: LanguageModel, lm_scale: float, decoder: Decoder | None
) -> list[Hypothesis]:
    """Puts a second language model's scores in the place of the first's, where it has any.

    A word that the decoder spelled out no longer pays for its letters, if the second knows it.
    """
    sentences, second = [[word.text for word in old.words] for old in first], []
    for old, words, new in zip(first, sentences, model.log_probs(sentences).tolist(), strict=True):
        score = old.score + lm_scale * (new - old.lm_score)
        if decoder:
            is_known = model.ids_of(words, model.unknown) != model.unknown
            paid = np.array([*map(decoder._vocabulary.spelling_score, words)])
            refund = lm_scale * model.refund - decoder._vocabulary.refund
            score += float(refund * np.count_nonzero(paid[~is_known]) - paid[is_known].sum())
        second += [Hypothesis(old.words, score, new)] * (new > -math.inf)
    return sorted(second, key=lambda hypothesis: -hypothesis.score)


class Stream:
    """An utterance that a `Decoder` takes in chunks. Use it from one thread at a time."""

    def __init__(self, decoder: Decoder, keep: int) -> None:
        self._decoder = decoder
        # With nothing to weigh, the best path stays the best, so it needs no rivals.
        beam = _GREEDY_BEAM if decoder._is_greedy and keep == 1 else decoder._beam
        self._search = Search(decoder._vocabulary.network, beam, keep)
        # Settled: the words, and the steps after them.
        self._words: list[Word] = []
        self._steps = np.empty(0, STEP)

    def feed(self, log_probs: Scores) -> Hypothesis:
        """Takes more frames. But for copying the list of words, the cost does not grow with time.

        Args:
            log_probs: (T, C): the next frames, of any number.

        Returns:
            The best words so far. Later frames may change the last few.

        Raises:
            ValueError: The chunk has NaN or the wrong shape. The stream is then as it was.
        """
        self._take(log_probs)
        return self._hypothesis(self._search.leader())

    def finish(self) -> Hypothesis:
        """The utterance, were it to end here.

        Returns:
            What `Decoder.decode` gives for all the frames so far.
        """
        return self._hypothesis(self._search.best()[0])

    def _take(self, log_probs: Scores) -> None:
        frames = normalized(log_probs, len(self._decoder._tokens))
        steps = join_steps([self._steps, self._search.advance(frames)])
        last = int(np.flatnonzero(steps["closed"] != NO_WORD).max(initial=0))
        if last > _STEPS_AT_ONCE:
            self._words += self._decoder._words(steps[:last], int(steps["closed"][last]))
            steps = steps[last:]
        self._steps = steps

    def _hypothesis(self, path: Path) -> Hypothesis:
        recent = self._decoder._words(join_steps([self._steps, path.steps]), path.closed)
        return Hypothesis(self._words + recent, path.score, path.lm_score)
