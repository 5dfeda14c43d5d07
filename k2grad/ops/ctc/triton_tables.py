"""The two int64 tensors that the CTC kernels share. Each one more would cost the host its time.

The *plan* comes from the host: the segments (S, 3), then the targets' starts (S,), their lengths
(S,) and their tokens.

The kernels fill the *tables*: the totals (S,) and each segment's highest score (S,) in float64,
then the columns (S, slots), and then each segment's runs of positions and its scratch.
"""

import torch
import triton.language as tl
from torch import Tensor

from k2grad.ops.ctc.targets import CtcSums
from k2grad.runtime.triton.launch import helper

# In spans: the sorted positions, and the scratch of a large row.
_SPANS = 13
_KERNELS_SPANS = tl.constexpr(_SPANS)


def table_size(count: int, slots: int, span: int) -> int:
    return count * (2 + 3 * slots + _SPANS * span)


def sums_in(posteriors: Tensor, tables: Tensor, plan: Tensor, count: int) -> CtcSums:
    slots = posteriors.shape[2]
    totals = tables[:count].view(torch.float64)
    columns = tables.as_strided((count, slots), (slots, 1), 2 * count)
    return CtcSums(totals, posteriors, columns, plan.as_strided((count, 3), (3, 1)))


@helper
def read_plan(plan: tl.tensor, count: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, ...]:
    """The segment's row and frames, and its tokens and their number."""
    target = plan + 3 * count + segment
    row, frames = tl.load(plan + 3 * segment), tl.load(plan + 3 * segment + 2)
    return row, frames, plan + 5 * count + tl.load(target), tl.load(target + count).to(tl.int32)


@helper
def totals_in(tables: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The totals, and the highest scores."""
    totals = tables.to(tl.pointer_type(tl.float64))
    return totals, totals + count


@helper
def tables_of(
    tables: tl.tensor, count: tl.tensor, segment: tl.tensor, num_slots: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The segment's columns, its runs, and its scratch."""
    runs = tables + count * (2 + num_slots) + segment * (2 * num_slots + _KERNELS_SPANS * span)
    scratch = (runs + 2 * num_slots + span).to(tl.pointer_type(tl.float64))
    return tables + 2 * count + segment * num_slots, runs, scratch
