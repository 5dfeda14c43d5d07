"""Timed words as a CTM, a lhotse manifest or a Praat TextGrid."""

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from k2grad.cli.speech.utterances import Utterance, one_field
from k2grad.decoding.results import DIGITS, Word
from k2grad.decoding.saved import replacing
from k2grad.decoding.writing import without_tags

_MOST_BYTES = 200  # of a name, which with its suffix must fit a file system's 255


class Timed(NamedTuple):
    """An utterance's words, timed from its first frame."""

    utterance: Utterance
    duration: float
    words: list[Word]
    untranscribed: list[tuple[float, float]]

    def in_recording(self, time: float) -> float:
        known = self.utterance.supervision
        return round(time + (max(known.start, 0.0) if known else 0.0), DIGITS)


def file_names(
    folder: Path,
    names: list[str],
    suffix: str,
    longest: int = _MOST_BYTES,
    formats: tuple[str, ...] = (),
) -> dict[str, Path]:
    """A file for each utterance, inside the folder whatever the id holds.

    With the suffix of one of the formats, `folder` is itself the file, for a single utterance.
    """
    if folder.suffix.lower() in formats:
        if len(names) > 1:
            raise ValueError(f"{folder}: there are {len(names)} utterances, so name a folder")
        return {names[0]: folder}
    paths, taken = {}, set()
    for name in names:
        stem = re.sub(r"[^\w.-]|^\.", "_", name)[:longest]
        stem = stem.encode()[:_MOST_BYTES].decode(errors="ignore")
        if stem != name or stem.lower() in taken:
            stem = f"{stem}-{zlib.crc32(name.encode()):08x}"
        taken.add(stem.lower())
        paths[name] = folder / f"{stem}{suffix}"
    return paths


def joined(words: list[Word], is_unspaced: bool) -> str:
    return ("" if is_unspaced else " ").join(word.text for word in words)


def is_unread(word: Word) -> bool:
    """It has no time, and is no mere punctuation."""
    return word.end == word.start and any(map(str.isalnum, word.text))


def _length_of(word: Word) -> float:
    return round(word.end - word.start, DIGITS)


def as_ctm(results: list[Timed]) -> str:
    """Sorted, as scoring tools expect. lhotse's own writer would depend on the locale."""
    rows = []
    for timed in results:
        own, known = timed.utterance, timed.utterance.supervision
        name = one_field(known.recording_id) if known else own.recording or own.id
        channel = np.ravel(known.channel)[0] if known else own.channel or 0
        rows += [(name, channel, timed.in_recording(word.start), word) for word in timed.words]
    return "".join(
        f"{name} {channel} {start:.2f} {_length_of(word):.2f} {word.text} {word.confidence:.2f}\n"
        for name, channel, start, word in sorted(rows, key=lambda row: row[:3])
    )


def as_supervision(timed: Timed) -> str:
    """A line of a lhotse manifest, with the words timed from their recording."""
    from lhotse.supervision import AlignmentItem, SupervisionSegment

    utterance = timed.utterance
    known = utterance.supervision or SupervisionSegment(
        utterance.id,
        utterance.recording or utterance.id,
        0.0,
        timed.duration,
        utterance.channel or 0,
    )
    items = [
        AlignmentItem(word.text, timed.in_recording(word.start), _length_of(word), word.confidence)
        for word in timed.words
    ]
    alignment = {**(known.alignment or {}), "word": items}
    aligned = dataclasses.replace(
        known, text=without_tags(utterance.text or ""), alignment=alignment
    )
    return json.dumps(aligned.to_dict(), ensure_ascii=False) + "\n"


def save_textgrid(timed: Timed, path: Path) -> None:
    """Timed from the recording, beside which Praat will show it."""
    from praatio import textgrid

    # An interval cannot be empty, so lone punctuation joins the word before it, or else the next.
    words: list[tuple[float, float, str]] = []
    waiting: list[str] = []
    for word in (word for word in timed.words if not is_unread(word)):
        if word.end > word.start:
            words.append((word.start, word.end, " ".join([*waiting, word.text])))
            waiting = []
        elif words:
            words[-1] = (*words[-1][:2], f"{words[-1][2]} {word.text}")
        else:
            waiting.append(word.text)
    tiers = {"words": words}
    if timed.untranscribed:
        tiers["untranscribed"] = [(*span, "speech") for span in timed.untranscribed]
    if not timed.duration:
        raise ValueError("it has no frames, and a TextGrid cannot be empty")
    end = timed.in_recording(timed.duration)
    grid = textgrid.Textgrid(0.0, end)
    for name, spans in tiers.items():
        placed = [(timed.in_recording(x), timed.in_recording(y), text) for x, y, text in spans]
        grid.addTier(textgrid.IntervalTier(name, placed, 0.0, end))
    with replacing(path) as scratch:
        grid.save(str(scratch), "long_textgrid", includeBlankSpaces=True)
