"""Gives utterances their transcripts, from one file for all or from one for each."""

import html
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from k2grad.cli.speech.command import Problems, cause_of, say
from k2grad.cli.speech.utterances import TRANSCRIPTS, Utterance, one_field
from k2grad.text import fields_of, read_text

_TIME_CODE = re.compile(r"^\s*[\d:]+:\d+(?:[.,]\d+)?[ \t]*-->", re.MULTILINE)
# Such as utt1 or 103-1240-0000, which no line of prose starts with.
_ID = re.compile(r"(?=.*[\d_])(?!\d+(?:st|nd|rd|th|s)?$|[\d.]+$)[\w./-]*\w")
_OTHER_TIER = re.compile(r"(?i)phon|syll|untranscribed|comment|note|translation")


def _textgrid_cues(path: Path) -> list[str]:
    """From the tiers of words, or else from all that may hold speech, in the order of time."""
    from praatio import textgrid

    grid = textgrid.openTextgrid(str(path), False, "silence", duplicateNamesMode="rename")
    tiers = [x for x in grid.tiers if x.tierType == "IntervalTier"]
    tiers = [x for x in tiers if not _OTHER_TIER.match(x.name.rpartition(" - ")[2])]
    tiers = [x for x in tiers if "word" in x.name.lower()] or tiers
    entries = sorted(entry for tier in tiers for entry in tier.entries)
    return [x.label for x in entries if x.label not in ("sil", "sp", "<eps>")]


def _cues_of(text: str, path: Path) -> list[str] | None:
    """The texts of an SRT, WebVTT or TextGrid file, whatever its name. None for another kind."""
    text = text.strip()
    try:
        if text.startswith('File type = "ooTextFile'):
            return _textgrid_cues(path)
        if text.startswith("WEBVTT"):
            import webvtt

            return [html.unescape(cue.text) for cue in webvtt.from_string(text)]
        if _TIME_CODE.search(text):
            import pysubs2

            cues = pysubs2.SSAFile.from_string(text + "\n", "srt", keep_html_tags=True)
            if len(cues) < len(_TIME_CODE.findall(text)):
                raise ValueError("its times must be written as 00:01:02,500")
            return [html.unescape(cue.text.replace(r"\N", "\n")) for cue in cues]
    except ImportError:
        raise
    except Exception as error:  # each library has its own kinds
        raise ValueError(f"{path}: it cannot be read: {cause_of(error)}") from None
    if path.suffix.lower() in (".srt", ".vtt", ".textgrid") and text:
        raise ValueError(f"{path}: this is not an SRT, WebVTT or TextGrid file")
    return None


def _names_of(utterance: Utterance) -> list[str]:
    """An audio file also goes by its path, or its whole name."""
    file = utterance.file
    names = [utterance.id, *([str(file), file.name] if file else [])]
    return [unicodedata.normalize("NFC", one_field(name)) for name in names]


def add_transcripts(utterances: list[Utterance], path: Path, is_single: bool) -> None:
    """From Kaldi's lines of `id words`, or NIST's of `words (id)`. They override a manifest's.

    For a single input, which is the first utterance, any other file is its transcript.
    """
    content = read_text(path)  # once, since it may be a pipe
    cues = _cues_of(content, path)
    lines = fields_of(content) if cues is None else []
    is_nist = all(re.fullmatch(r"\(.+\)", fields[-1]) for _, fields in lines)
    rows = [(n, x[-1][1:-1], x[:-1]) if is_nist else (n, x[0], x[1:]) for n, x in lines]
    names, first = {name for x in utterances for name in _names_of(x)}, utterances[0]
    keys = [name for _, name, _ in rows]
    is_table = bool(rows) and (is_nist or all(map(_ID.fullmatch, keys)))
    if names.isdisjoint(keys):
        if is_table or not is_single:
            raise ValueError(f"{path}: no line starts with an utterance's id, such as {first.id!r}")
        if rows:
            say(f"{path} has no line for {first.id!r}, so all of it is taken as the transcript")
        first.cues, first.has_cues = [content] if cues is None else cues, bool(cues)
        return
    if is_single and not is_table and not names.issuperset(keys):
        say(f"{path} is read as lines of `id words`, so only the line for {first.id!r} counts")
    table: dict[str, str] = {}
    for number, name, words in rows:
        text = " ".join(word for word in words if word not in ("<s>", "</s>"))
        if table.setdefault(name, text) != text:
            raise ValueError(f"{path}: line {number} gives {name!r} a second transcript")
    for utterance in utterances:
        if listed := [table[name] for name in _names_of(utterance) if name in table]:
            utterance.cues = listed[:1]


def add_transcript_beside(
    utterance: Utterance,
    stem: Path,
    outputs: Collection[Path],
    wants_cues: bool,
    problems: Problems,
) -> list[Path]:
    """From NAME.txt, NAME.srt or the like, unless this run writes that. Returns the file read."""
    suffixes = sorted(TRANSCRIPTS, key=lambda x: wants_cues and x in (".txt", ".lab"))
    paths = (stem.with_name(stem.name + suffix) for suffix in suffixes)
    found = [path for path in paths if path.is_file() and path.resolve() not in outputs][:1]
    for path in found:
        with problems.of(utterance.id):
            cues = _cues_of(text := read_text(path), path)
            utterance.cues, utterance.has_cues = [text] if cues is None else cues, bool(cues)
    return found
