"""What decoding and alignment give back."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k2grad.runtime.arrays import Array

DIGITS = 8  # as in lhotse, so that 35 frames of 0.02 s are 0.7 s


class Word(NamedTuple):
    """A word, from the start of its first token to the end of its last.

    Attributes:
        text: As the word list, the language model or the transcript writes it.
        start: In seconds from the first frame.
        end: Likewise.
        confidence: The mean probability of its tokens on their frames; 0 if it has no tokens.
    """

    text: str
    start: float
    end: float
    confidence: float


class Hypothesis(NamedTuple):
    """What a `Decoder` heard.

    Attributes:
        words: In order.
        score: The path's log-probability, plus `lm_scale * lm_score`, plus what hotwords earn,
            less the cost of spelling unknown words.
        lm_score: The language model's natural log-probability of the words and the sentence's end.
    """

    words: list[Word]
    score: float
    lm_score: float

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.text for word in self.words)


class Alignment(NamedTuple):
    """Where an `Aligner` found a transcript.

    Attributes:
        words: The transcript's, in order. One that was never said ends where it starts.
        untranscribed: The start and end, in seconds, of each stretch of speech that it lacks.
    """

    words: list[Word]
    untranscribed: list[tuple[float, float]]


class Notice(UserWarning):
    """Something was guessed or left out."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=3)


def seconds(frames: Array, frame_shift: float) -> list[float]:
    times: list[float] = (frames * float(frame_shift)).round(DIGITS).tolist()
    return times


def timed_words(
    texts: Sequence[str], owners: Array, frames: Array, log_probs: Array, frame_shift: float
) -> list[Word]:
    """Each frame given belongs to one of the texts, in order, and NaN stands for no token's score.

    A text with no frames takes no time, where the one before it ends.
    """
    edges = np.searchsorted(owners, np.arange(len(texts) + 1))
    ends = np.append(0, frames + 1)[edges[1:]]
    starts = np.where(np.diff(edges) > 0, np.append(frames, 0)[edges[:-1]], ends)
    scored = ~np.isnan(log_probs)
    sums = np.bincount(owners[scored], np.exp(log_probs[scored], dtype=np.float64), len(texts))
    means = sums / np.maximum(np.bincount(owners[scored], minlength=len(texts)), 1)
    columns = texts, seconds(starts, frame_shift), seconds(ends, frame_shift), means.tolist()
    return list(map(Word, *columns))
