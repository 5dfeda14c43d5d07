"""Words as people write them, with punctuation, accents, digits and notes in brackets."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from k2grad.decoding.spelling import Letters, Speller

ANYTHING = ""  # a part of a word that the tokens cannot spell
_BREAK, _UNSPELLED = " ", "\0"
_APOSTROPHES = dict.fromkeys(map(ord, "\u2019\u2018\u02bc\u2032`\u00b4"), "'")
_SPOKEN, _SILENT = "%&@#§", "|~^"  # unlike the other punctuation, and the other symbols
_NOTE = r"\[[^][]*\]|<[^<>]*>|\{[^{}]*\}"
_MOST_WORDS_OF_A_NOTE = 6


def _plain(character: str, speller: Speller) -> str:
    kind = unicodedata.category(character)
    if character == "'" or kind == "Cf":
        return character if character == "'" and speller.can_write(character) else ""
    if character in _SILENT or (kind[0] in "PZ" and character not in _SPOKEN):
        return _BREAK
    unaccented = (
        x for x in unicodedata.normalize("NFKD", character) if not unicodedata.combining(x)
    )
    for form in (character, "".join(unaccented)):
        if all(map(speller.can_write, form)):
            return form
    return _UNSPELLED


def parts_of(word: str, speller: Speller) -> list[str]:
    """What is said of a word: the runs of letters between its punctuation, and ANYTHING."""
    text = re.sub(_NOTE, _UNSPELLED, unicodedata.normalize("NFC", word).translate(_APOSTROPHES))
    text = "".join(_plain(character, speller) for character in text)
    runs = (run.strip("'") for run in re.findall(f"{_UNSPELLED}|[^{_UNSPELLED}{_BREAK}]+", text))
    parts = (x if x != _UNSPELLED and speller.ways(x) else ANYTHING for x in runs if x)
    return [x for part, run in itertools.groupby(parts) for x in (run if part else [ANYTHING])]


def plain_words(line: str, speller: Speller) -> list[str]:
    """A phrase in words that the tokens can spell, with ANYTHING for those that they cannot."""
    return [
        part
        for word in line.split()
        for part in ([word] if speller.units(word) else parts_of(word, speller))
    ]


def in_notes(words: Sequence[str]) -> set[int]:
    """The places of the words of notes such as [door slams]."""
    places: set[int] = set()
    for i in (i for i, word in enumerate(words) if word[0] in "[<{"):
        note = re.match(_NOTE, " ".join(words[i : i + _MOST_WORDS_OF_A_NOTE]))
        if note and " " in note[0]:
            places.update(range(i, i + note[0].count(" ") + 1))
    return places


def split_unspaced(word: str, letters: Letters) -> list[str]:
    """Where nothing marks the ends of words, as in Chinese, each token gets its own times."""
    word = unicodedata.normalize("NFC", word)
    if letters.ways(word):
        texts = (letters.texts[token] for token in letters.spellings(word)[0])
        ends = list(itertools.accumulate(len(text.decode(errors="replace")) for text in texts))
        if ends[-1] == len(word):
            return [word[start:end] for start, end in itertools.pairwise([0, *ends])]
    units: list[str] = []
    said: list[str] = []  # of the last unit
    for unit in re.findall(f"{_NOTE}|.", word):
        parts = [unit] if letters.ways(unit) else parts_of(unit, letters)
        if units and (not parts or not said or parts == said == [ANYTHING]):
            units[-1] += unit
        else:
            units.append(unit)
        said = parts or said
    return units
