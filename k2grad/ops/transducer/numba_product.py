"""A matrix product, a few rows at a time, that sums in a fixed order."""

from k2grad.runtime.arrays import Array
from k2grad.runtime.numba import lanes
from k2grad.runtime.numba.jit import borrowing

TILE = 6  # so many vectors of sums fill the registers of AVX2
# Terms are summed in blocks, or one large term would round all the small ones after it away.
_BLOCK = 32


@borrowing
def multiply(
    left: Array, start: int, down: int, across: int, right: Array, begin: int, end: int, out: Array
) -> None:
    """out[i] = the sum of left[start + i * down + k * across] * right[k], over k in begin..end.

    `out` has TILE rows. It is as wide as `right`, which is a whole number of vectors.
    """
    size, zero = right.shape[1], lanes.full(out, 0.0)
    for column in range(0, TILE * size, lanes.width(out)):
        lanes.store(out, column, zero)
    for low in range(begin, end, _BLOCK):
        for column in range(0, size, lanes.width(out)):
            a = b = c = d = e = f = zero
            for k in range(low, min(low + _BLOCK, end)):
                terms, at = lanes.load(right, k * size + column), start + k * across
                a = a + lanes.repeat(left, at) * terms
                b = b + lanes.repeat(left, at + down) * terms
                c = c + lanes.repeat(left, at + 2 * down) * terms
                d = d + lanes.repeat(left, at + 3 * down) * terms
                e = e + lanes.repeat(left, at + 4 * down) * terms
                f = f + lanes.repeat(left, at + 5 * down) * terms
            lanes.store(out, column, lanes.load(out, column) + a)
            lanes.store(out, column + size, lanes.load(out, column + size) + b)
            lanes.store(out, column + 2 * size, lanes.load(out, column + 2 * size) + c)
            lanes.store(out, column + 3 * size, lanes.load(out, column + 3 * size) + d)
            lanes.store(out, column + 4 * size, lanes.load(out, column + 4 * size) + e)
            lanes.store(out, column + 5 * size, lanes.load(out, column + 5 * size) + f)
