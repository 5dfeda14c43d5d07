"""The ways in which tokens can say a word: by their letters, or by a lexicon."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

from k2grad.decoding.token_files import Tokenizer
from k2grad.ops.beam.layout import CONTINUES, OPENS

WORD_START, WORD_PIECE = "▁", "##"
MARKER = re.compile(r"<.*>|\[.*\]|#\d+|!SIL")  # what tables hold besides words
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Arcs (from, to, token), sorted. Every one lies on a path from 0 to the last one's end.
Way: TypeAlias = list[tuple[int, int, int]]


def chain(tokens: Iterable[int]) -> Way:
    return [(i, i + 1, token) for i, token in enumerate(tokens)]


class Speller(Protocol):
    pauses: list[int]  # the tokens that stand between words
    needs_pause: bool  # whether one of those must
    is_spaced: bool  # whether the tokens show where words end
    pieces: list[tuple[int, Sequence[int]]]  # each token's roles and units, for the search

    def cased(self, text: str) -> str:
        """In the one case that counts."""

    def can_write(self, character: str) -> bool: ...

    def ways(self, text: str, opens: bool = True) -> list[Way]:
        """For a word, or else for a later part of one. There are none if it cannot be said."""

    def units(self, word: str) -> Sequence[Sequence[int]]:
        """Its spellings in the search's tree."""

    def spellings(self, word: str) -> list[list[int]]:
        """Its usual tokens, if it has any."""

    def fault(self, word: str) -> str:
        """Why it has none."""


class _Cases(dict[int, str]):
    """For str.translate: each character in whichever case the tokens have."""

    def __init__(self, alphabet: set[str]) -> None:
        self.alphabet = alphabet

    def __missing__(self, code: int) -> str:
        own = chr(code)
        cases = own, own.upper(), own.lower(), own.casefold()
        self[code] = next((case for case in cases if set(case) <= self.alphabet), own)
        return self[code]


class Letters:
    """A token stands for the bytes of its text, after a space if it opens a word."""

    def __init__(
        self, symbols: Sequence[str], blank: int, boundary: str | None, tokenizer: Tokenizer | None
    ) -> None:
        names = [unicodedata.normalize("NFC", symbol) for symbol in symbols]
        self._by_name = {name: i for i, name in enumerate(names) if i != blank}
        self._tokenizer, self.is_spaced = tokenizer, boundary is not None
        self.needs_pause = boundary in self._by_name and boundary not in (WORD_START, WORD_PIECE)
        self.pauses = [self._by_name[boundary]] if boundary and self.needs_pause else []
        self._lead = b" " if self.is_spaced and not self.needs_pause else b""

        self.texts = [b"" if i == blank else self._text(x, boundary) for i, x in enumerate(names)]
        self._by_text = {text: i for i, text in enumerate(self.texts) if text}
        self._prefixes = {text[:n] for text in self._by_text for n in range(1, len(text) + 1)}
        plain = (self.texts[i] for name, i in self._by_name.items() if not MARKER.fullmatch(name))
        self.alphabet = alphabet = set(b"".join(plain).decode(errors="ignore")) - {" "}
        self._cases = _Cases(alphabet)
        self._has_both_cases = any(x.isupper() and x.lower() in alphabet for x in alphabet)
        inner = CONTINUES if self.is_spaced else CONTINUES | OPENS
        self.pieces: list[tuple[int, Sequence[int]]] = [
            (OPENS, x[1:]) if x.startswith(b" ") else (inner * bool(x), x) for x in self.texts
        ]

    @functools.cached_property
    def _single_bytes(self) -> bytes:
        return b"".join(text for text in self._by_text if len(text) == 1)

    def _text(self, name: str, boundary: str | None) -> bytes:
        if byte := _BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        if boundary == WORD_PIECE:
            name = name[2:] if name.startswith(boundary) and name[2:] else " " + name
        elif boundary and (name == boundary or not self.needs_pause):
            name = name.replace(boundary, " ")
        return name.encode(errors="replace")

    def can_write(self, character: str) -> bool:
        return set(character.translate(self._cases)) <= self.alphabet

    def cased(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        return text if text in self._by_name and MARKER.match(text) else text.translate(self._cases)

    def forms(self, text: str) -> list[str]:
        """As written, and then as a model that has both cases might write it."""
        if not self._has_both_cases:
            return [self.cased(text)]
        cases = text, text.lower(), text.capitalize(), text.upper()
        return list(dict.fromkeys(map(self.cased, cases)))

    def _arcs(self, data: bytes) -> Way:
        """Every way to cut the bytes into tokens."""
        arcs, reached = [], {0}
        for start in range(len(data)):
            for end in range(start + 1, len(data) + 1) if start in reached else ():
                if (text := data[start:end]) not in self._prefixes:
                    break
                if text in self._by_text:
                    arcs.append((start, end, self._by_text[text]))
                    reached.add(end)
        useful, leading = [], {len(data)}
        for arc in reversed(arcs):
            if arc[1] in leading:
                useful.append(arc)
                leading.add(arc[0])
        return useful[::-1]

    def _tokenized(self, text: str) -> Way:
        """Empty where the tokenizer falls back on <unk> or on what the model has no column for."""
        names = self._tokenizer(text) if self._tokenizer else ()
        if any(name not in self._by_name or name.lower() in ("<unk>", "[unk]") for name in names):
            return []
        tokens = [self._by_name[name] for name in names if self._by_name[name] not in self.pauses]
        return chain(tokens) if any(self.texts[token].strip() for token in tokens) else []

    def ways(self, text: str, opens: bool = True) -> list[Way]:
        ways = (
            (opens and self._tokenized(form))
            or self._arcs(self._lead * opens + form.encode(errors="replace"))
            for form in self.forms(text)
        )
        return [way for way in ways if way]

    def units(self, word: str) -> list[Sequence[int]]:
        data = self.cased(word).encode(errors="replace")
        whole = self._lead + data
        can_say = not whole.strip(self._single_bytes) or self._arcs(whole)
        return [data] if data and b" " not in data and can_say else []

    def spellings(self, word: str) -> list[list[int]]:
        """The tokenizer's, or else each time the longest token that lets the rest be spelled."""
        for way in self.ways(word):
            longest, tokens, at = {start: (end, token) for start, end, token in way}, [], 0
            while at in longest:
                at, token = longest[at]
                tokens.append(token)
            return [tokens]
        return []

    def fault(self, word: str) -> str:
        for odd in (x for x in unicodedata.normalize("NFC", word) if not self.can_write(x)):
            return f"the character {odd!r} (U+{ord(odd):04X}) in {word!r} is outside the token set"
        return f"the tokens cannot be joined into {word!r}"
