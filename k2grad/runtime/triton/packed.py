"""Probabilities with the range of logs, and no exp or log in a sum.

m * 2 ** e, with m in [1, 2), is *packed* as the float64 e + m - 1. That is how a float's own bits
read as an integer, so one conversion packs a number and one unpacks it. Packing keeps order.
A bare literal within float32's range may be rounded to it, so such constants are made by `full`.
"""

import math

import triton.language as tl

from k2grad.runtime.triton.launch import EXTREME, LOWEST, POISON, ZERO, helper

_BITS_OF_ONE = tl.constexpr(1023 << 52)
_UNIT = tl.constexpr(2.0**52)
LN2 = tl.constexpr(math.log(2))
# Of the power series of 2 ** x. From -0.5 to 0.5 the rest is under 2e-16.
_ORDER = tl.constexpr(12)
_LAST_COEFFICIENT = tl.constexpr(math.log(2) ** _ORDER.value / math.factorial(_ORDER.value))


@helper
def unpack(packed: tl.tensor) -> tl.tensor:
    """The probability, which stops at 2 ** -1000."""
    bits = (tl.maximum(packed, -1000.0) * _UNIT).to(tl.int64) + _BITS_OF_ONE
    return bits.to(tl.float64, bitcast=True)


@helper
def pack(value: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """value * 2 ** exponent, for a value near 1 and a whole exponent."""
    bits = value.to(tl.int64, bitcast=True) - _BITS_OF_ONE
    return bits.to(tl.float64) * (1.0 / _UNIT) + exponent


@helper
def admit(scores: tl.tensor) -> tl.tensor:
    """A caller's scores as the sweeps take them."""
    wide = scores.to(tl.float64)
    is_real = wide < EXTREME
    return tl.where(wide < tl.full((), LOWEST, tl.float64), ZERO, tl.where(is_real, wide, POISON))


@helper
def split_exp(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(m, e) with exp(score) = m * 2 ** e, and m near 1. The library's exp has branches."""
    scaled = scores * tl.full((), 1.0 / LN2, tl.float64)
    exponent = tl.floor(scaled + 0.5)
    # A fused multiply-add leaves a huge score's rounding error here.
    rest = tl.where(tl.abs(scores) < EXTREME, scaled - exponent, 0.0)
    # Each coefficient comes of the last, since older Tritons cannot index a table of constants.
    # The compiler folds them.
    coefficient = tl.full((), _LAST_COEFFICIENT, tl.float64)
    value = coefficient
    for i in tl.static_range(_ORDER - 1):
        coefficient *= tl.full((), (_ORDER - i) / LN2, tl.float64)
        value = value * rest + coefficient
    value = value * rest + 1.0
    return value, exponent
