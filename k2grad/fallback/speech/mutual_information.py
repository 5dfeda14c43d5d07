"""k2's module for the transducer recursion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.transducer.losses import mutual_information_recursion

__all__ = ["joint_mutual_information_recursion", "mutual_information_recursion"]


def joint_mutual_information_recursion(
    px: Sequence[Tensor], py: Sequence[Tensor], boundary: Tensor | None = None
) -> Tensor:
    """N terms of the arcs' scores -> (N, B): each one's part of the total of their sum.

    A part is that term's expected sum along a path. The first also gets the paths' entropy, so the
    parts add up to the total. Each has its true gradient; k2's is right only for their sum.

    Args:
        px: N tensors of one shape, (B, S, T + 1) or (B, S, T).
        py: N tensors (B, S + 1, T).
        boundary: (B, 4), as in `mutual_information_recursion`.

    Returns:
        The parts.

    Raises:
        ValueError: The lists differ in length or are empty, or a shape does not fit.
    """
    if len(px) != len(py) or not len(px):
        raise ValueError(f"px and py need one length, above 0, but have {len(px)} and {len(py)}")
    if any(len({term.shape for term in terms}) > 1 for terms in (px, py)):
        raise ValueError("the terms of px must have one shape, and so must those of py")
    stacks = torch.stack(list(px)), torch.stack(list(py))
    sums = [stack.sum(0) for stack in stacks]
    totals: Any
    shares: Any
    if any(each.requires_grad for each in sums):
        sums = [each if each.requires_grad else each.requires_grad_() for each in sums]
        totals = mutual_information_recursion(sums[0], sums[1], boundary)
        shares = torch.autograd.grad(totals.sum(), sums, create_graph=True)
    else:
        totals, shares = mutual_information_recursion(sums[0], sums[1], boundary, return_grad=True)
    # Finite stand-ins where no path goes, so that the parts' own derivatives are finite.
    by_x, by_y = (
        (share * stack[1:].masked_fill(share == 0, 0.0)).sum((2, 3))
        for share, stack in zip(shares, stacks, strict=True)
    )
    rest = by_x + by_y
    return torch.cat([totals - rest.sum(0, keepdim=True), rest])


class MutualInformationRecursionFunction:
    """k2's name for the Function behind `mutual_information_recursion`."""

    @staticmethod
    def apply(
        px: Tensor,
        py: Tensor,
        pxy_grads: list[Tensor | None],
        boundary: Tensor | None = None,
        return_grad: bool = False,
    ) -> Tensor:
        """The totals. Their gradients for `px` and `py` are put into `pxy_grads`."""
        found: Any = mutual_information_recursion(px, py, boundary, return_grad=True)
        totals: Tensor = found[0]
        pxy_grads[:] = found[1]
        return totals
