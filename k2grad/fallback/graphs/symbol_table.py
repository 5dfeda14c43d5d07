"""k2.SymbolTable."""

import operator
import re
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import Any

from k2grad.fallback.missing import PartOfK2
from k2grad.text import read_file, symbol_entries


class SymbolTable(PartOfK2):
    """Symbols and their ids, looked up in either direction. Id 0 is epsilon."""

    def __init__(
        self,
        _id2sym: dict[int, Any] | None = None,
        _sym2id: dict[Any, int] | None = None,
        _next_available_id: int = 1,
        eps: Hashable = "<eps>",
    ) -> None:
        self.eps = eps
        self._id2sym: dict[int, Any] = {0: eps}
        self._sym2id: dict[Any, int] = {eps: 0}
        self._next_available_id = 1
        for symbol, index in [
            *((s, i) for i, s in (_id2sym or {}).items()),
            *(_sym2id or {}).items(),
        ]:
            if self.add(symbol, index) != index:
                raise ValueError(f"{symbol!r} is given two ids")

    def __class_getitem__(cls, _: Any) -> type:
        return cls

    @staticmethod
    def from_str(s: str) -> "SymbolTable":
        """Lines of `symbol id`."""
        entries = symbol_entries(s)
        zeros = [(number, symbol) for number, symbol, index in entries if index == 0]
        eps_line, eps = zeros[0] if zeros else (0, "<eps>")
        table = SymbolTable(eps=eps)
        for number, symbol, index in entries:
            if number != eps_line and (symbol in table or index in table):
                taken = f"symbol {symbol!r}" if symbol in table else f"id {index}"
                raise ValueError(f"line {number}: the {taken} is already in the table")
            table.add(symbol, index)
        return table

    @staticmethod
    def from_file(filename: str | PathLike[str]) -> "SymbolTable":
        text = read_file(filename)
        try:
            return SymbolTable.from_str(text)
        except ValueError as error:
            raise ValueError(f"{filename}: {error}") from None

    def to_str(self) -> str:
        for symbol in self._sym2id:
            if not re.fullmatch(r"[^ \t\r\n]+", str(symbol)):
                raise ValueError(
                    f"the symbol {symbol!r} is empty or has a space, so it would not read back"
                )
        return "".join(f"{self._id2sym[index]} {index}\n" for index in self.ids)

    def to_file(self, filename: str | PathLike[str]) -> None:
        Path(filename).write_bytes(self.to_str().encode())

    def add(self, symbol: Hashable, index: int | None = None) -> int:
        """The symbol's id: its old one if it has one, else `index` or the next that is free."""
        if symbol not in self._sym2id:
            index = self._next_available_id if index is None else operator.index(index)
            if index < 0 or index in self._id2sym:
                raise ValueError(f"{symbol!r} cannot have id {index}, which is negative or taken")
            self._sym2id[symbol], self._id2sym[index] = index, symbol
            self._next_available_id = max(self._next_available_id, index + 1)
        return self._sym2id[symbol]

    def merge(self, other: "SymbolTable") -> "SymbolTable":
        return SymbolTable(self._id2sym, other._sym2id, eps=self.eps)

    def get(self, k: Any) -> Any:
        return self._id2sym[k] if isinstance(k, int) else self._sym2id[k]

    __getitem__ = get

    def __contains__(self, item: Any) -> bool:
        return item in (self._id2sym if isinstance(item, int) else self._sym2id)

    def __len__(self) -> int:
        return len(self._id2sym)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolTable) and self._sym2id == other._sym2id

    @property
    def ids(self) -> list[int]:
        return sorted(self._id2sym)

    @property
    def symbols(self) -> list[Any]:
        return sorted(self._sym2id)
