"""Reads an ARPA model, and scores sentences by it."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from k2grad.decoding.results import notify
from k2grad.ops.beam.arpa_lines import LineParser
from k2grad.ops.beam.ngrams import Order, follow_each, tabulate
from k2grad.runtime.arrays import Array
from k2grad.text import FilePath, NotText, count_newlines, read_blocks

MOST_NGRAMS = 30_000_000
_NEVER_LOG10 = -99  # ARPA's custom for a probability of 0
_NEVER = _NEVER_LOG10 * math.log(10)
_MOST_HEADER_BLOCKS = 4
_FEWEST_WORDS = 5  # a model with no more, its markers included, says nothing of other words
# Free text may come first, and may show any of these lines, though not all with their numbers.
_HEADER = re.compile(
    r"^[ \t]*\\data\\\s*((?:ngram[ \t]+\d+[ \t]*=[ \t]*\d+\s*)+)(?=\\1-grams:)", re.MULTILINE
)
_SECTION = re.compile(r"\\(?:(\d+)-grams:|end\\)(?=\s|$)")


class LanguageModel:
    """Words, and the table of their n-grams in natural logs. A word's id is its index."""

    def __init__(self, words: list[str], orders: Sequence[Order]) -> None:
        self.words, self._ids = words, {word.casefold(): i for i, word in enumerate(words)}
        self._ids.update({word: i for i, word in enumerate(words)})
        self.end, self.unknown = self._ids.get("</s>", -1), self._ids.get("<unk>", -1)
        # A hotword that the model lacks is as likely as its rarest word.
        rarest = orders[0].scores[orders[0].scores > _NEVER / 2].min(initial=0.0)
        self.grams = tabulate(orders, rarest)
        self.start = int(follow_each(self.grams, np.zeros(1), self.ids_of(["<s>"], -1))[1][0])
        # A model of few words cannot know that others are rare, and a search that believed it
        # would join words to pay for fewer. So a word that is spelled out gets this much back.
        unknown = float(self.scores_alone(np.array([self.unknown]))[0])
        floor = -2 * math.log(max(len(words) / _FEWEST_WORDS, 1))
        is_open = self.unknown >= 0 and unknown > _NEVER / 2
        self.refund = max(floor - unknown, 0.0) if is_open else 0.0

    @classmethod
    def uniform(cls, words: list[str]) -> "LanguageModel":
        """Any sequence, at no cost: log(1 / words) would make a long list drop some."""
        zeros = np.zeros(len(words))
        return cls(words, [Order(np.arange(len(words))[:, None], zeros, zeros)])

    def scores_alone(self, ids: Array) -> Array:
        return follow_each(self.grams, np.zeros(len(ids)), ids)[0]

    def ids_of(self, words: Sequence[str], absent: int) -> Array:
        ids = self._ids
        return np.array([ids.get(x, ids.get(x.casefold(), absent)) for x in words], np.int64)

    def log_probs(self, sentences: Sequence[Sequence[str]]) -> Array:
        """With their ends. -inf for one with a word that the model lacks, unless it has <unk>."""
        ids = [np.append(self.ids_of(words, self.unknown), self.end) for words in sentences]
        histories, totals = np.full(len(ids), self.start), np.zeros(len(ids))
        for column in map(np.array, itertools.zip_longest(*ids, fillvalue=-2)):
            scores, histories = follow_each(self.grams, histories, column)
            totals += np.select([column >= 0, column == -1], [scores, -np.inf])
        return totals


def read_arpa(path: FilePath) -> LanguageModel:
    blocks = read_blocks(path)
    try:
        counts, line, rest = _read_header(path, blocks)
    except NotText:
        raise ValueError(
            f"{path}: this is a binary file, such as KenLM's binary language model; give the ARPA "
            "file that it was built from"
        ) from None
    parser, left = LineParser(counts[0]), list(counts)
    parts = [[_parse(path, "", n + 1, 0, parser)] for n in range(len(counts))]
    for order, number, text in _sections(path, itertools.chain([rest], blocks), line):
        if not 0 < order <= len(counts):
            raise ValueError(f"{path}: line {number} starts {order}-grams, which \\data\\ lacks")
        parts[order - 1].append(_parse(path, text, order, number, parser))
        left[order - 1] -= len(parts[order - 1][-1].words)
        if left[order - 1] < 0:
            raise ValueError(f"{path}: it has more {order}-grams than its \\data\\ section says")
    for order in (order for order, count in enumerate(left, 1) if count):
        notify(f"{path}: it lacks {left[order - 1]} of the {order}-grams that \\data\\ counts")
    if "</s>" not in map(str.lower, parser.words):
        parts[0].append(_parse(path, "0 </s>", 1, 0, parser))

    # A word may be written both with its accents composed and with them apart.
    words: dict[str, int] = {}
    composed = (unicodedata.normalize("NFC", word) for word in parser.words)
    ids = np.array([words.setdefault(word, len(words)) for word in composed], np.int32)
    if len(words) < len(ids):
        parts = [[part._replace(words=ids[part.words]) for part in each] for each in parts]
    unigrams = np.concatenate([part.words[:, 0] for part in parts[0]])
    unlisted = np.argwhere(np.bincount(unigrams, minlength=len(words)) == 0)
    parts[0].append(Order(unlisted, *np.tile(np.array([[_NEVER], [0]], np.float32), len(unlisted))))
    orders = []
    while parts:
        orders.append(Order(*map(np.concatenate, zip(*parts.pop(0), strict=True))))
    orders[-1].backoffs[:] = 0  # no history is that long
    return LanguageModel(list(words), orders)


def _read_header(path: FilePath, blocks: Iterator[str]) -> tuple[list[int], int, str]:
    """The count of each order, and the text after them with the number of its first line."""
    text = ""
    for block in itertools.islice(filter(None, blocks), _MOST_HEADER_BLOCKS):
        if header := _HEADER.search(text := text + block):
            break
    else:
        if "\0" in text and not _HEADER.search(text.replace("\0", "")):  # UTF-16 with no mark
            raise NotText(path)
        raise ValueError(
            f"{path}: this is not an ARPA model, which has a line \\data\\, lines such as "
            "`ngram 1=5000`, and then \\1-grams:"
        )
    counts = {int(n): int(count) for n, count in re.findall(r"(\d+)\s*=\s*(\d+)", header[1])}
    if sorted(counts) != list(range(1, len(counts) + 1)):
        raise ValueError(f"{path}: its \\data\\ section must count each order from 1 up")
    if (total := sum(counts.values())) > MOST_NGRAMS:
        raise ValueError(
            f"{path}: it has {total:,} n-grams, and the limit is {MOST_NGRAMS:,}; prune it, as "
            "with SRILM's `ngram -prune` or KenLM's `lmplz --prune`"
        )
    line = text.count("\n", 0, header.end()) + 1
    return [counts[n] for n in sorted(counts)], line, text[header.end() :]


def _sections(path: FilePath, blocks: Iterator[str], line: int) -> Iterator[tuple[int, int, str]]:
    """Runs of lines, each with its order and the number of its first line."""
    order = 1
    for block in blocks:
        start = 0
        for title in _SECTION.finditer(block) if "\\" in block else ():
            if block[block.rfind("\n", 0, title.start()) + 1 : title.start()].strip():
                continue  # it is a word
            yield order, line, block[start : title.start()]
            if title[1] is None:
                sum(1 for _ in blocks)  # a compressed file's checksum comes last
                return
            line += count_newlines(block[start : title.start()])
            order, start = int(title[1]), title.end()
        # A file that was cut short is named as such, not by its broken last line.
        if block.endswith("\n"):
            yield order, line, block[start:]
        line += count_newlines(block[start:])
    raise ValueError(f"{path}: cannot read it as an ARPA model: it is cut short, with no \\end\\")


def _parse(path: FilePath, text: str, order: int, line: int, parser: LineParser) -> Order:
    if "\0" in text:
        raise NotText(path)
    data = f"{text}\n".encode()
    words, numbers, ends = parser.parse(data, order)
    for row in np.flatnonzero(np.isnan(numbers[0] + numbers[1])).tolist():  # such as -inf or 1e-05
        odd = data[data.rfind(b"\n", 0, ends[row]) + 1 : ends[row]]
        fields = odd.split()
        try:
            score, backoff = float(fields[0]), float([*fields, b"0"][order + 1])
        except (ValueError, IndexError):
            score = backoff = math.nan
        if not (score < 1e30 and backoff < 1e30 and len(fields) <= order + 2):
            line += data.count(b"\n", 0, ends[row])
            cause = f"line {line} is not a {order}-gram with scores: {odd.decode()!r}"
            raise ValueError(f"{path}: {cause}")
        numbers[:, row] = [_NEVER_LOG10 if x < -1e30 else x for x in (score, backoff)]
    return Order(words, *np.multiply(numbers, math.log(10), np.empty(numbers.shape, np.float32)))
