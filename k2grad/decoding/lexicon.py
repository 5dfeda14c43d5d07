"""Lists of words and of hotwords, and pronunciation lexicons."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence

from k2grad.decoding.results import notify
from k2grad.decoding.spelling import MARKER, Speller, Way, chain
from k2grad.decoding.tokens import Tokens
from k2grad.ops.beam.layout import CONTINUES, OPENS
from k2grad.text import FilePath, read_fields, read_text

_SILENCE = re.compile(r"[<\[!]?(sil|sp|spn|nsn|pau)[>\]]?", re.IGNORECASE)
_NUMBER = re.compile(r"\d+\.\d*|\.\d+|[01]")
_UNCOMMENTED = re.compile(r"^[^\S\n]*([^\s#].*)", re.MULTILINE)
_WEIGHTED = re.compile(r"(.*?)\s*(?<!\d):\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


def read_word_list(path: FilePath) -> list[str]:
    """A word a line, or a table of `word id` such as k2's words.txt."""
    lines = [(n, fields) for n, fields in read_fields(path) if not fields[0].startswith("#")]
    for number, fields in lines:
        if len(fields) > 2 or not all(map(str.isdecimal, fields[1:])):
            raise ValueError(f"{path}: line {number} must be one word, not {' '.join(fields)!r}")
    if not lines:
        raise ValueError(f"{path}: it holds no words")
    return [fields[0] for _, fields in lines]


def read_hotwords(source: FilePath | Iterable[str], usual: float) -> list[tuple[str, float]]:
    """Each phrase with its weight, which may end its line, after a colon."""
    if not isinstance(source, str | os.PathLike):
        lines = list(source)
    elif not (lines := _UNCOMMENTED.findall(unicodedata.normalize("NFC", read_text(source)))):
        notify(f"{source}: it holds no hotwords")
    phrases = []
    for line in filter(None, map(str.strip, lines)):
        weighted = _WEIGHTED.fullmatch(line)
        phrase, weight = (weighted[1], float(weighted[2])) if weighted else (line, usual)
        if not phrase or re.search(r"(^|\s):(\S|$)", phrase):
            raise ValueError(
                f"the hotword {line!r} must be words and then a number, as in WORD :4.0"
            )
        if not 0 <= weight < math.inf:
            raise ValueError(
                f"the weight of the hotword {phrase!r} must be 0 or more, not {weight}"
            )
        phrases.append((phrase, weight))
    if lists := [x for x, _ in phrases if re.search(r"[,;\t\u3001\uff0c\uff1b]\s*\w|\D:\w", x)]:
        notify(
            f"{len(lists)} of the hotwords look like lists, but a line counts only as a whole "
            f"phrase, so give each a line of its own, as in WORD or WORD :4.0; first, {lists[0]!r}"
        )
    return phrases


class Lexicon:
    """A `Speller` from lines of `word token token ...`, as Kaldi, CMUdict and flashlight write."""

    needs_pause = is_spaced = False

    def __init__(self, path: FilePath, tokens: Tokens) -> None:
        names = [unicodedata.normalize("NFC", symbol) for symbol in tokens.symbols]
        self._path, self._ids = path, {x: i for i, x in enumerate(names) if i != tokens.blank}
        self._folded_ids = {name.casefold(): i for name, i in self._ids.items()}
        self._separators = tokens.letters.pauses
        self.words: dict[str, list[list[int]]] = {}
        faults = []
        for number, fields in read_fields(path):
            if fields[0].startswith(";;;") or fields[0] == "#":
                continue
            try:
                self._add(fields)
            except ValueError as error:
                faults.append(f"line {number} {error}")
        if not self.words:
            raise ValueError("; ".join([f"{path}: it has no pronunciations to use", *faults[:1]]))
        if faults:
            notify(f"{path}: {len(faults)} of its lines are left out; first, {faults[0]}")

        self._folded: dict[str, list[list[int]]] = {}
        for word, spellings in self.words.items():
            self._folded.setdefault(word.casefold(), []).extend(spellings)
        real = (each for word, each in self.words.items() if not MARKER.fullmatch(word))
        spoken = {token for each in real for spelling in each for token in spelling}
        silences = (i for name, i in self._ids.items() if _SILENCE.fullmatch(name))
        self.pauses = [*self._separators, *(i for i in silences if i not in spoken)]
        self.pieces: list[tuple[int, Sequence[int]]] = [
            (OPENS, ()) if i in self.pauses else ((CONTINUES | OPENS) * (i in spoken), (i,))
            for i in range(len(names))
        ]

    def _add(self, fields: list[str]) -> None:
        word, names = re.sub(r"(?<=.)\(\d+\)$", "", fields[0]), fields[1:]
        if "#" in names and "#" not in self._ids:
            names = names[: names.index("#")]
        while names and names[0] not in self._ids and _NUMBER.fullmatch(names[0]):
            del names[0]  # the probabilities of a lexiconp.txt
        ids = (self._id_of(name) for name in names if not re.fullmatch(r"#\d+", name))
        spelling = [i for i in ids if i not in self._separators]
        if not spelling:
            raise ValueError(f"has no tokens after {word!r}")
        if spelling not in self.words.setdefault(word, []):
            self.words[word].append(spelling)

    def _id_of(self, name: str) -> int:
        """In either case, and without its digit of stress if the model has none."""
        for form in (name, name.rstrip("012")):
            if (found := self._ids.get(form, self._folded_ids.get(form.casefold()))) is not None:
                return found
        raise ValueError(f"has {name!r}, which is not one of the tokens")

    def units(self, word: str) -> list[list[int]]:
        word = unicodedata.normalize("NFC", word)
        return self.words.get(word) or self._folded.get(word.casefold(), [])

    spellings = units  # since a unit is a token here

    def cased(self, text: str) -> str:
        return text.casefold()

    def can_write(self, character: str) -> bool:
        return character == "'" or unicodedata.category(character)[0] in "LMN"

    def ways(self, text: str, opens: bool = True) -> list[Way]:
        return [chain(spelling) for spelling in self.units(text)]

    def fault(self, word: str) -> str:
        return f"{word!r} is not in {self._path}"


def speller_of(tokens: Tokens, lexicon: FilePath | None) -> Speller:
    if not isinstance(tokens, Tokens):
        raise TypeError(f"tokens must be a Tokens, not {type(tokens).__name__}")
    return tokens.letters if lexicon is None else Lexicon(lexicon, tokens)
