"""An eager CTC loss as one Function, with no torch operation between its kernels.

Python's time is most of a call on a GPU, and of a small one on the CPU.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from k2grad.ops.ctc.targets import CtcSums, fetch_ctc
from k2grad.ops.ctc.totals import ctc_reduction, ctc_totals, kernels, loss_by_totals
from k2grad.runtime.function import Context, Grads, Tensors, as_function
from k2grad.runtime.versions import is_compiling, is_transformed


class Loss(Protocol):
    """A `Call` that can run. All that is large is in the `saved` tensors, which autograd frees."""

    kind: str
    zero_infinity: bool

    def can_take(self, log_probs: Tensor) -> bool: ...

    def forward(self, log_probs: Tensor, wants_gradient: bool) -> Tensors:
        """The loss, and then the tensors to save."""

    def backward(self, to_loss: Tensor, log_probs: Tensor, *saved: Tensor) -> Tensor: ...

    def sums(self, *saved: Tensor) -> tuple[CtcSums, Tensor]:
        """What the operation's own pass would have found, and the targets' lengths."""


class _CtcLoss:
    """As in `runtime.fused`, second derivatives come back through an alias of the input."""

    @staticmethod
    def forward(ctx: Context, hidden: tuple[Loss, bool, Any], log_probs: Tensor) -> Tensors:
        (ctx.call, wants_gradient, ctx.arguments), alias = hidden, log_probs.data
        loss, *saved = hidden[0].forward(alias, wants_gradient)
        ctx.save_for_backward(alias, *saved)
        ctx.set_materialize_grads(False)
        return loss, alias

    @staticmethod
    def backward(ctx: Context, to_loss: Tensor | None, to_alias: Tensor | None) -> Grads:
        if to_loss is None:
            return None, to_alias
        if torch.is_grad_enabled():
            (log_probs, *saved), call = ctx.saved_tensors, ctx.call
            found, lengths = call.sums(*saved)
            reduction = ctc_reduction(call.kind, lengths, call.zero_infinity, log_probs)
            weights = reduction.weights(to_loss, found.totals)
            grad: Any = ctc_totals.gradients_from(found, weights, log_probs, *ctx.arguments)[0]
        else:
            grad = ctx.call.backward(to_loss, *ctx.saved_tensors)
        return None, grad if to_alias is None else grad + to_alias


_apply = as_function(_CtcLoss, only_eager=True)


def loss(log_probs: Tensor, arguments: tuple[Any, ...], kind: str, zero_infinity: bool) -> Tensor:
    """As `loss_by_totals`."""
    is_eager = not (is_compiling() or is_transformed())
    if not (is_eager and (make := getattr(kernels(log_probs.device), "Loss", None))):
        return loss_by_totals(log_probs, arguments, kind, zero_infinity)
    frames, rows, classes = log_probs.shape
    fetched = fetch_ctc((rows, frames, classes), arguments)
    call = make(*fetched, arguments[3], kind, zero_infinity)
    if not (rows and call.can_take(log_probs)):  # with the fetched integers, to wait only once
        on_host = *map(torch.from_numpy, fetched[:3]), arguments[3]
        return loss_by_totals(log_probs, on_host, kind, zero_infinity)
    wants_gradient = log_probs.requires_grad and torch.is_grad_enabled()
    result: Tensor = _apply((call, wants_gradient, arguments), log_probs)[0]
    return result
