"""Timed words as subtitles."""

import itertools
import unicodedata
from collections.abc import Iterator

import numpy as np

from k2grad.decoding.results import Word
from k2grad.decoding.writing import without_tags

_PAUSE_SECONDS, _MOST_SECONDS, _MOST_LETTERS = 0.5, 7.0, 70  # of a cue that is made from words


def is_unread(word: Word) -> bool:
    """It has no time, and is no mere punctuation."""
    return word.end == word.start and any(map(str.isalnum, word.text))


def _by_pauses(words: list[Word]) -> Iterator[list[Word]]:
    """Cuts at each pause, and a cue that is still too long at its longest gap."""
    waiting = [words] if words else []
    while waiting:
        run = waiting.pop()
        gaps = np.array([y.start - x.end for x, y in itertools.pairwise(run)])
        is_long = run[-1].end - run[0].start > _MOST_SECONDS
        is_long |= sum(len(word.text) for word in run) > _MOST_LETTERS
        if len(gaps) and (is_long or gaps.max() >= _PAUSE_SECONDS):
            widest = np.flatnonzero(gaps > gaps.max() - 1e-6) + 1
            cut = widest[len(widest) // 2]
            waiting += [run[cut:], run[:cut]]
        else:
            yield run


def _size(text: str) -> int:
    return len("".join(unicodedata.normalize("NFC", without_tags(text)).split()))


def as_srt(words: list[Word], cues: list[str] | None, space: str) -> str:
    """The transcript's cues, or else new ones. One with no word that was said is left out."""
    import pysubs2

    if cues is None:
        runs = list(_by_pauses([word for word in words if not is_unread(word)]))
        cues = [space.join(word.text for word in run) for run in runs]
    else:  # by letters, since the aligner cuts words that have no spaces between them
        ends = np.cumsum([_size(word.text) for word in words])
        edges = np.searchsorted(ends, np.cumsum([0, *map(_size, cues)]), "right")
        runs = [words[start:end] for start, end in itertools.pairwise(edges)]
    file = pysubs2.SSAFile()
    for cue, run in zip(cues, runs, strict=True):
        if said := [word for word in run if word.end > word.start]:
            start, end = round(1000 * said[0].start), round(1000 * said[-1].end)
            file.append(pysubs2.SSAEvent(start=start, end=end, text=cue.replace("\n", r"\N")))
    return str(file.to_string("srt", keep_ssa_tags=True))
