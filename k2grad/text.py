"""Reads text files and the lines of symbol tables, for the fallback and for decoding. Private."""

import codecs
import importlib
import json
import re
import unicodedata
from collections.abc import Iterator
from os import PathLike
from typing import TypeAlias

FilePath: TypeAlias = str | PathLike[str]

# Modules by name, since a Python may be built without the last two.
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d(1AY&SY|\x17rE8P)": "bz2", rb"\xfd7zXZ": "lzma"}
_BLOCK_BYTES = 1 << 21
# k2 splits a line at any Unicode space. Kaldi's rule goes first: by it, such a space is a symbol.
_KALDI_ENTRY = re.compile(r"[ \t]*([^ \t]+)[ \t]+(\d+)[ \t]*")
_K2_ENTRY = re.compile(r"\s*(\S+)\s+(\+?\d+)\s*")


class NotText(ValueError):
    """A file has the zero bytes of a binary one."""

    def __init__(self, path: FilePath) -> None:
        super().__init__(f"{path}: this is not a text file in UTF-8")


def unix_lines(text: str) -> str:
    """With a newline for every kind of line end."""
    return re.sub(r"\r(?:\r*\n)?", "\n", text)


def read_blocks(path: FilePath) -> Iterator[str]:
    """A file's text in blocks of whole lines: UTF-8, or UTF-16 with its mark, compressed or not."""
    with open(path, "rb") as file:
        start, lines, rest = file.peek(10), 0, ""
        unpack = next((x for magic, x in _COMPRESSIONS.items() if re.match(magic, start)), None)
        try:
            stream = importlib.import_module(unpack).open(file) if unpack else file
            data = stream.read(_BLOCK_BYTES)
            # Three bytes hold the mark. Given more, json would take a NUL symbol for UTF-16.
            decoder = codecs.getincrementaldecoder(json.detect_encoding(data[:3]))()
            while following := stream.read(_BLOCK_BYTES):
                whole, end, rest = (rest + decoder.decode(data)).rpartition("\n")
                block, data = unix_lines(whole + end), following
                lines += block.count("\n")
                yield block
            yield unix_lines(rest + decoder.decode(data, final=True)).rstrip("\x1a")
        except UnicodeDecodeError as error:
            if error.encoding == "utf-8" and b"\0" in error.object:
                raise NotText(path) from None
            before = rest + error.object[: error.start].decode(error.encoding)
            line = lines + unix_lines(before).count("\n") + 1
            cause = f"line {line} is not {error.encoding.upper()}"
            raise ValueError(f"{path}: {cause}; save the file as UTF-8") from None
        except Exception as error:  # each compression has its own kinds
            if unpack is None or isinstance(error, ImportError | MemoryError):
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
