"""Reads text files and the lines of symbol tables, for the fallback and the examples. Private."""

import gzip
import json
import re
import zlib
from os import PathLike
from pathlib import Path

# k2 splits a line at any Unicode space. Kaldi's rule goes first: by it, such a space is a symbol.
_KALDI_ENTRY = re.compile(r"[ \t]*([^ \t]+)[ \t]+(\d+)[ \t]*")
_K2_ENTRY = re.compile(r"\s*(\S+)\s+(\+?\d+)\s*")


def unix_lines(text: str) -> str:
    """With a newline for every kind of line end."""
    return re.sub(r"\r(?:\r*\n)?", "\n", text)


def read_file(path: str | PathLike[str]) -> str:
    """The text of a file in UTF-8, or in UTF-16 with its mark, gzipped or not."""
    data = Path(path).read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        # Three bytes hold the mark. Given more, json would take a NUL symbol for UTF-16.
        return unix_lines(data.decode(json.detect_encoding(data[:3]))).rstrip("\x1a")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: its compression is damaged: {error}") from None
    except UnicodeDecodeError as error:
        line = unix_lines(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        cause = f"line {line} is not {error.encoding.upper()}"
        raise ValueError(f"{path}: {cause}; save the file as UTF-8") from None


def table_fields(line: str) -> list[str]:
    """Kaldi's tables split only here, so that a symbol can hold a no-break or wide space."""
    return re.findall(r"[^ \t]+", line)


def symbol_entries(text: str, ids_optional: bool = False) -> list[tuple[int, str, int]]:
    """The line number, symbol and id of each `symbol id` line. Repeats are the caller's to judge.

    With `ids_optional`, the symbols of a text in which no line has an id count from 0.
    """
    numbered = enumerate(unix_lines(text).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip(" \t")]
    if ids_optional and all(len(table_fields(line)) == 1 for _, line in lines):
        return [(number, line.strip(" \t"), i) for i, (number, line) in enumerate(lines)]
    entries = []
    for number, line in lines:
        if entry := _KALDI_ENTRY.fullmatch(line) or _K2_ENTRY.fullmatch(line):
            entries.append((number, entry[1], int(entry[2])))
        elif line.strip():
            hint = "; save the file as UTF-8" if "\0" in line else ""
            raise ValueError(
                f"line {number} ({line[:100]!r}) must be a symbol and an id of 0 or more{hint}"
            )
    return entries
