"""Words as people write them, with punctuation, accents, digits and notes in brackets."""

import contextlib
import importlib.util
import itertools
import re
import unicodedata
from collections.abc import Sequence
from unicodedata import normalize

from k2grad.decoding.spelling import Letters, Speller

ANYTHING = ""  # a part of a word that the tokens cannot spell
_BREAK, _UNSPELLED = " ", "\0"
_APOSTROPHES = dict.fromkeys(map(ord, "\u2019\u2018\u02bc\u2032`\u00b4"), "'")
_SPOKEN, _SILENT = "%&@#§", "|~^"  # unlike the other punctuation, and the other symbols
_NOTE = r"\[[^][]*\]|<[^<>]*>|\{[^{}]*\}"
_MOST_WORDS_OF_A_NOTE, _MOST_FORMS, _MOST_DIGITS = 6, 16, 15
_TAG = r"(?i)</?(?:[biuc]|em|strong|(?:font|span) [^<>]*|font|span)>|\{\\[^{}]*\}"
_NUMBER = r"([$£€]?)(\d{1,3}(?:,\d{3})+(?!\d)|\d+)(\.\d+)?((?i:st|nd|rd|th)\b)?"


def without_tags(text: str) -> str:
    """Less the marks of style that subtitles have, such as <i>."""
    return re.sub(_TAG, "", text)


def _number_forms(number: Sequence[str], language: str) -> list[str]:
    from num2words import num2words

    sign, whole, fraction, suffix = number
    digits, forms = whole.replace(",", ""), []
    kinds = ["ordinal"] if suffix else ["cardinal"] if fraction else ["cardinal", "year", "ordinal"]
    for kind in kinds if len(digits) <= _MOST_DIGITS else ():
        with contextlib.suppress(NotImplementedError, OverflowError):  # in some languages
            forms.append(
                num2words(digits + fraction if fraction else int(digits), lang=language, to=kind)
            )
    forms.append(" ".join(num2words(int(digit), lang=language) for digit in digits + fraction[1:]))
    if language.startswith("en"):
        forms += [form.replace(" and ", " ").replace("zero", "oh") for form in forms]
    return [f" {form} {sign}" for form in dict.fromkeys(forms)]


def spoken_forms(word: str, language: str) -> list[str]:
    """The word with its numbers in letters, in each usual way. It takes num2words."""
    numbers = re.findall(_NUMBER, word)
    if not numbers or not importlib.util.find_spec("num2words"):
        return []
    between = re.split(_NUMBER, word)[::5]
    choices = itertools.product(*(_number_forms(number, language) for number in numbers), [""])
    return [
        "".join(itertools.chain(*zip(between, choice, strict=True)))
        for choice in itertools.islice(choices, _MOST_FORMS)
    ]


def check_language(language: str) -> None:
    if language != "en":
        from num2words import CONVERTER_CLASSES

        if language not in CONVERTER_CLASSES:
            raise ValueError(f"the language must be one of {', '.join(CONVERTER_CLASSES)}")


def _plain(character: str, speller: Speller) -> str:
    kind = unicodedata.category(character)
    if character == "'" or kind == "Cf":
        return character if character == "'" and speller.can_write(character) else ""
    if character in _SILENT or (kind[0] in "PZ" and character not in _SPOKEN):
        return _BREAK
    unaccented = itertools.filterfalse(unicodedata.combining, normalize("NFKD", character))
    for form in (character, "".join(unaccented)):
        if all(map(speller.can_write, form)):
            return form
    return _UNSPELLED


def parts_of(word: str, speller: Speller) -> list[str]:
    """What is said of a word: the runs of letters between its punctuation, and ANYTHING."""
    text = re.sub(_NOTE, _UNSPELLED, normalize("NFC", word).translate(_APOSTROPHES))
    text = "".join(_plain(character, speller) for character in text)
    runs = (run.strip("'") for run in re.findall(f"{_UNSPELLED}|[^{_UNSPELLED}{_BREAK}]+", text))
    parts = (x if x != _UNSPELLED and speller.ways(x) else ANYTHING for x in runs if x)
    return [x for part, run in itertools.groupby(parts) for x in (run if part else [ANYTHING])]


def scored_words(text: str, speller: Speller) -> list[str]:
    """What an error rate compares: the same parts, in one case, and with what cannot be spelled."""
    text = normalize("NFC", without_tags(text)).translate(_APOSTROPHES)
    plain = (_plain(x, speller).replace(_UNSPELLED, x) for x in re.sub(_NOTE, _BREAK, text))
    return [word for run in "".join(plain).casefold().split() if (word := run.strip("'"))]


def plain_words(line: str, speller: Speller) -> list[str]:
    """A phrase in words that the tokens can spell, with ANYTHING for those that they cannot."""
    return [
        part
        for word in line.split()
        for part in ([word] if speller.units(word) else parts_of(word, speller))
    ]


def in_notes(words: Sequence[str]) -> set[int]:
    """The indexes of the words of notes such as [door slams]."""
    indexes: set[int] = set()
    for i in (i for i, word in enumerate(words) if word[0] in "[<{"):
        note = re.match(_NOTE, " ".join(words[i : i + _MOST_WORDS_OF_A_NOTE]))
        if note and " " in note[0]:
            indexes.update(range(i, i + note[0].count(" ") + 1))
    return indexes


def split_unspaced(word: str, letters: Letters) -> list[str]:
    """Where nothing marks the ends of words, as in Chinese, each token gets its own times."""
    word = normalize("NFC", word)
    for spelling in letters.spellings(word):
        texts = (letters.texts[token] for token in spelling)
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
