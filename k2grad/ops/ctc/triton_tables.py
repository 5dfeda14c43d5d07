"""The two int64 tensors that the CTC kernels share. Each one more would cost the host its time.

The *plan* comes from the host: the frames (S,), the targets' lengths (S,), and their tokens. Where
segment i is row i from its start, and the targets are padded to `room` tokens, that is all.
Otherwise `room` is -1, and the segments (S, 3) and the targets' starts (S,) come first.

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


def sums_in(posteriors: Tensor, tables: Tensor, segments: Tensor) -> CtcSums:
    count, slots = len(segments), posteriors.shape[2]
    columns = tables.as_strided((count, slots), (slots, 1), 2 * count)
    return CtcSums(tables[:count].view(torch.float64), posteriors, columns, segments)


@helper
def lengths_in(plan: tl.tensor, room: tl.tensor, count: tl.tensor) -> tl.tensor:
    return plan + tl.where(room < 0, 5, 1) * count


@helper
def read_plan(
    plan: tl.tensor, room: tl.tensor, count: tl.tensor, segment: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The segment's row, its first frame and its frames, and its tokens and their number."""
    lengths = lengths_in(plan, room, count)
    row = tl.load(plan + 3 * segment, room < 0, segment)
    first = tl.load(plan + 3 * segment + 1, room < 0, 0)
    tokens = lengths + count + tl.load(plan + 3 * count + segment, room < 0, segment * room)
    length = tl.load(lengths + segment).to(tl.int32)
    return row, first, tl.load(lengths - count + segment), tokens, length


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
