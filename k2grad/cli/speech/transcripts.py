"""Gives utterances their transcripts, from one file for all or from one for each."""

import re
import unicodedata
from pathlib import Path

from k2grad.cli.speech.command import Problems, say
from k2grad.cli.speech.utterances import Utterance, one_field
from k2grad.text import read_fields


def _read_transcripts(path: Path) -> dict[str, list[str]]:
    """Kaldi's lines of `id words`, or NIST's of `words (id)`."""
    lines, transcripts = read_fields(path), dict[str, list[str]]()
    is_nist = all(re.fullmatch(r"\(.+\)", fields[-1]) for _, fields in lines)
    for number, fields in lines:
        name, words = (fields[-1][1:-1], fields[:-1]) if is_nist else (fields[0], fields[1:])
        words = [word for word in words if word not in ("<s>", "</s>")]
        if transcripts.setdefault(name, words) != words:
            raise ValueError(f"{path}: line {number} gives {name!r} a second transcript")
    return transcripts


def add_transcripts(utterances: list[Utterance], path: Path) -> None:
    """They override a manifest's. An audio file also goes by its path, or its whole name."""
    table, missing = _read_transcripts(path), []
    for utterance in utterances:
        file = utterance.file
        names = [utterance.id, *([str(file), file.name] if file else [])]
        keys = [unicodedata.normalize("NFC", one_field(name)) for name in names]
        if listed := [table[key] for key in keys if key in table]:
            utterance.words = listed[0]
        else:
            missing.append(utterance.id)
    if missing and len(missing) == len(utterances):
        raise ValueError(f"{path}: no line starts with an utterance's id, such as {missing[0]!r}")
    if missing:
        say(f"warning: {path} lacks {len(missing)} of the utterances, such as {missing[0]!r}")


def add_transcripts_beside(
    utterances: list[Utterance], output: Path | None, problems: Problems
) -> None:
    """From NAME.txt or NAME.lab beside NAME.wav, unless that is what this run writes."""
    for utterance in utterances:
        file = utterance.file
        for own in (file.with_suffix(".lab"), file.with_suffix(".txt")) if file else ():
            if own.is_file() and not (output and own.resolve() == output.resolve()):
                with problems.of(own):
                    utterance.words = [word for _, fields in read_fields(own) for word in fields]
