"""Turns CTC totals into the loss, in one launch."""

import triton.language as tl
from torch import Tensor

from k2grad.kernels.cuda.launch import Kernel

_TILE = tl.constexpr(256)


@Kernel
def reduce_totals(
    loss: tl.tensor,
    totals: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    adds_up: tl.int64,
    is_mean: tl.int64,
    zero_infinity: tl.int64,
) -> None:
    """One program, so the sum has one order. Each total is replaced by d loss / d total."""
    first, sums = 0, tl.full((_TILE,), 0.0, tl.float64)
    infinity = tl.where(zero_infinity == 0, float("-inf"), 0.0)
    while first < count:
        rows = first + tl.arange(0, _TILE)
        is_row = rows < count
        lengths = tl.load(plan + 3 * count + 2 * rows + 1, is_row, 1)
        factors = -1.0 / tl.maximum(is_mean * tl.maximum(lengths, 1) * count, 1).to(tl.float64)
        values = tl.load(totals + rows, is_row, 0.0)
        losses = factors * tl.where(values == float("-inf"), infinity, values)
        tl.debug_barrier()  # every thread has read its total
        tl.store(totals + rows, factors, is_row)
        tl.store(loss + rows, losses, rows < (1 - adds_up) * count)
        sums += losses
        first += _TILE
    if adds_up != 0:
        tl.store(loss, tl.sum(sums, 0))


def reduced(totals: Tensor, plan: Tensor, like: Tensor, reduction: str, zero_inf: bool) -> Tensor:
    count = totals.shape[0]
    loss = like.new_empty(count if reduction == "none" else ())
    flags = map(int, (reduction != "none", reduction == "mean", bool(zero_inf)))
    reduce_totals(1, loss, totals, plan, count, *flags)
    return loss
