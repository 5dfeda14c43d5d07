"""Reads graphs in k2's and OpenFst's text formats. Every error names its line."""

import re
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from k2grad.backend import arcs as flat
from k2grad.backend.interface import Arcs
from k2grad.fallback.kernels.tokens import CLOSE, INTEGER, OPEN, OTHER, tokenize
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import MAX_UNUSED_STATES
from k2grad.fallback.tensors.shape import shape_from_sizes
from k2grad.runtime.arrays import Array, ranges_of
from k2grad.text import unix_lines

_STATE = "a state"
_WORD = re.compile(rb"[^\s\[\]]+")
_NUMBER = re.compile(rb"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)


class _Text:
    """Text cut into tokens and fields. A list in brackets is one field."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"the graph's text must be a str, not {type(text).__name__}")
        self._text = unix_lines(text.removeprefix("\ufeff"))
        data = self._text.replace("\xa0", " ").encode(errors="replace") + b"\n"
        most = len(data) if b"[" in data or b"]" in data else len(data) // 2
        tokens = [np.empty(most, dtype) for dtype in (np.uint8, np.float64, np.int32, np.int64)]
        count = tokenize(np.frombuffer(data, np.uint8), *tokens)
        self._kinds, self._values, self._lines, starts = (part[:count] for part in tokens)
        for token in np.flatnonzero(self._kinds == OTHER).tolist():
            (word,) = _WORD.findall(
                data, starts[token], starts[token + 1] if token + 1 < len(starts) else len(data)
            )
            if not _NUMBER.fullmatch(word):
                self.fail(token, f"{word.decode()[:40]!r} is not a number")
            self._values[token] = float(word)

        self._closes, self.fields = np.flatnonzero(self._kinds == CLOSE), np.arange(len(starts))
        opens = self._kinds == OPEN
        if len(self._closes) or opens.any():
            depth = np.cumsum(opens.astype(np.int8) - (self._kinds == CLOSE))
            ends_line = np.diff(self._lines, append=-1) != 0
            unbalanced = (depth < 0) | (depth > 1) | (ends_line & (depth != 0))
            self.require(~unbalanced, self.fields, "the brackets do not balance")
            self.fields = np.flatnonzero(np.r_[0, depth[:-1]] == 0)
        lines = np.concatenate([[-1], self._lines[self.fields], [-2]], dtype=np.int32)
        splits = (lines[1:] != lines[:-1]).nonzero()[0]
        self.line_starts, self.line_sizes = splits[:-1], splits[1:] - splits[:-1]

    def fail(self, token: int, cause: str) -> NoReturn:
        line = self._lines[token]
        shown = self._text.split("\n", line + 1)[line].strip()[:100]
        raise ValueError(f"line {line + 1} ({shown!r}): {cause}")

    def require(self, holds: Array, tokens: Array, cause: str) -> None:
        if np.count_nonzero(holds) < len(holds):
            self.fail(tokens[np.argmin(holds)], cause)

    def column(self, lines: Array, index: int) -> Array:
        """The token that starts a field, on each of the lines that are not blank."""
        tokens: Array = self.fields[self.line_starts[lines] + index]
        return tokens

    def integers(self, tokens: Array, what: str) -> Array:
        """A label may be written as a float, as tools that keep labels in float arrays do."""
        values, kinds = self._values[tokens], self._kinds[tokens]
        is_integer = kinds == INTEGER
        if what != _STATE and not is_integer.all():
            is_integer = (kinds != OPEN) & (values == np.floor(values))
        is_integer &= np.abs(values) <= flat.MAX_INT32
        self.require(is_integer, tokens, f"{what} must be an integer that fits 32 bits")
        return np.asarray(values, np.int32)

    def scores(self, lines: Array, index: int) -> Array:
        """Field `index` of each line, or 0 where the line ends before it."""
        scores, given = np.zeros(len(lines), np.float32), self.line_sizes[lines] > index
        tokens = self.column(lines[given], index)
        self.require(self._kinds[tokens] != OPEN, tokens, "the score must be a number")
        with np.errstate(over="ignore"):
            scores[given] = self._values[tokens]
        return scores

    def lists(self, tokens: Array) -> RaggedTensor:
        self.require(
            self._kinds[tokens] == OPEN, tokens, "a ragged label must be a list, as in [ 1 2 ]"
        )
        sizes = self._closes[np.searchsorted(self._closes, tokens)] - tokens - 1
        members = ranges_of(sizes, tokens + 1)
        shape = shape_from_sizes(sizes)
        return RaggedTensor(shape, torch.from_numpy(self.integers(members, "a ragged label")))


def _check_k2_format(text: _Text, is_arc: Array, source: Array, dest: Array, label: Array) -> int:
    """Returns the final state."""
    firsts = text.column(np.arange(len(is_arc)), 0)
    text.require(
        is_arc[:-1], firsts, "the final state must be on the last line, and be the only one"
    )
    text.require(~is_arc[-1:], firsts[-1:], "the last line must hold just the final state")
    final = int(source[-1])
    if len(source) > 1:
        text.require(source[:1] == 0, firsts, "the first arc must leave the start state, 0")
    text.require(np.diff(source[:-1]) >= 0, firsts[1:], "arcs must be ordered by source state")
    within = (np.maximum(source, dest) <= final)[:-1]
    text.require(within, firsts, f"the final state, {final}, must have the highest number")
    rule = f"exactly the arcs into the final state, {final}, must have label -1"
    text.require(((label == -1) == (dest == final))[:-1], firsts, rule)
    return final


def parse(
    s: str, num_aux_labels: int, num_ragged_labels: int, openfst: bool
) -> tuple[Arcs, list[Tensor | RaggedTensor]]:
    """The arcs and the attributes of a graph, in the formats that `Fsa.from_str` describes."""
    text, width = _Text(s), 3 + num_aux_labels + num_ragged_labels
    lines = np.arange(len(text.line_sizes))
    firsts = text.column(lines, 0)
    is_arc = text.line_sizes > (2 if openfst else 1)
    text.require(
        ~is_arc | (text.line_sizes == width) | (text.line_sizes == width + 1),
        firsts,
        f"an arc has {width} fields and then its score; check acceptor and num_aux_labels",
    )
    arc_lines = lines[is_arc]
    # A row a line: a final state starts out as an arc with label -1.
    table = np.full((len(lines), 3 + num_aux_labels), -1, np.int32)
    table[:, 0] = text.integers(firsts, _STATE)
    for index in range(1, table.shape[1]):
        what = _STATE if index == 1 else "a label"
        table[is_arc, index] = text.integers(text.column(arc_lines, index), what)
    source, dest, label = table[:, :3].T
    highest = np.maximum(source, dest)
    text.require((source >= 0) & ((dest >= 0) | ~is_arc), firsts, "a state cannot be negative")
    limit = 2 * len(lines) + MAX_UNUSED_STATES
    text.require(highest < limit, firsts, f"with so few arcs, states must be below {limit}")
    lowest = 0 if openfst else -1
    text.require((label >= lowest) | ~is_arc, firsts, f"a label cannot be below {lowest}")
    scores = np.zeros(len(lines), np.float32)
    scores[is_arc] = text.scores(arc_lines, width)

    order, final = arc_lines, -1
    if len(lines) and openfst:
        if is_arc.all():
            text.fail(firsts[-1], "the text ends with no final state")
        scores[~is_arc] = text.scores(lines[~is_arc], 1)
        scores, final, start = -scores, int(highest.max()) + 1, int(source[0])
        dest[~is_arc] = final
        states = table[:, :2]
        states[:] = np.where(states == start, 0, np.where(states == 0, start, states))
        order = np.lexsort((~is_arc, source))
        order = order[(is_arc | (scores != -np.inf))[order]]  # OpenFst's line for a dead end
        final -= not len(order)
    elif len(lines):
        final = _check_k2_format(text, is_arc, source, dest, label)

    values = np.column_stack([table[:, :3], scores.view(np.int32)])[order]
    arcs = flat.arcs_from_sizes(values, [final + 1], [len(order)])
    rows = torch.from_numpy(np.where(is_arc, is_arc.cumsum() - 1, -1)[order])
    plain = [torch.from_numpy(table[order, index]) for index in range(3, table.shape[1])]
    lists = [text.lists(text.column(arc_lines, i))[rows] for i in range(table.shape[1], width)]
    return arcs, [*plain, *lists]
