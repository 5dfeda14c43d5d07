"""Cuts text into numbers and brackets."""

import numpy as np

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba.jit import borrowing_kernel, inlined, int64

# OTHER is what the caller must read: infinity, many digits, or no number at all.
INTEGER, DECIMAL, OPEN, CLOSE, OTHER = range(5)
_NEWLINE, _LEFT, _RIGHT, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\n[]+-.0e"
# A product or quotient of two exact float64 values is correctly rounded.
_EXACT_DIGITS, _POWERS = 15, np.array([float(10**n) for n in range(23)])


@inlined
def _is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@inlined
def _ends_word(byte: int) -> bool:
    return _is_space(byte) or byte in (_LEFT, _RIGHT)


@inlined
def _digits(text: Array, at: int, value: int) -> tuple[int, int]:
    while 0 <= int64(text[at]) - _ZERO <= 9:
        value, at = value * 10 + int64(text[at]) - _ZERO, at + 1
    return at, value


@inlined
def _number(text: Array, start: int) -> tuple[int, int, float]:
    """Where the reading stopped, the kind, and the value."""
    first = start + (text[start] == _PLUS or text[start] == _MINUS)
    at, digits = _digits(text, first, 0)
    kind, count, power = INTEGER, at - first, 0
    if text[at] == _POINT:
        end, digits = _digits(text, at + 1, digits)
        kind, count, power, at = DECIMAL, count + end - at - 1, at + 1 - end, end
    if text[at] | 32 == _E:
        first = at + 1 + (text[at + 1] == _PLUS or text[at + 1] == _MINUS)
        end, exponent = _digits(text, first, 0)
        kind = DECIMAL if 0 < end - first < 5 else OTHER
        power, at = power + (-exponent if text[at + 1] == _MINUS else exponent), end
    if kind == OTHER or not (0 < count <= _EXACT_DIGITS and abs(power) < len(_POWERS)):
        return at, OTHER, 0.0
    value = digits * _POWERS[power] if power >= 0 else digits / _POWERS[-power]
    return at, kind, -value if text[start] == _MINUS else value


@borrowing_kernel
def tokenize(text: Array, kinds: Array, values: Array, lines: Array, starts: Array) -> int:
    """Describe each token of some bytes that end with a newline, and count them."""
    count = line = at = 0
    while at < len(text):
        byte = text[at]
        if _is_space(byte):
            line, at = line + (byte == _NEWLINE), at + 1
            continue
        lines[count], starts[count] = line, at
        if _ends_word(byte):
            at, kinds[count], values[count] = at + 1, OPEN if byte == _LEFT else CLOSE, 0.0
        else:
            at, kinds[count], values[count] = _number(text, at)
            while not _ends_word(text[at]):
                at, kinds[count] = at + 1, OTHER
        count += 1
    return count
