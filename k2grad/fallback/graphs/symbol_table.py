"""k2.SymbolTable."""

import operator
import re
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import Any

from k2grad.fallback.missing import PartOfK2
from k2grad.text import read_file, symbol_entries

# The usual form of a table, which can be split all at once.
_PLAIN = re.compile(r"(?:\S+[ \t][0-9]+(?:\n|\Z))*")


class SymbolTable(PartOfK2):
    r"""Symbols and their ids, looked up in either direction.

    Id 0 is epsilon. `table[key]` is `table.get(key)`, and `in` takes a symbol or an id.
    `len(table)` counts epsilon too. Tables with the same pairs are equal.

    Args:
        _id2sym: Symbols to start with, by id.
        _sym2id: Ids to start with, by symbol. One of the two dicts is enough.
        _next_available_id: Ignored. A new symbol gets the highest id plus one.
        eps: The symbol that has id 0.

    Raises:
        ValueError: A symbol has two ids, an id has two symbols, or an id is negative.

    Examples:
        >>> from k2grad import fallback as k2
        >>> words = k2.SymbolTable.from_str("yes 1\nno 2")
        >>> words["no"], words[1]
        (2, 'yes')
        >>> words.add("maybe")
        3
        >>> words.symbols
        ['<eps>', 'maybe', 'no', 'yes']
    """

    def __init__(
        self,
        _id2sym: dict[int, object] | None = None,
        _sym2id: dict[object, int] | None = None,
        _next_available_id: int = 1,
        eps: Hashable = "<eps>",
    ) -> None:
        self.eps = eps
        self._id2sym: dict[int, Any] = {0: eps}
        self._sym2id: dict[Any, int] = {eps: 0}
        self._next_available_id = 1
        pairs = [(symbol, index) for index, symbol in _id2sym.items()] if _id2sym else []
        for symbol, index in [*pairs, *(_sym2id or {}).items()]:
            if self.add(symbol, index) != index:
                raise ValueError(f"{symbol!r} is given two ids")

    def __class_getitem__(cls, _: object) -> type:
        return cls

    @staticmethod
    def from_str(s: str) -> "SymbolTable":
        """Reads a table from lines of `symbol id`.

        Spaces or tabs stand between the two, so another kind of space can be a symbol. Blank
        lines are skipped.

        Args:
            s: The text. It may have a byte order mark and any kind of line end.

        Returns:
            The table. If no line has id 0, `<eps>` gets it.

        Raises:
            ValueError: A line is not a symbol and an id of 0 or more, or it repeats a symbol or
                an id. The message names the line.
        """
        if s.startswith("\ufeff"):  # a byte order mark, unless only an id follows it
            s = re.sub(r"^\ufeff(?![ \t]+\d+[ \t]*(\r|\n|$))", "", s)
        fields = s.split() if _PLAIN.fullmatch(s) else [x for e in symbol_entries(s) for x in e[1:]]
        symbols, ids = fields[::2], [*map(int, fields[1::2])]
        table = SymbolTable(eps=symbols[ids.index(0)] if 0 in ids else "<eps>")
        table._id2sym.update(zip(ids, symbols, strict=True))
        table._sym2id.update(zip(symbols, ids, strict=True))
        table._next_available_id = max(table._id2sym) + 1
        if not len(table._id2sym) == len(table._sym2id) == len(ids) + (0 not in ids):
            seen: set[object] = set() if 0 in ids else {"<eps>"}
            for number, symbol, index in symbol_entries(s):
                if symbol in seen or index in seen:
                    taken = f"symbol {symbol!r}" if symbol in seen else f"id {index}"
                    raise ValueError(f"line {number}: the {taken} is already in the table")
                seen |= {symbol, index}
        return table

    @staticmethod
    def from_file(filename: str | PathLike[str]) -> "SymbolTable":
        """Reads a table from a file of `symbol id` lines, as `from_str` does from text.

        Args:
            filename: A file in UTF-8, or in UTF-16 with a byte order mark. It may be gzipped.

        Returns:
            The table.

        Raises:
            OSError: The file cannot be read.
            ValueError: The file is damaged, is in another encoding, or has a bad line. The
                message names the file and the cause.
        """
        text = read_file(filename)
        try:
            return SymbolTable.from_str(text)
        except ValueError as error:
            raise ValueError(f"{filename}: {error}") from None

    def to_str(self) -> str:
        """Writes the table as text that `from_str` reads.

        Returns:
            A line of `symbol id` for each symbol, in the order of the ids.

        Raises:
            ValueError: A symbol is empty, or holds a space, a tab or a line end.
        """
        for symbol in self._sym2id:
            if not re.fullmatch(r"[^ \t\r\n]+", str(symbol)):
                raise ValueError(
                    f"the symbol {symbol!r} is empty or has a space, so it would not read back"
                )
        return "".join(f"{self._id2sym[index]} {index}\n" for index in self.ids)

    def to_file(self, filename: str | PathLike[str]) -> None:
        """Saves the text of `to_str` in UTF-8.

        Args:
            filename: The file to write. An existing one is overwritten.

        Raises:
            OSError: The file cannot be written.
            ValueError: A symbol is empty, or holds a space, a tab or a line end.
        """
        Path(filename).write_bytes(self.to_str().encode())

    def add(self, symbol: Hashable, index: int | None = None) -> int:
        """Adds a symbol, unless the table has it already.

        Args:
            symbol: The symbol.
            index: The id for a new symbol. The default is the highest id plus one.

        Returns:
            The symbol's id. A known symbol keeps its old one, whatever `index` is.

        Raises:
            ValueError: The symbol is new, and `index` is negative or taken.
        """
        if symbol not in self._sym2id:
            index = self._next_available_id if index is None else operator.index(index)
            if index < 0 or index in self._id2sym:
                raise ValueError(f"{symbol!r} cannot have id {index}, which is negative or taken")
            self._sym2id[symbol], self._id2sym[index] = index, symbol
            self._next_available_id = max(self._next_available_id, index + 1)
        return self._sym2id[symbol]

    def merge(self, other: "SymbolTable") -> "SymbolTable":
        """Joins two tables, and changes neither.

        Args:
            other: The second table.

        Returns:
            A new table with the pairs of both.

        Raises:
            ValueError: The tables disagree on a symbol or an id.
        """
        return SymbolTable(self._id2sym, other._sym2id, eps=self.eps)

    def get(self, k: object) -> Any:
        """Looks up an id or a symbol.

        Args:
            k: An `int` counts as an id. Anything else counts as a symbol.

        Returns:
            The id's symbol, or the symbol's id.

        Raises:
            KeyError: The table does not have `k`.
        """
        return self._id2sym[k] if isinstance(k, int) else self._sym2id[k]

    __getitem__ = get

    def __contains__(self, item: object) -> bool:
        """Tell whether the table has an id, for an int, or else a symbol."""
        return item in (self._id2sym if isinstance(item, int) else self._sym2id)

    def __len__(self) -> int:
        return len(self._id2sym)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolTable) and self._sym2id == other._sym2id

    @property
    def ids(self) -> list[int]:
        """All the ids, from the lowest."""
        return sorted(self._id2sym)

    @property
    def symbols(self) -> list[Any]:
        """All the symbols, sorted by their own order and not by id."""
        return sorted(self._sym2id)
