"""Reductions, sorting and padding over the innermost lists of a ragged tensor."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.index import numba_rows
from k2grad.ops.index.functions import gather, scatter
from k2grad.ops.index.routes import NUMBA_TYPES, row_kernels
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import upload
from k2grad.runtime.function import needs_autograd, untransformed
from k2grad.runtime.k2_types import RaggedShape


def row_order(splits: Array, keys: Array, descending: bool = False) -> Array:
    """The int32 order that sorts each row by its keys, stably. The splits must be valid."""
    order = np.zeros(len(keys), np.int32)
    if not numba_rows.insertion_sort(splits, keys, descending, order):
        begins, step = (order == -1).nonzero()[0], -1 if descending else 1
        for begin, end in zip(begins, splits[splits.searchsorted(begins, "right")], strict=True):
            ranks = keys[begin:end][::step].argsort(kind="stable")[::step]
            order[begin:end] = end - 1 - ranks if descending else begin + ranks
    return order


def _longest_row(splits: Array, total: int) -> int:
    if (longest := numba_rows.longest_row(splits, total)) < 0:
        raise ValueError("the row splits do not fit the values; were they edited in place?")
    return longest


class Rows:
    """The innermost lists."""

    def __init__(self, shape: RaggedShape, values: Tensor) -> None:
        self.shape, self.axis = shape, shape.num_axes - 1
        self.values, self.splits = values, shape.row_splits(self.axis)
        self.count = self.splits.numel() - 1

    @cached_property
    def ids(self) -> Tensor:
        return self.shape.row_ids(self.axis)

    def _checked_splits(self) -> tuple[Array, int]:
        """The splits on the CPU, which the kernels trust, and the length of the longest list."""
        splits = self.splits.cpu().numpy()
        return splits, _longest_row(splits, self.values.numel())

    def _arrays(self) -> tuple[Array, Array]:
        """The splits, and the values in a dtype that the kernels take."""
        values = self.values if self.values.dtype in NUMBA_TYPES else self.values.double()
        return self._checked_splits()[0], values.numpy(force=True)

    def _is_plain(self) -> bool:
        """Whether a kernel's result can serve as it is."""
        return bool(row_kernels(self.values)) and not needs_autograd(self.values)

    def sum(self) -> Tensor:
        if not self._is_plain():
            return scatter(self.ids, self.values, self.count)
        splits, values = self._arrays()
        numba_rows.sums(splits, values, sums := np.empty(self.count, values.dtype))
        return torch.from_numpy(sums)

    def best(self, largest: bool, initial: Any, as_index: bool = False) -> Tensor:
        """Each list's extreme or its last index; `initial` or -1 where that is better."""
        if initial is None:
            dtype = self.values.dtype
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            initial = limits.min if largest else limits.max
        splits, values = self._arrays()
        arguments = splits, values, largest, values.dtype.type(initial)
        if not as_index and self._is_plain():
            numba_rows.extremes(*arguments, extremes := np.empty(self.count, values.dtype))
            return torch.from_numpy(extremes)
        numba_rows.last_best(*arguments, indices := np.empty(self.count, np.int32))
        index = upload(indices, self.values.device)
        return index if as_index else gather(self.values, index, initial)

    def logsumexp(self, initial: float) -> Tensor:
        top = self.best(True, initial).detach()
        is_empty, top = top == -math.inf, top.masked_fill(top.isinf(), 0.0)
        terms = (self.values - gather(top, self.ids)).exp()
        mass = scatter(self.ids, terms, self.count) + (initial - top).exp()
        return (mass.masked_fill(is_empty, 1.0).log() + top).masked_fill(is_empty, -math.inf)

    def normalized(self, use_log: bool) -> Tensor:
        if use_log:
            return self.values - gather(self.logsumexp(-math.inf), self.ids)
        sums, least = self.sum(), torch.finfo(self.values.dtype).eps  # k2's guard
        return self.values / gather(sums.masked_fill(sums.abs() < least, least), self.ids)

    def without(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The splits and the values that are left, once those in a mask are dropped."""
        if not row_kernels(self.values):  # which keeps a device's lists where they are
            left = mask.logical_not().nonzero()[:, 0].int()
            return torch.searchsorted(left, self.splits, out_int32=True), gather(self.values, left)
        splits = self._checked_splits()[0]
        new_splits, kept = np.empty_like(splits), np.empty(mask.numel(), np.int32)
        count = numba_rows.kept_entries(splits, mask.numpy(), new_splits, kept)
        return torch.from_numpy(new_splits), gather(self.values, torch.from_numpy(kept[:count]))

    def order(self, descending: bool) -> Tensor:
        if not row_kernels(self.values):  # which keeps a device's lists where they are
            by_value = self.values.detach().sort(stable=True, descending=descending).indices
            return by_value[self.ids[by_value].sort(stable=True).indices].int()
        return torch.from_numpy(row_order(*self._arrays(), bool(descending)))

    def padded(self, replicate: bool, padding_value: float, pad_left: bool) -> Tensor:
        splits, width = untransformed(self._checked_splits)
        entries = np.empty((self.count, width), np.int32)
        numba_rows.padded_entries(splits, replicate, bool(pad_left), entries)
        index = upload(entries.ravel(), self.values.device)
        return gather(self.values, index, padding_value).view(self.count, width)

    def distinct(self) -> tuple[Array, Array, Array]:
        """The lists that differ within each row of a third axis, or overall, by their hashes.

        Returns their row splits, how often each occurs, and where it first does.
        """
        values, hashes = self.values.cpu().long().numpy(), np.empty(self.count, np.int64)
        numba_rows.hashes(self._checked_splits()[0], values, hashes)
        groups = np.array([0, self.count], np.int32)
        if self.axis > 1:
            _longest_row(groups := self.shape.row_splits(1).cpu().numpy(), self.count)
        order = row_order(groups, hashes)
        hashes, starts_run = hashes[order], np.empty(self.count + 1, bool)
        starts_run[1:-1], starts_run[groups] = hashes[1:] != hashes[:-1], True
        runs = starts_run.nonzero()[0].astype(np.int32)
        return runs.searchsorted(groups).astype(np.int32), runs[1:] - runs[:-1], order[runs[:-1]]
