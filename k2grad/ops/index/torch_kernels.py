"""The index ops in torch operations, for any device and dtype."""

import torch
from torch import Tensor


def masked_rows(index: Tensor, rows: Tensor) -> Tensor:
    return (index < 0).view(-1, *[1] * (rows.dim() - 1))


def first_out_of_range(index: Tensor, size: int) -> int:
    bad = ((index < -1) | (index > min(size - 1, torch.iinfo(index.dtype).max))).nonzero()
    return int(bad[0]) if len(bad) else -1


def add(index: Tensor, value: Tensor, out: Tensor) -> None:
    # Zeros in place of the dropped rows, since selecting the others would wait for a GPU.
    out.index_add_(0, index.clamp(min=0).long(), value.masked_fill(masked_rows(index, value), 0))


def select(src: Tensor, index: Tensor, default: float) -> Tensor:
    out = src.index_select(0, index.clamp(min=0).long())
    return out.masked_fill_(masked_rows(index, out), default)
