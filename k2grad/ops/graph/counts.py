"""The arc counts of one graph that serves many rows: how many rows fit, and their weighted sum."""

import torch
from torch import Tensor

# The most counts to hold row by row: in float64, 16 MB on the CPU and 256 MB elsewhere.
CPU_COUNTS, DEVICE_COUNTS = 1 << 21, 1 << 25
# Rows are weighted in pieces of this part of the limit, which keeps the temporaries small.
_PIECES = 8


def count_limit(device: torch.device) -> int:
    return CPU_COUNTS if device.type == "cpu" else DEVICE_COUNTS


def ordered_sum(terms: Tensor) -> Tensor:
    """The sum over the first axis, in one order at any thread count."""
    if not terms.is_cpu:
        return terms.sum(0)
    indices = terms.new_zeros(terms.shape[0], dtype=torch.int64)
    return terms.new_zeros(1, terms.shape[1]).index_add(0, indices, terms)[0]


def weigh_rows(counts: Tensor, weights: Tensor) -> Tensor:
    """weights @ counts, where zero times NaN or infinity is zero. Not to be differentiated."""
    rows = max(count_limit(counts.device) // (_PIECES * max(counts.shape[1], 1)), 1)
    total = counts.new_zeros(counts.shape[1])
    for piece, factors in zip(counts.split(rows), weights[:, None].split(rows), strict=True):
        total = total + ordered_sum(
            (piece * factors).masked_fill_((piece == 0) | (factors == 0), 0.0)
        )
    return total
