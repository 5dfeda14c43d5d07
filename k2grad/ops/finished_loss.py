"""The autograd Function of the CTC shortcuts, which compute their loss before it is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.function import eager_on_old_torch


class FinishedLoss(torch.autograd.Function):
    """Where `gradient` gives None, or a derivative of it is wanted, `general` is run again."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, loss: list[Tensor], gradient: Any, general: Any
    ) -> Tensor:
        ctx.save_for_backward(log_probs)
        ctx.gradient, ctx.general = gradient, general
        return loss.pop()  # in a list, or autograd would return a view of it

    @staticmethod
    @eager_on_old_torch
    def backward(ctx: Any, weight: Tensor) -> Any:
        is_recorded = torch.is_grad_enabled()
        grad = None if is_recorded else ctx.gradient(weight)
        if grad is None:
            (log_probs,) = ctx.saved_tensors
            with torch.enable_grad():
                loss = ctx.general(log_probs)
            (grad,) = torch.autograd.grad(loss, log_probs, weight, create_graph=is_recorded)
        return grad, None, None, None


attach_gradient: Callable[..., Tensor] = FinishedLoss.apply
