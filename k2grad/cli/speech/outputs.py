"""The files of timed words that both commands write: CTM, subtitles, TextGrids and the rest."""

import argparse
import dataclasses
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from k2grad.cli.speech import plots
from k2grad.cli.speech.files import check_outputs, write_text
from k2grad.cli.speech.inputs import Inputs
from k2grad.cli.speech.subtitles import as_srt, is_unread
from k2grad.cli.speech.utterances import Utterance, one_field
from k2grad.decoding.results import DIGITS, Alignment, Word
from k2grad.decoding.saved import replacing
from k2grad.decoding.writing import without_tags

_MOST_BYTES = 200  # of a name, which with its suffix must fit a file system's 255
_Timed = tuple[
    Utterance, float, Alignment
]  # with its length; the words are timed from the recording


class Outputs:
    """Writes each utterance's own files as it comes, and at the end those that hold them all."""

    def __init__(self, args: argparse.Namespace, source: Inputs, *others: Path | None) -> None:
        """Refuses now what cannot be written, among these and the `others`."""
        self._args, self._source, self._results = args, source, list[_Timed]()
        names = [utterance.id for utterance in source.utterances]
        self._pictures = _file_names(args.plot, names, ".png", 50, plots.FORMATS)
        self._grids = _file_names(args.textgrid, names, ".TextGrid")
        self._srts = _file_names(args.srt, names, ".srt", formats=(".srt",))
        each = [*self._pictures.values(), *self._grids.values(), *self._srts.values()]
        check_outputs([*others, args.ctm, args.manifest, *source.outputs, *each], source.files)

    def add(
        self, utterance: Utterance, log_probs: Tensor, found: Alignment, cues: list[str] | None
    ) -> Alignment:
        """Takes seconds from the first frame, and returns them from the start of the recording."""
        name, source = utterance.id, self._source
        shift, placed = source.frame_shift(utterance), rescaled(found, 1.0, utterance.start)
        self._results.append(timed := (utterance, round(len(log_probs) * shift, DIGITS), placed))
        if self._grids:
            with source.problems.of(name):
                _save_textgrid(*timed, self._grids[name])
        if self._srts:
            with source.problems.of(name):
                write_text(self._srts[name], as_srt(placed.words, cues, source.space))
        if self._pictures:
            with source.problems.of(name):
                plots.save(
                    plots.draw(name, log_probs, source.tokens, found, shift), self._pictures[name]
                )
        return placed

    def finish(self) -> None:
        for path, lines_of in ((self._args.ctm, _as_ctm), (self._args.manifest, _as_manifest)):
            if path and self._results:
                with self._source.problems.of(path):
                    write_text(path, "".join(lines_of(self._results)))


def rescaled(found: Alignment, scale: float, origin: float = 0.0) -> Alignment:
    def moved(start: float, end: float) -> tuple[float, float]:
        return round(origin + scale * start, DIGITS), round(origin + scale * end, DIGITS)

    words = [Word(x.text, *moved(x.start, x.end), x.confidence) for x in found.words]
    return Alignment(words, [moved(*span) for span in found.untranscribed])


def _file_names(
    folder: Path | None,
    names: list[str],
    suffix: str,
    longest: int = _MOST_BYTES,
    formats: tuple[str, ...] = (),
) -> dict[str, Path]:
    """A file for each utterance, inside the folder whatever the id holds.

    With the suffix of one of the formats, `folder` is itself the file, for a single utterance.
    """
    if folder is None:
        return {}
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


def _as_ctm(results: list[_Timed]) -> Iterator[str]:
    """Sorted, as scoring tools expect. lhotse's own writer would depend on the locale."""
    rows = [
        (one_field(x.recording), x.channel, word) for x, _, found in results for word in found.words
    ]
    for name, channel, word in sorted(rows, key=lambda row: (*row[:2], row[2].start)):
        times = f"{word.start:.2f} {round(word.end - word.start, DIGITS):.2f}"
        yield f"{name} {channel} {times} {word.text} {word.confidence:.2f}\n"


def _as_manifest(results: list[_Timed]) -> Iterator[str]:
    from lhotse.supervision import AlignmentItem, SupervisionSegment

    for each, duration, found in results:
        known = each.supervision or SupervisionSegment(
            each.id, each.recording, 0.0, duration, each.channel
        )
        items = [
            AlignmentItem(x.text, x.start, round(x.end - x.start, DIGITS), x.confidence)
            for x in found.words
        ]
        text, alignment = without_tags(each.text or ""), {**(known.alignment or {}), "word": items}
        aligned = dataclasses.replace(known, text=text, alignment=alignment)
        yield json.dumps(aligned.to_dict(), ensure_ascii=False) + "\n"


def _save_textgrid(utterance: Utterance, duration: float, found: Alignment, path: Path) -> None:
    from praatio import textgrid

    # An interval cannot be empty, so lone punctuation joins the word before it, or else the next.
    words: list[tuple[float, float, str]] = []
    waiting: list[str] = []
    for word in (word for word in found.words if not is_unread(word)):
        if word.end > word.start:
            words.append((word.start, word.end, " ".join([*waiting, word.text])))
            waiting = []
        elif words:
            words[-1] = (*words[-1][:2], f"{words[-1][2]} {word.text}")
        else:
            waiting.append(word.text)
    if not duration:
        raise ValueError("it has no frames, and a TextGrid cannot be empty")
    grid = textgrid.Textgrid(0.0, end := round(utterance.start + duration, DIGITS))
    grid.addTier(textgrid.IntervalTier("words", words, 0.0, end))
    if spans := [(*span, "speech") for span in found.untranscribed]:
        grid.addTier(textgrid.IntervalTier("untranscribed", spans, 0.0, end))
    with replacing(path) as scratch:
        grid.save(str(scratch), "long_textgrid", includeBlankSpaces=True)
