"""Reads an ARPA model, and scores sentences by it."""

import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from k2grad.decoding.results import notify
from k2grad.ops.beam.ngrams import Order, follow_each, tabulate
from k2grad.runtime.arrays import Array
from k2grad.text import FilePath, NotText, read_blocks

MOST_NGRAMS = 30_000_000
_NEVER = -99 * math.log(10)  # ARPA's custom for a probability of 0
_FEWEST_WORDS = 5  # a model with no more, its markers included, says nothing of other words
# Free text may come first, and may show any of these lines, though not all with their numbers.
_HEADER = re.compile(
    r"^[ \t]*\\data\\\s*((?:ngram[ \t]+\d+[ \t]*=[ \t]*\d+\s*)+)(?=\\1-grams:)", re.MULTILINE
)
_SECTION = re.compile(r"\\(?:(\d+)-grams:|end\\)(?=\s|$)")


class LanguageModel:
    """Words, and the table of their n-grams in natural logs. A word's id is its place."""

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
        self.refund = (
            max(floor - unknown, 0.0) if self.unknown >= 0 and unknown > _NEVER / 2 else 0.0
        )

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
    blocks = (unicodedata.normalize("NFC", block) for block in read_blocks(path))
    try:
        counts, line, rest = _read_header(path, next(filter(None, blocks), ""))
    except NotText:
        raise ValueError(
            f"{path}: this is a binary file, such as KenLM's binary language model; give the ARPA "
            "file that it was built from"
        ) from None
    ids: dict[bytes, int] = defaultdict(itertools.count().__next__)
    parts: list[list[Order]] = [[_parse(path, "", n + 1, 0, ids)] for n in range(len(counts))]
    left = list(counts)
    for order, number, text in _sections(path, itertools.chain([rest], blocks), line):
        if not 0 < order <= len(counts):
            raise ValueError(f"{path}: line {number} starts {order}-grams, which \\data\\ lacks")
        parts[order - 1].append(_parse(path, text, order, number, ids))
        left[order - 1] -= len(parts[order - 1][-1].words)
        if left[order - 1] < 0:
            raise ValueError(f"{path}: it has more {order}-grams than its \\data\\ section says")
    for order in (order for order, count in enumerate(left, 1) if count):
        notify(f"{path}: it lacks {left[order - 1]} of the {order}-grams that \\data\\ counts")
    if b"</s>" not in map(bytes.lower, ids):
        parts[0].append(_parse(path, "0 </s>", 1, 0, ids))

    orders = []
    while parts:
        orders.append(Order(*map(np.concatenate, zip(*parts.pop(0), strict=True))))
    orders[-1].backoffs[:] = 0  # no history is that long
    unlisted = np.flatnonzero(np.bincount(orders[0].words[:, 0], minlength=len(ids)) == 0)
    never = Order(unlisted[:, None], *np.tile(np.array([[_NEVER], [0]], np.float32), len(unlisted)))
    orders[0] = Order(*map(np.concatenate, zip(orders[0], never, strict=True)))
    return LanguageModel([word.decode() for word in ids], orders)


def _read_header(path: FilePath, text: str) -> tuple[list[int], int, str]:
    """The count of each order, and the text after them with the number of its first line."""
    if not (header := _HEADER.search(text)):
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
        for title in _SECTION.finditer(block):
            if block[block.rfind("\n", 0, title.start()) + 1 : title.start()].strip():
                continue  # it is a word
            yield order, line, block[start : title.start()]
            if title[1] is None:
                sum(1 for _ in blocks)  # a compressed file's checksum comes last
                return
            line += block.count("\n", start, title.start())
            order, start = int(title[1]), title.end()
        # A file that was cut short is named as such, not by its broken last line.
        if block.endswith("\n"):
            yield order, line, block[start:]
        line += block.count("\n", start)
    raise ValueError(f"{path}: cannot read it as an ARPA model: it is cut short, with no \\end\\")


def _parse(path: FilePath, text: str, order: int, line: int, ids: dict[bytes, int]) -> Order:
    """As bytes, which split only at ASCII spaces, so that a word can hold a wide one."""
    if "\0" in text:
        raise NotText(path)
    data = f"\n{text}\n".encode()
    fields, codes = np.array(data.split(), object), np.frombuffer(data, np.uint8)
    is_gap = (codes == ord(" ")) | ((codes >= ord("\t")) & (codes <= ord("\r")))
    firsts = np.searchsorted(
        np.flatnonzero(is_gap[:-1] > is_gap[1:]), np.flatnonzero(codes == ord("\n"))
    )
    sizes = np.diff(firsts)
    starts, sizes = firsts[:-1][sizes > 0], sizes[sizes > 0]
    numbers, backs_off = np.zeros((2, len(starts))), sizes == order + 2
    try:
        numbers[0], numbers[1, backs_off] = fields[starts], fields[starts[backs_off] + order + 1]
    except ValueError:
        numbers[:] = np.nan
    if not (numbers < 1e30).all() or not (backs_off | (sizes == order + 1)).all():
        for number, each in enumerate(text.split("\n"), line):
            if not _is_ngram(each.encode().split(), order):
                raise ValueError(
                    f"{path}: line {number} is not a {order}-gram with scores: {each!r}"
                )
    words = fields[(starts[:, None] + np.arange(1, order + 1)).ravel()].tolist()
    numbered = np.fromiter(map(ids.__getitem__, words), np.int32, len(words))
    scores = np.where(numbers < -1e30, _NEVER, numbers * math.log(10)).astype(np.float32)
    return Order(numbered.reshape(-1, order), *scores)


def _is_ngram(fields: list[bytes], order: int) -> bool:
    try:
        numbers = [float(field) for field in fields[:1] + fields[order + 1 :]]
    except ValueError:
        return False
    return not fields or (order < len(fields) <= order + 2 and all(x < 1e30 for x in numbers))
