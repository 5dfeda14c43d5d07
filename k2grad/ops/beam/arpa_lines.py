"""Parses the lines of an ARPA file's n-grams, and gives each word an id when it first appears."""

import numpy as np

from k2grad.ops.beam.layout import uint64
from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64

_NEWLINE, _SPACE, _MINUS, _POINT, _ZERO = b"\n -.0"
# As in KenLM, a word is known by a hash of 64 bits. `link` is the next in its bucket, or -1.
_WORD = np.dtype([("hash", np.int64), ("link", np.int32), ("start", np.int32), ("end", np.int64)])


@inlined
def _is_space(byte: int) -> bool:
    """Only ASCII's, so that a word can hold a wide one."""
    return byte <= _SPACE and (byte == _SPACE or 9 <= byte <= 13)


@inlined
def _decimal(data: Array, at: int) -> tuple[float, int]:
    """A field's value, or NaN if it is no plain decimal; and the field's end."""
    is_negative = data[uint64(at)] == _MINUS
    start, point, digits, scale = at + is_negative, -1, 0, 1.0
    at = start
    while not _is_space(data[uint64(at)]):
        digit = int64(data[uint64(at)]) - _ZERO
        if 0 <= digit <= 9 and at - start < 18:  # later decimals would not fit, and do not matter
            digits, scale = 10 * digits + digit, scale * (1 if point < 0 else 10)
        elif digit == _POINT - _ZERO and point < 0:
            point = at
        elif point < 0 or not 0 <= digit <= 9:
            scale = np.nan
        at += 1
    has_digits = at - start > (point >= 0)
    return (-digits if is_negative else digits) / scale if has_digits else np.nan, at


@borrowing_kernel
def _parse(
    data: Array, buckets: Array, words: Array, size: int, ids: Array, numbers: Array, ends: Array
) -> tuple[int, int]:
    """Returns the number of rows, and that of the words so far."""
    at = row = field = int64(0)
    while at < len(data):
        if _is_space(data[uint64(at)]):
            if data[uint64(at)] == _NEWLINE:
                if field and not 1 <= field - ids.shape[1] <= 2:
                    numbers[0, row] = np.nan
                ends[row] = at
                row, field = row + (field > 0), 0
            at += 1
            continue
        if 0 < field <= ids.shape[1]:
            start, key = at, -0x340D631B7BDDDCDB  # FNV-1a
            while not _is_space(data[uint64(at)]):
                key, at = (key ^ data[uint64(at)]) * 0x100000001B3, at + 1
            bucket = uint64((key ^ (key >> 32)) & (len(buckets) - 1))
            found = buckets[bucket]
            while found >= 0 and words[uint64(found)].hash != key:
                found = words[uint64(found)].link
            if found < 0:
                new = words[size]
                new.hash, new.link, new.start, new.end = key, buckets[bucket], start, at
                found = buckets[bucket] = size
                size += 1
            ids[row, field - 1] = found
        else:
            numbers[min(field, 1), row], at = _decimal(data, at)
        field += 1
    return row, size


class LineParser:
    """Takes one file's lines, a run at a time. `words` are those so far, by id."""

    def __init__(self, expected_words: int) -> None:
        self.words: list[str] = []
        self._buckets = np.full(2 << max(expected_words, 1 << 15).bit_length(), -1, np.int32)
        self._table = np.empty(0, _WORD)

    def parse(self, data: bytes, order: int) -> tuple[Array, Array, Array]:
        """For the N lines with any field: word ids (N, order), numbers (2, N), and their ends.

        `data` ends with a newline. The numbers are scores and backoffs, and NaN leaves a line for
        the caller to read or refuse.
        """
        codes, size = np.frombuffer(data, np.uint8), len(self.words)
        if not data.endswith(b"\n"):
            raise ValueError("the last line has no end")
        most = np.count_nonzero(codes == _NEWLINE)
        if len(self._table) < (room := size + most * order):
            self._table, old = np.empty(2 * room, _WORD), self._table
            self._table[:size] = old[:size]
        ids, numbers = np.empty((most, order), np.int32), np.zeros((2, most))
        ends = np.empty(most, np.int64)
        rows, total = _parse(codes, self._buckets, self._table, size, ids, numbers, ends)
        spans = self._table[["start", "end"]][size:total].tolist()
        self.words += [data[start:end].decode() for start, end in spans]
        return ids[:rows], numbers[:, :rows], ends[:rows]
