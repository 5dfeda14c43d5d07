"""Tells when float32 is too coarse for a search, which compares sums of scores with a beam."""

import numpy as np

from k2grad.runtime.arrays import Array

# Below this, thirty roundings of a sum add up to less than 2. At 2, k2 ends the process.
_LARGEST_SUM = 2.0**20


def largest_finite(scores: Array) -> float:
    """The largest magnitude among the scores that are above -inf."""
    lowest = scores.min(initial=0)
    if lowest == -np.inf:
        lowest = scores.min(initial=0, where=scores > lowest)
    return float(max(-lowest, scores.max(initial=0)))


def outgrows_float32(segment: Array, largest_arc_score: float, so_far: float = 0.0) -> bool:
    """Whether a path could, over these rows of a DenseFsaVec, from a sum of that size."""
    step = largest_finite(segment[:-1, 1:]) + largest_arc_score
    final = float(segment[-1, 0])
    return so_far + step * len(segment) + (0 if final == -np.inf else abs(final)) >= _LARGEST_SUM
