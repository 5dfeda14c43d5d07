"""Finds when each word of a transcript is said."""

import itertools
import sys
from collections.abc import Sequence, Set
from difflib import SequenceMatcher

import numpy as np
import torch

from k2grad.decoding import writing
from k2grad.decoding.batches import Scores, check_positive, for_each_row, normalized, rows_of
from k2grad.decoding.lexicon import speller_of
from k2grad.decoding.results import Alignment, seconds, timed_words
from k2grad.decoding.spelling import MARKER, Speller, Way
from k2grad.decoding.tokens import Tokens
from k2grad.ops.alignment.best_path import START, Graph, Trellis
from k2grad.ops.alignment.numba_kernels import EPSILON
from k2grad.runtime.arrays import Array
from k2grad.runtime.checks import Integers
from k2grad.text import FilePath

# Natural logs. Passing over speech costs so much at first that a word heard wrongly is not worth
# it, and then a little for each frame, so that a word that fits is always better.
_SKIP_COST, _FRAME_COST = 12.0, 0.5
# For a word with no spelling to start in silence, which is better than to take a neighbour's frame.
_SILENCE_COST = 0.3
# Likewise for passing over text: at first, and for each token.
_UNREAD_COST, _TOKEN_COST = 20.0, 4.0
# So few words, passed over where about as much speech is, were only misheard.
_MOST_MISHEARD, _LEAST_RATIO, _MOST_RATIO = 4, 0.15, 3.0
_LEAST_LIKENESS = 0.4
_MOST_EXCESS = 4  # a transcript that needs so many times its audio's frames is not searched
_NOBODY, _SKIPPED = -1, -2  # owners of nodes, besides the words
_SCORES_AT_ONCE = 1 << 20
_NO_PATH = "the log-probs give every alignment of the transcript a probability of 0"
_NOT_HEARD = "the transcript is mostly not in its audio: {} of its {} words were not heard"


class _Builder:
    """The graph of a transcript. Its methods go from the last nodes so far to the new last ones."""

    def __init__(
        self, tokens: Tokens, speller: Speller, language: str, skips: bool, split_cost: float
    ) -> None:
        self.graph, self.owners, self._split_cost = Graph(tokens.blank), [_NOBODY], split_cost
        self._speller, self._skips, self._classes = speller, skips, len(tokens)
        self._texts, self._language = tokens.letters.texts, language
        self._depths = [0]  # the fewest tokens up to each node
        self.sizes: dict[int, int] = {}  # the fewest tokens of each word that is in the graph

    def build(self, words: Sequence[str], unread: Set[int] | None) -> Trellis:
        """Without the unread words. If those are not known, the path may pass over any."""
        lasts, is_loose, notes = [START], True, writing.in_notes(words)
        passed: list[int] = []  # the node that has passed over the word before
        sayings = {word: self._sayings(word) for word in set(words)}
        for owner, word in enumerate(words):
            ways, forms = ([], [[writing.ANYTHING]]) if owner in notes else sayings[word]
            if not ((parts := forms[0]) or ways) or owner in (unread or ()):
                continue
            before, firsts = lasts, self._gap(lasts, is_loose or parts[:1] == [writing.ANYTHING])
            lasts = self._say(firsts + passed, ways, owner)
            lasts += [x for form in forms for x in self._say_parts(firsts + passed, form, owner)]
            is_loose = parts[-1:] == [writing.ANYTHING]
            self.sizes[owner] = self._depth(lasts) - self._depth(before)
            if unread is None:
                leaving = self._epsilon([*dict.fromkeys(firsts + before)], _UNREAD_COST)
                passed = self._epsilon(passed + leaving, _TOKEN_COST * self.sizes[owner])
        # With no first cost, or a short word would be heard in any silence.
        lasts = lasts + (self._epsilon([START], _TOKEN_COST * self._depth(lasts)) if passed else [])
        return Trellis(self.graph, self._gap(lasts + passed, True, is_last=True), _TOKEN_COST)

    def _sayings(self, word: str) -> tuple[list[Way], list[list[str]]]:
        """Its spellings as written; and its parts, first as written and then with numbers said."""
        ways, parts = self._speller.ways(word), writing.parts_of(word, self._speller)
        # The tokens may have a quote, a full stop or <unk>, and the model not hear it there.
        has_gap = writing.ANYTHING in parts and not MARKER.fullmatch(word)
        if ways and (parts == [word] or has_gap):
            parts = []
        spoken = writing.spoken_forms(word, self._language)
        return ways, [parts, *(writing.parts_of(form, self._speller) for form in spoken)]

    def _depth(self, nodes: list[int]) -> int:
        return min(map(self._depths.__getitem__, nodes))

    def _node(
        self, sources: list[int], owner: int, column: int, rest: int | None, cost: float
    ) -> int:
        self.owners.append(owner)
        self._depths.append(sys.maxsize if column == EPSILON else self._depth(sources) + 1)
        return self.graph.add(sources, column, rest, -cost)

    def _add(self, sources: list[int], token: int, owner: int) -> int:
        return self._node(sources, owner if self._texts[token].strip() else _NOBODY, token, None, 0)

    def _anything(self, sources: list[int], owner: int, cost: float) -> list[int]:
        return [self._node(sources, owner, self._classes, self._classes + 1, cost)]

    def _epsilon(self, sources: list[int], cost: float) -> list[int]:
        return [self._node(sources, _NOBODY, EPSILON, EPSILON, cost)]

    def _pause(self, sources: list[int], is_optional: bool) -> list[int]:
        pauses = [self._add(sources, token, _NOBODY) for token in self._speller.pauses]
        return pauses + sources if is_optional or not self._speller.needs_pause else pauses

    def _gap(self, lasts: list[int], is_loose: bool, is_last: bool = False) -> list[int]:
        """What stands between two words. If loose, it needs no separator."""
        is_first = lasts == [START]
        paused = lasts if is_first and self._speller.needs_pause else self._pause(lasts, is_loose)
        if not self._skips:
            return paused
        cost = _SKIP_COST + (0.0 if is_first or is_last else self._split_cost)
        return paused + self._pause(self._anything(paused, _SKIPPED, cost), is_last)

    def _say(self, sources: list[int], ways: list[Way], owner: int) -> list[int]:
        lasts = []
        for way in ways:
            arriving = {0: sources}
            for start, end, token in way:
                arriving.setdefault(end, []).append(self._add(arriving[start], token, owner))
            lasts += arriving[max(arriving)]
        return lasts

    def _say_parts(self, lasts: list[int], parts: list[str], owner: int) -> list[int]:
        """As one word or as several."""
        for i, part in enumerate(parts):
            sources = self._pause(lasts, True) if i else lasts
            if part == writing.ANYTHING:
                lasts = self._anything(sources, owner, 0.0)
                continue
            ways = self._speller.ways(part)
            ways += [way for way in self._speller.ways(part, opens=False) if i and way not in ways]
            lasts = self._say(sources, ways, owner)
        return lasts if parts else []


def _any_speech(frames: Array, is_spoken: Array, blank: int) -> Array:
    """(T, 2): the scores of speech that starts on each frame, and of speech that goes on there.

    Any token scores as one drawn from the frame would on average. The best token's score would
    let an unsure model prefer this to its transcript.
    """
    typical, step = np.empty(len(frames)), _SCORES_AT_ONCE // frames.shape[1] + 1
    for start in range(0, len(frames), step):
        block = torch.from_numpy(frames[start : start + step]).clamp(min=-1e4)
        typical[start : start + step] = (block.exp() * block).sum(1).numpy() - _FRAME_COST
    starting = np.where(is_spoken, typical, frames.max(1) - _SILENCE_COST)
    return np.column_stack([starting, np.maximum(typical, frames[:, blank])])


def _split_cost(frames: Array, is_spoken: Array) -> float:
    """What passing over speech costs more between words: about as much as one misheard token.

    With nothing more, a transcript's last words could as well be the same ones, said later.
    """
    margins = (frames.max(1) - frames.mean(1, np.float64))[is_spoken]
    return min(float(np.median(margins)), _SKIP_COST) if len(margins) else 0.0


def _unread(sizes: dict[int, int], passed: Set[int], heard: Array, is_onset: Array) -> set[int]:
    """Of the words that a path passed over, those that were not merely misheard.

    For each frame, `heard` has the word whose token is there, or -1, and `is_onset` whether a
    token starts there that no word took. A word that matched only silence goes with its neighbours.
    """
    frames, unread = np.flatnonzero(heard >= 0), set[int]()
    owners, edges = heard[frames], np.r_[0, frames, len(heard)]
    for is_said, group in itertools.groupby(sizes, set(owners.tolist()).__contains__):
        run = list(group)
        if not is_said and not passed.isdisjoint(run):
            at = np.searchsorted(owners, run[0])
            ratio = is_onset[edges[at] : edges[at + 1]].sum() / sum(sizes[i] for i in run)
            if len(run) > _MOST_MISHEARD or not _LEAST_RATIO <= ratio <= _MOST_RATIO:
                unread.update(run)
    return unread


def _are_alike(said: bytes, written: str) -> bool:
    """A few words may be all of a transcript, and then only their letters show them misheard."""
    texts = said.decode(errors="ignore").casefold(), written.casefold()
    return SequenceMatcher(None, *texts).ratio() >= _LEAST_LIKENESS


class Aligner:
    """(N, T, C) log-probabilities and N transcripts -> the time and confidence of each word.

    Words may be written as people write them. Punctuation is passed over, and what the tokens
    cannot spell, such as `[noise]`, matches any speech. So does a number, which with num2words
    installed may also be any of its spoken forms. Words that were never said get no time.

    Args:
        tokens: The model's.
        lexicon: A file of `word token token ...` lines, for a model of phones.
        skip_untranscribed: Whether to pass over speech that the transcript lacks, and text that the
            speech lacks. If not, frames and words are forced together, as by `forced_align`.
        frame_shift: The seconds in a frame.
        language: That of the numbers' spoken forms, by num2words' code for it.

    Raises:
        ValueError: The lexicon cannot be read, or the language is unknown.

    Examples:
        >>> import torch
        >>> from k2grad.decoding import Aligner, Tokens
        >>> aligner = Aligner(Tokens(["<blk>", "|", "N", "O"]))
        >>> log_probs = 20 * torch.eye(4)[[0, 2, 3, 3, 1, 0, 3, 2]]
        >>> (alignment,) = aligner.align([log_probs], ["No, on!"])
        >>> [(word.text, word.start, word.end) for word in alignment.words]
        [('No,', 0.02, 0.08), ('on!', 0.12, 0.16)]
    """

    _language = "en"  # for a pickle that has none

    def __init__(
        self,
        tokens: Tokens,
        *,
        lexicon: FilePath | None = None,
        skip_untranscribed: bool = True,
        frame_shift: float = 0.02,
        language: str = "en",
    ) -> None:
        check_positive("frame_shift", frame_shift)
        self._tokens, self._skips, self._frame_shift = tokens, skip_untranscribed, frame_shift
        writing.check_language(language)
        self._speller, self._language = speller_of(tokens, lexicon), language
        self._is_spoken = np.array([bool(text.strip()) for text in tokens.letters.texts])
        self._is_spoken[self._speller.pauses] = False

    def align(
        self,
        log_probs: Scores | Sequence[Scores],
        transcripts: Sequence[str | Sequence[str]],
        lengths: Integers | None = None,
    ) -> list[Alignment]:
        """Aligns a batch, on as many threads as torch has.

        Args:
            log_probs: (N, T, C), or a list of N (T, C). Logits or probabilities will do.
            transcripts: For each row, a text or a list of its words.
            lengths: (N,): the frames of each row. By default, all.

        Returns:
            An `Alignment` for each row, with the transcript's own spelling of each word.

        Raises:
            ValueError: A row has NaN or no path, or most of its transcript is not in it.
        """
        rows = rows_of(log_probs, lengths)
        if isinstance(transcripts, str) or len(transcripts) != len(rows):
            raise ValueError(f"transcripts must be a list with one for each of {len(rows)} rows")
        return for_each_row(lambda i: self._align(rows[i], transcripts[i]), rows)

    def _align(self, log_probs: Scores, transcript: str | Sequence[str]) -> Alignment:
        tokens, shift = self._tokens, self._frame_shift
        frames = normalized(log_probs, len(tokens))
        text = transcript if isinstance(transcript, str) else " ".join(transcript)
        words = writing.without_tags(text).split()
        if self._speller is tokens.letters and not tokens.boundary:
            words = [unit for x in words for unit in writing.split_unspaced(x, tokens.letters)]
        is_spoken = self._is_spoken[frames.argmax(1)]
        extras = _any_speech(frames, is_spoken, tokens.blank)
        split_cost = _split_cost(frames, is_spoken)

        def failure(cause: str) -> ValueError:
            if (needed := trellis.min_frames) > (given := len(frames)):
                cause = (
                    f"the transcript is too long for its audio: it needs {needed} frames "
                    f"({needed * shift:.2f} s), but there are {given} ({given * shift:.2f} s)"
                )
            return ValueError(cause)

        # The first search finds which words were said. If not all, a second times those.
        unread: set[int] | None = None if self._skips else set()
        while True:
            builder = _Builder(tokens, self._speller, self._language, self._skips, split_cost)
            trellis = builder.build(words, unread)
            most = len(frames) * (_MOST_EXCESS if unread is None else 1)
            if trellis.min_frames > most or (found := trellis.best_path(frames, extras)) is None:
                raise failure(_NO_PATH)
            nodes, at_rest = found
            columns, owners = trellis.nodes["column"][nodes], np.array(builder.owners)[nodes]
            passed = builder.sizes.keys() - set(np.unique(owners).tolist())
            if not passed:
                break
            is_heard = (owners >= 0) & ~at_rest & (is_spoken | (columns < len(tokens)))
            is_onset = is_spoken & (np.diff(frames.argmax(1), prepend=-1) != 0) & (owners < 0)
            unread = _unread(builder.sizes, passed, np.where(is_heard, owners, -1), is_onset)
            if 2 * len(passed) > len(builder.sizes):
                said = b"".join(tokens.letters.texts[x] for x in frames.argmax(1)[is_onset])
                if unread or not _are_alike(said, "".join(words[i] for i in sorted(passed))):
                    raise failure(_NOT_HEARD.format(len(passed), len(builder.sizes)))

        is_wild = columns == len(tokens)
        # What matches anything takes the speech that it covers, or with none, its first frame.
        has_speech = np.bincount(nodes, is_spoken)[nodes] > 0
        heard = set(owners[~is_wild | has_speech].tolist()) | writing.in_notes(words)
        mute = [i for i in builder.sizes.keys() - heard if words[i][0].isalnum()]
        if self._skips and 2 * len(mute) > len(builder.sizes):
            raise failure(_NOT_HEARD.format(len(mute), len(builder.sizes)))
        is_first = np.diff(nodes, prepend=-1) != 0
        counts = np.where(is_wild, np.where(has_speech, is_spoken, is_first), ~at_rest)
        own = np.flatnonzero(counts & (owners >= 0))
        scores = np.where(is_wild[own], np.nan, frames[own, columns[own] % len(tokens)])

        skipped = np.flatnonzero(is_spoken & (owners == _SKIPPED))
        starts = skipped[np.diff(nodes[skipped], prepend=-1) != 0]
        ends = skipped[np.diff(nodes[skipped], append=-1) != 0] + 1
        spans = zip(seconds(starts, shift), seconds(ends, shift), strict=True)
        return Alignment(timed_words(words, owners[own], own, scores, shift), list(spans))
