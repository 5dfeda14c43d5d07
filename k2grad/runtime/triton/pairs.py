"""Scores as pairs (high, low) whose sum is exact, for a row that float64 alone would round.

`runtime/scores.py` says which rows those are. No step multiplies, so none can be fused.
"""

import triton.language as tl

from k2grad.runtime import scores
from k2grad.runtime.triton.launch import EXTREME, helper
from k2grad.runtime.triton.packed import admit

_LARGE, _VAST = tl.constexpr(scores.LARGE), tl.constexpr(scores.VAST)
_RAISED, _DROPPED_BITS = tl.constexpr(scores.RAISED), tl.constexpr(scores.DROPPED_BITS)
_TILE = tl.constexpr(128)


@helper
def is_large(total: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Whether a row has a path and needs pairs. No path's positive scores add up past `gain`."""
    return (tl.abs(total) < EXTREME) & (tl.abs(total) + gain > _LARGE)


@helper
def offset_of(
    frame: tl.tensor,
    columns: tl.tensor,
    num_slots: tl.tensor,
    class_stride: tl.tensor,
    other: tl.tensor,
) -> tl.tensor:
    """What to take out of a frame's scores for these classes, and of one `other`."""
    lowest, first = tl.zeros((_TILE,), tl.float64) + tl.where(other > -EXTREME, other, EXTREME), 0
    while first < num_slots:
        slots = first + tl.arange(0, _TILE)
        labels = tl.load(columns + slots, slots < num_slots, 0)
        scores = admit(tl.load(frame + labels * class_stride, slots < num_slots, float("-inf")))
        lowest = tl.minimum(lowest, tl.where(scores > -EXTREME, scores, EXTREME))
        first += _TILE
    offset = tl.min(lowest, 0)
    return tl.where((offset > _RAISED) & (offset < EXTREME), offset, 0.0)


@helper
def shortened(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int64, bitcast=True) >> _DROPPED_BITS << _DROPPED_BITS
    return tl.where(score > _VAST, bits.to(tl.float64, bitcast=True), score)


@helper
def add(high: tl.tensor, low: tl.tensor, score: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The pair plus a score. Knuth's two-sum finds what the addition rounds away."""
    total = high + score
    part = total - high
    return total, low + ((high - (total - part)) + (score - part))
