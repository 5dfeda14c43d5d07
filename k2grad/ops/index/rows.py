"""Reductions, sorting and padding over the innermost lists of a ragged tensor."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.index.functions import gather, scatter
from k2grad.ops.index.routes import row_kernels
from k2grad.runtime.arrays import Array
from k2grad.runtime.k2_types import RaggedShape


class Rows:
    """The innermost lists."""

    def __init__(self, shape: RaggedShape, values: Tensor) -> None:
        self.shape, self.axis = shape, shape.num_axes - 1
        self.values, self.splits = values, shape.row_splits(self.axis)
        self.count = self.splits.numel() - 1

    @cached_property
    def ids(self) -> Tensor:
        return self.shape.row_ids(self.axis)

    def _walk(self) -> tuple[Any, Array, int] | None:
        """Numba's kernels, with the splits and the longest list, if they can take these lists."""
        if not (kernels := row_kernels(self.values)):
            return None
        longest = kernels.longest_row(splits := self.splits.numpy(), self.values.numel())
        if longest < 0:
            raise ValueError("the row splits do not fit the values; were they edited in place?")
        return kernels, splits, longest

    def sum(self, values: Tensor) -> Tensor:
        return scatter(self.ids, values, self.count)

    def best(self, largest: bool, initial: Any) -> tuple[Tensor, Tensor]:
        """Each list's extreme and its last index; `initial` and -1 where that is better."""
        dtype, values = self.values.dtype, self.values.detach().cpu().numpy()
        if initial is None:
            limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            initial = limits.min if largest else limits.max
        indices = np.full(self.count, -1, np.int32)
        if walk := self._walk():
            start = np.full(1, initial, values.dtype)[0]
            walk[0].last_best(walk[1], values, largest, start, indices)
        else:
            ids, extremes = self.ids.cpu().numpy(), np.full(self.count, initial, values.dtype)
            with np.errstate(invalid="ignore"):
                (np.maximum if largest else np.minimum).at(extremes, ids, values)
            reached = np.flatnonzero((values == extremes[ids]) | (values != values))
            np.maximum.at(indices, ids[reached], reached.astype(np.int32))
        index = torch.from_numpy(indices).to(self.values.device)
        return gather(self.values, index, initial), index.clone()

    def logsumexp(self, initial: float) -> Tensor:
        top = self.best(True, initial)[0].detach()
        is_empty, top = top == -math.inf, top.masked_fill(top.isinf(), 0.0)
        mass = self.sum((self.values - gather(top, self.ids)).exp()) + (initial - top).exp()
        return (mass.masked_fill(is_empty, 1.0).log() + top).masked_fill(is_empty, -math.inf)

    def normalized(self, use_log: bool) -> Tensor:
        if use_log:
            return self.values - gather(self.logsumexp(-math.inf), self.ids)
        sums, least = self.sum(self.values), torch.finfo(self.values.dtype).eps  # k2's guard
        return self.values / gather(sums.masked_fill(sums.abs() < least, least), self.ids)

    def order(self, descending: bool) -> Tensor:
        by_value = self.values.detach().sort(stable=True, descending=descending).indices
        return by_value[self.ids[by_value].sort(stable=True).indices].int()

    def padded(self, replicate: bool, padding_value: float, pad_left: bool) -> Tensor:
        if walk := self._walk():
            kernels, splits, width = walk
            entries = np.empty((self.count, width), np.int32)
            kernels.padded_entries(splits, replicate, bool(pad_left), entries)
            padded = gather(self.values, torch.from_numpy(entries.ravel()), padding_value)
            return padded.view(self.count, width)
        sizes = self.splits.diff()[:, None]
        width = int(sizes.max()) if self.count else 0
        steps = torch.arange(width, device=sizes.device) - (width - sizes) * bool(pad_left)
        nearest = steps.minimum(sizes - 1).clamp(min=0)
        is_padding = (sizes == 0) | ((steps != nearest) & (not replicate))
        indices = (self.splits[:-1, None] + nearest).masked_fill(is_padding, -1)
        return gather(self.values, indices.flatten(), padding_value).view(indices.shape)

    def hashes(self) -> Array:
        """A 64-bit hash of each list. It is k2's, because `unique` orders the lists by it."""
        splits, values = self.splits.cpu().numpy(), self.values.cpu().numpy()
        sizes = splits[1:] - splits[:-1]
        remaining = splits[1:].repeat(sizes) - np.arange(1, len(values) + 1)
        exponents, sums = np.arange(sizes.max(initial=0) + 1), np.zeros(len(values) + 1, np.int64)
        # Two polynomials of the values, each after a seed, are weighed by 1 and 104729.
        first, second = np.int64(31) ** exponents, 104729 * np.int64(167) ** exponents
        np.add.accumulate(values * (first + second)[remaining], out=sums[1:])
        totals = sums[splits]
        result: Array = (13 * first + 787 * second)[sizes] + totals[1:] - totals[:-1]
        return result
