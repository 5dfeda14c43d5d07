"""The parts of a log-softmax that needs no float64 unless its logits have it.

A sum of exponentials is kept as (top, rest), which stands for exp(top) * (1 + rest). The top is
apart, or float32 would round the rest of a confident model away.
"""

import math

import triton.language as tl

from k2grad.runtime.triton.launch import helper

_LOG2_E, _LN_2, _ROOT_2 = map(tl.constexpr, (math.log2(math.e), math.log(2), math.sqrt(2)))
# The top of no terms. It is finite, so that no difference with it is NaN.
NO_TOP = tl.constexpr(-3e38)


@helper
def widened(values: tl.tensor) -> tl.tensor:
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@helper
def exp(x: tl.tensor) -> tl.tensor:
    """In float32 it flushes subnormals, which takes one instruction."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * _LOG2_E)


@helper
def log1p(x: tl.tensor) -> tl.tensor:
    """For a finite x from 0 up. The library's float32 log has a branch, which slows a sweep."""
    if x.dtype == tl.float64:
        rounded = 1.0 + x
        result = tl.log(rounded) + (x - (rounded - 1.0)) / rounded
    else:  # 1 + x = 2 ** exponent * (1 + z) / (1 - z), where z is within 0.18 of 0
        bits = ((x + 1.0) * _ROOT_2).to(tl.int32, bitcast=True) & 0x7F800000
        scale = (0x7F000000 - bits).to(tl.float32, bitcast=True)
        excess = x * scale + (scale - 1.0)
        z = excess / (2.0 + excess)
        square = z * z
        series = 2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
        result = z * series + ((bits >> 23) - 127).to(tl.float32) * _LN_2
    return result


@helper
def expm1(x: tl.tensor) -> tl.tensor:
    result = exp(x) - 1.0
    if x.dtype != tl.float64:
        series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720)))))
        result = tl.where(tl.abs(x) < 0.25, series, result)
    return result


@helper
def add_term(top: tl.tensor, rest: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum with exp(x) added. NaN stays in the rest."""
    ratio, is_top = exp(-tl.abs(x - top)), x > top
    return tl.where(is_top, x, top), tl.where(is_top, rest * ratio, rest) + ratio


@helper
def add_sums(
    top: tl.tensor, rest: tl.tensor, other_top: tl.tensor, other_rest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    ratio, is_top = exp(-tl.abs(other_top - top)), other_top > top
    kept, lesser = tl.where(is_top, other_rest, rest), tl.where(is_top, rest, other_rest)
    return tl.where(is_top, other_top, top), kept + (1.0 + lesser) * ratio


@helper
def add_columns(tops: tl.tensor, rests: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums along axis 1. One that holds +inf becomes NaN."""
    top = tl.max(tops, 1)
    gaps = tops - top[:, None]
    rest = tl.sum(tl.where(gaps == 0.0, rests, (1.0 + rests) * exp(gaps)), 1)
    return top, rest + (tl.sum(tl.where(gaps == 0.0, 1.0, 0.0), 1) - 1.0)


@helper
def own_gradient(to_own: tl.tensor, to_others: tl.tensor, log_prob: tl.tensor) -> tl.tensor:
    """A logit's gradient, from those of its log-probability and of all the others.

    That is to_own - (to_own + to_others) * p, in a form whose terms do not cancel.
    """
    grad = -to_own * expm1(log_prob) - to_others * exp(log_prob)
    return tl.where((to_own == 0.0) & (to_others == 0.0), 0.0, grad)


@helper
def times(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """0 times NaN or infinity is 0."""
    x, y = tl.broadcast(x, y)  # the interpreter cannot broadcast a scalar condition
    return tl.where((x == 0.0) | (y == 0.0), 0.0, x * y)
