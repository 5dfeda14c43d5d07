"""Reductions, sorting and padding over the innermost lists of a ragged tensor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.index.functions import gather, scatter
from k2grad.runtime.k2_types import RaggedShape


class Rows:
    """The innermost lists."""

    def __init__(self, shape: RaggedShape, values: Tensor) -> None:
        axis = shape.num_axes - 1
        self.values, self.splits, self.ids = values, shape.row_splits(axis), shape.row_ids(axis)
        self.count = len(self.splits) - 1

    def sum(self, values: Tensor) -> Tensor:
        return scatter(self.ids, values, self.count)

    def best(self, largest: bool, initial: Any) -> tuple[Tensor, Tensor]:
        """Each list's extreme and its last index; `initial` and -1 where that is better."""
        dtype, values = self.values.dtype, self.values.detach().cpu().numpy()
        if initial is None:
            limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            initial = limits.min if largest else limits.max
        ids, extremes = self.ids.cpu().numpy(), np.full(self.count, initial, values.dtype)
        with np.errstate(invalid="ignore"):
            (np.maximum if largest else np.minimum).at(extremes, ids, values)
        reached = np.flatnonzero((values == extremes[ids]) | (values != values))
        indices = np.full(self.count, -1, np.int32)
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
        sizes = self.splits.diff()[:, None]
        width = int(sizes.max()) if self.count else 0
        steps = torch.arange(width, device=sizes.device) - (width - sizes) * bool(pad_left)
        nearest = steps.minimum(sizes - 1).clamp(min=0)
        is_padding = (sizes == 0) | ((steps != nearest) & (not replicate))
        indices = (self.splits[:-1, None] + nearest).masked_fill(is_padding, -1)
        return gather(self.values, indices.flatten(), padding_value).view(indices.shape)

    def hashes(self) -> Tensor:
        """A 64-bit hash of each list. It is k2's, because `unique` orders the lists by it."""
        splits, ids = self.splits.cpu().numpy(), self.ids.cpu().numpy()
        sizes, values = np.diff(splits), self.values.cpu().numpy().astype(np.int64)
        remaining = splits[1:][ids] - 1 - np.arange(len(values))
        result = np.zeros(self.count, np.int64)
        for seed, base, weight in ((13, 31, 1), (787, 167, 104729)):
            powers = np.r_[1, np.full(sizes.max(initial=0), base, np.int64).cumprod()]
            sums = np.r_[0, (values * powers[remaining]).cumsum()]
            result += weight * (seed * powers[sizes] + np.diff(sums[splits]))
        return torch.from_numpy(result).to(self.values.device)
