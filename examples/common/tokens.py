"""A CTC model's token set: spelling words in it, and reading words back."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from common.files import read_text
from k2grad.text import symbol_entries

BLANKS = ("<blk>", "<blank>", "<pad>", "[pad]", "<eps>")
WORD_ENDS, WORD_START = ("|", "<space>", " "), "▁"


class Tokens:
    """The symbols of a model's columns, with the blank swapped to 0, where k2 wants it."""

    def __init__(
        self, symbols: Sequence[str], blank: int | None = None, boundary: str | None = None
    ) -> None:
        if blank is None:
            lowered = [symbol.lower() for symbol in symbols]
            named = [lowered.index(name) for name in BLANKS if name in lowered]
            blank = named[0] if named and 0 not in named else 0
        self._columns = list(range(len(symbols)))
        self._columns[0], self._columns[blank] = blank, 0
        self.symbols = [symbols[column] for column in self._columns]
        self._ids = {unicodedata.normalize("NFC", s): i for i, s in enumerate(self.symbols) if i}
        self._longest = max(map(len, self.symbols))
        if boundary is None and any(symbol.startswith(WORD_START) for symbol in self._ids):
            boundary = WORD_START
        self.boundary = boundary or next((mark for mark in WORD_ENDS if mark in self._ids), None)
        # The token that stands between words, for a model that has one.
        self.separator = self._ids.pop(self.boundary) if self.boundary in WORD_ENDS else None

    @classmethod
    def read(cls, path: Path) -> "Tokens":
        """Lines of `token id`, in any order, or of one token each; or a vocab.json."""
        table = _read_vocabulary(path) if path.suffix == ".json" else read_symbols(path)
        # k2's tables end with #0, #1 and so on, which only graphs use.
        ids = [i for i, symbol in table.items() if not re.fullmatch(r"#\d+", symbol)]
        for missing in sorted(set(range(max(len(ids), 2))) - set(ids)):
            raise ValueError(f"{path}: no token has id {missing}")
        return cls([table[i] for i in range(len(ids))])

    def __len__(self) -> int:
        return len(self.symbols)

    def arrange(self, scores: Tensor) -> Tensor:
        """(T, C) in the model's order -> log-probabilities in the order of `symbols`."""
        if scores.shape[1] != len(self):
            raise ValueError(
                f"it has shape {tuple(scores.shape)}, but (frames, {len(self)}) is needed for "
                f"{len(self)} tokens; is this the right token set?"
            )
        log_probs = scores[:, self._columns].float().log_softmax(1)
        for frame in log_probs.isnan().any(1).nonzero().flatten().tolist():
            raise ValueError(f"frame {frame} has NaN, +inf or no finite score")
        return log_probs

    def spell(self, word: str) -> list[int]:
        """The longest token that fits, again and again, in whichever case the model has."""
        rest, ids = unicodedata.normalize("NFC", word), []
        if self.boundary == WORD_START:
            rest = WORD_START + rest
        while rest:
            for size in range(min(len(rest), self._longest), 0, -1):
                cases = rest[:size], rest[:size].upper(), rest[:size].lower()
                if found := [self._ids[case] for case in cases if case in self._ids]:
                    break
            else:
                raise ValueError(
                    f"the character {rest[0]!r} (U+{ord(rest[0]):04X}) in {word!r} is outside the "
                    "token set"
                )
            ids.append(found[0])
            rest = rest[size:]
        return ids

    def spell_all(self, words: Sequence[str]) -> list[int]:
        """With the separator after every word, the last too."""
        end = [] if self.separator is None else [self.separator]
        return [token for word in words for token in self.spell(word) + end]

    def words_of(self, labels: Tensor) -> list[str]:
        """A label a frame -> words. With no mark between words, each token is one."""
        symbols = [self.symbols[i] for i in labels.unique_consecutive().tolist() if i > 0]
        return "".join(symbols).replace(self.boundary, " ").split() if self.boundary else symbols


def _read_vocabulary(path: Path) -> dict[int, str]:
    text = read_text(path)
    try:
        return {int(i): symbol for symbol, i in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise ValueError(f"{path}: this is not a JSON object of tokens and their ids") from None


def read_symbols(path: Path) -> dict[int, str]:
    """A table of `symbol id` lines. If no line has an id, the lines count from 0."""
    text, table = unicodedata.normalize("NFC", read_text(path)), dict[int, str]()
    try:
        for number, symbol, i in symbol_entries(text, ids_optional=True):
            if table.setdefault(i, symbol) != symbol:
                raise ValueError(f"line {number} gives id {i} a second symbol")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return table
