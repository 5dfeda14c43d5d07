"""Reads text files and the lines of symbol tables, for the fallback and for decoding. Private."""

import codecs
import importlib
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from os import PathLike
from typing import TypeAlias

import numpy as np

FilePath: TypeAlias = str | PathLike[str]

# By name, since a Python may be built without the last two.
_DECOMPRESSORS = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}
_BLOCK_BYTES = 1 << 19  # so that a block is still in the cache when it is parsed
# k2 splits a line at any Unicode space. Kaldi's rule goes first: by it, such a space is a symbol.
_KALDI_ENTRY = re.compile(r"[ \t]*([^ \t]+)[ \t]+(\d+)[ \t]*")
_K2_ENTRY = re.compile(r"\s*(\S+)\s+(\+?\d+)\s*")


class NotText(ValueError):
    """A file has the zero bytes of a binary one."""

    def __init__(self, path: FilePath) -> None:
        super().__init__(f"{path}: this is not a text file in UTF-8")


def unix_lines(text: str) -> str:
    """With a newline for every kind of line end."""
    return re.sub(r"\r(?:\r*\n)?", "\n", text.replace("\r\n", "\n")) if "\r" in text else text


def count_newlines(text: str) -> int:
    """Several times as fast as `str.count`, which would be a tenth of reading an ARPA model."""
    return int(np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == 10))


def read_blocks(path: FilePath) -> Iterator[str]:
    """A file's text in blocks of whole lines: UTF-8, or UTF-16 with its mark, compressed or not."""
    import filetype  # here, since most programs read no file

    with open(path, "rb") as file:
        module, lines, rest = _DECOMPRESSORS.get(filetype.guess_extension(file.peek())), 0, ""
        try:
            stream = importlib.import_module(module).open(file) if module else file
            # Three bytes hold the mark. Given more, json would take a NUL symbol for UTF-16.
            start, others = stream.read(_BLOCK_BYTES), iter(lambda: stream.read(_BLOCK_BYTES), b"")
            for text in codecs.iterdecode(chain([start], others), json.detect_encoding(start[:3])):
                whole, end, rest = (rest + text).rpartition("\n")
                yield (block := unix_lines(whole + end))
                lines += count_newlines(block)
            yield unix_lines(rest).rstrip("\x1a")
        except UnicodeDecodeError as error:
            if error.encoding == "utf-8" and b"\0" in error.object:
                raise NotText(path) from None
            before = rest + error.object[: error.start].decode(error.encoding)
            line = lines + unix_lines(before).count("\n") + 1
            cause = f"line {line} is not {error.encoding.upper()}"
            raise ValueError(f"{path}: {cause}; save the file as UTF-8") from None
        except Exception as error:  # each compression has its own kinds
            if module is None or isinstance(error, ImportError | MemoryError):
                raise
            raise ValueError(f"{path}: its compression is damaged: {error}") from None


def read_file(path: FilePath) -> str:
    return "".join(read_blocks(path))


def read_text(path: FilePath) -> str:
    """The text, less the byte order marks that joining files leaves at the starts of lines."""
    text = read_file(path)
    if "\0" in text:
        raise NotText(path)
    return text.replace("\n\ufeff", "\n")


def fields_of(text: str) -> list[tuple[int, list[str]]]:
    """The number and the words of each line that has any."""
    lines = unicodedata.normalize("NFC", text).split("\n")
    return [(number, fields) for number, fields in enumerate(map(str.split, lines), 1) if fields]


def read_fields(path: FilePath) -> list[tuple[int, list[str]]]:
    return fields_of(read_text(path))


def symbol_entries(text: str, ids_optional: bool = False) -> list[tuple[int, str, int]]:
    """The line number, symbol and id of each `symbol id` line. Repeats are the caller's to judge.

    With `ids_optional`, the symbols of a text in which no line has an id count from 0.
    """
    numbered = enumerate(unix_lines(text).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip(" \t")]
    if ids_optional and not any(re.search(r"[ \t]", line.strip(" \t")) for _, line in lines):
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


def symbol_table(path: FilePath, text: str) -> dict[int, str]:
    """The `symbol id` lines of a file's text. If no line has an id, the lines count from 0."""
    table: dict[int, str] = {}
    try:
        for number, symbol, i in symbol_entries(unicodedata.normalize("NFC", text), True):
            if table.setdefault(i, symbol) != symbol:
                raise ValueError(f"line {number} gives id {i} a second symbol")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return table


def read_symbols(path: FilePath) -> dict[int, str]:
    return symbol_table(path, read_text(path))
