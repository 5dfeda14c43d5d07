"""A shortcut for the CTC loss on Triton, whose kernels take less time than autograd's bookkeeping.

The loss, its reduction and its first derivative are one Function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.finished_loss import attach_gradient
from k2grad.ops.function import is_transformed, keeps_graph
from k2grad.ops.fused import KERNEL_TYPES, ctc_arguments, kernel_input
from k2grad.ops.fused_passes import Wanted, ctc_request
from k2grad.ops.kernel_choice import kernels_name


@functools.cache
def _stencil() -> Any:
    from k2grad.kernels.cuda import ctc_sweeps  # late, so that other routes never need Triton

    return ctc_sweeps


def has_gpu_shortcut(log_probs: Tensor) -> bool:
    return (
        type(log_probs) is Tensor
        and log_probs.dim() == 3
        and log_probs.dtype in KERNEL_TYPES
        and not is_transformed()
        and kernels_name(log_probs.device) == "triton"
    )


def gpu_ctc_loss(
    general: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    """The loss that `general` gives for these arguments."""
    values = kernel_input(log_probs.transpose(0, 1))
    arguments = ctc_arguments(values.shape[0], targets, input_lengths, target_lengths, blank)
    wanted = Wanted(values.requires_grad and torch.is_grad_enabled(), counts=False)
    request, spelled = ctc_request(wanted, None, values, *arguments)
    # Copies, which the caller cannot edit.
    arrays = spelled.tokens.reshape(arguments[0].shape), request.segments[:, 2], spelled.lengths

    def again(x: Tensor) -> Tensor:
        return general(x, *map(torch.from_numpy, arrays), blank, reduction, zero_infinity)

    if not _stencil().fits(spelled):
        return again(log_probs)
    kept = [_stencil().Loss(request, spelled)]

    def gradient(weight: Tensor) -> Tensor | None:
        if not kept:
            return None
        # A loss that is kept after its backward pass must not hold the GPU's memory.
        grad: Tensor = (kept[0] if keeps_graph() else kept.pop()).gradient(weight)
        return grad.transpose(0, 1)

    return attach_gradient(log_probs, [kept[0].value(reduction, zero_infinity)], gradient, again)
