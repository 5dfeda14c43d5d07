"""Semiring arithmetic on tensors of scores, whose first axis holds their *fields*.

The first field is the score, where +inf is the poison. In a *split* score it is only a coarse part,
whose sums are exact, and the second field is the rest. A last field may be the score's derivative
along a direction, which turns a gradient sweep into a Hessian-vector product.
"""

import math

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.graph.device_layout import Groups, starts_of
from k2grad.runtime.arrays import Array
from k2grad.runtime.devices import upload
from k2grad.runtime.scores import VAST

# Padding this many terms costs about as much as the operations of one more bucket.
_FREE_PADDING = 1 << 12


def times(x: Tensor, y: Tensor) -> Tensor:
    product = x + y
    product[0].nan_to_num_(-math.inf, math.inf, -math.inf)  # -inf absorbs the poison
    return product


def _ratios(scores: Tensor, total: Tensor) -> Tensor:
    """exp(scores - total), which is 0 where the total is not finite."""
    return (scores - total).exp_().nan_to_num_(0.0)


def _weighted(ratios: Tensor, gradients: Tensor) -> Tensor:
    """A term on no path, or padding, may have another row's NaN for its gradient."""
    return (ratios * gradients).masked_fill_(ratios == 0, 0.0)


def split(scores: Tensor, units: Tensor) -> Tensor:
    """The two fields of scores, where the first is a multiple of `units`, which are powers of 2."""
    coarse = (scores / units).round_().mul_(units)
    rest = (scores - coarse).nan_to_num_(0.0)
    return torch.stack([coarse, rest.masked_fill_(coarse > VAST, 0.0)])


def plus(terms: Tensor, is_split: bool, log_semiring: bool = True) -> Tensor:
    """The sum over the last axis."""
    if is_split:
        top = terms[0].amax(-1, keepdim=True)
        # The rests stay finite, since the coarse parts alone hold -inf and the poison.
        scores = (terms[0] - top).nan_to_num_(0.0, neginf=-math.inf).add_(terms[1])
        best = scores.amax(-1, keepdim=True)
        sums = scores.sub_(best).exp_().sum(-1, keepdim=True)
        fields = [top, sums.log().add_(best)]
        if len(terms) == 3:
            ratios = scores.div_(sums).masked_fill_(top.isinf(), 0.0)
            fields.append(_weighted(ratios, terms[2]).sum(-1, keepdim=True))
        return torch.stack(fields)[..., 0]
    total = terms[:1].logsumexp(-1) if log_semiring else terms.amax(-1)
    if len(terms) == 1:
        return total
    return torch.cat([total, _weighted(_ratios(terms[:1], total[..., None]), terms[1:]).sum(-1)])


def share(part: Tensor, whole: Tensor, is_split: bool) -> Tensor:
    """part / whole as a plain number; with a derivative, its own."""
    if is_split:
        ratio = _ratios((part[0] - whole[0]).add_(part[1]), whole[1])
    else:
        ratio = _ratios(part[0], whole[0])
    return ratio if len(part) == 1 + is_split else _weighted(ratio, part[-1] - whole[-1])


def _buckets(sizes: Array) -> list[Array]:
    """The groups, split by size so that padding each bucket to its largest wastes little."""
    order, buckets = np.argsort(-sizes, kind="stable"), []
    while len(order):
        largest = sizes[order[0]]
        padding = (largest - sizes[order]).cumsum()
        count = np.count_nonzero((2 * sizes[order] > largest) | (padding <= _FREE_PADDING))
        buckets.append(np.sort(order[:count]))
        order = order[count:]
    return buckets


class GroupSum:
    """Sums over groups as a few dense reductions, which need no scatter and so have one order."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        sizes = groups.sizes.ravel()
        starts, buckets, parts = starts_of(sizes), _buckets(sizes), [groups.members[:0]]
        members = np.append(groups.members, -1)
        self._shapes = [(len(bucket), max(int(sizes[bucket].max()), 1)) for bucket in buckets]
        for bucket, (_, width) in zip(buckets, self._shapes, strict=True):
            ranks = np.arange(width)
            indices = np.where(ranks < sizes[bucket, None], starts[bucket, None] + ranks, -1)
            parts.append(members[indices].ravel())
        self._members = np.concatenate(parts)
        self._order = upload(np.argsort(np.concatenate([sizes[:0], *buckets])), device)
        self._is_padding = upload(self._members < 0, device)

    def arrange(self, values: Array) -> Tensor:
        """An integer for each member, in the order of the terms."""
        return upload(np.append(values, 0)[self._members], self._order.device)

    def padded(self, terms: Tensor) -> Tensor:
        """The terms, with the padding set to zero in place."""
        terms[0].masked_fill_(self._is_padding, -math.inf)
        return terms

    def __call__(self, terms: Tensor, is_split: bool, log_semiring: bool = True) -> Tensor:
        parts = terms.split([rows * width for rows, width in self._shapes], -1)
        sums = [
            plus(part.unflatten(-1, shape), is_split, log_semiring)
            for part, shape in zip(parts, self._shapes, strict=True)
        ]
        # One bucket is in the order of the groups.
        return sums[0] if len(sums) == 1 else torch.cat(sums, -1).index_select(-1, self._order)
