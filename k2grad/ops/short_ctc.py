"""A shortcut for the CTC loss of one short utterance, where Python is most of the cost.

It takes only plain, valid input with a finite loss. The general route has every other case,
and every error message.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k2grad.ops.finished_loss import attach_gradient
from k2grad.ops.function import is_transformed
from k2grad.ops.fused import KERNEL_TYPES
from k2grad.ops.kernel_choice import kernels_name

_MAX_VALUES = 1 << 16
_INDEX_TYPES = (torch.int64, torch.int32)


@functools.cache
def _kernel() -> Callable[..., float]:
    from k2grad.kernels.cpu.ctc import single_loss  # late, so that other routes never need Numba

    return single_loss


def _only_entry(lengths: Any) -> int:
    """The integer in a tensor or list of one, else -1."""
    if type(lengths) is Tensor and lengths.dim() < 2:
        lengths = lengths.tolist()
    if isinstance(lengths, list | tuple) and len(lengths) == 1:
        lengths = lengths[0]
    return lengths if type(lengths) is int else -1


def short_ctc_loss(
    general: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
) -> Tensor | None:
    """The loss that `general` gives for these arguments, or None if there is no shortcut."""
    if type(log_probs) is not Tensor or type(targets) is not Tensor or is_transformed():
        return None
    shape, target_shape = log_probs.shape, targets.shape
    if not (
        (len(shape) == 2 or (len(shape) == 3 and shape[1] == 1))
        and (len(target_shape) == 1 or (len(target_shape) == 2 and target_shape[0] == 1))
        and shape[0] * max(shape[-1], target_shape[-1]) <= _MAX_VALUES
        and log_probs.dtype in KERNEL_TYPES
        and targets.dtype in _INDEX_TYPES
        and log_probs.is_cpu
        and not log_probs.is_neg()
        and targets.is_cpu
        and kernels_name(log_probs.device) == "numba"
    ):
        return None
    frames, length = _only_entry(input_lengths), _only_entry(target_lengths)
    shortest = target_shape[0] if len(target_shape) == 1 else 0
    fits = 0 < frames <= shape[0] and shortest <= length <= target_shape[-1]
    if not (fits and type(blank) is int and 0 <= blank < shape[-1]):
        return None

    values = log_probs.detach().numpy()
    tokens = targets.numpy().ravel()[:length].astype(np.int64)
    wanted = log_probs.requires_grad and torch.is_grad_enabled()
    grad = np.zeros(values.shape if wanted else 0, values.dtype)
    factor = -1.0 / max(length, 1) if reduction == "mean" else -1.0
    loss = _kernel()(values.ravel(), shape[-1], frames, tokens, blank, factor, grad.ravel())
    if not math.isfinite(loss):
        return None
    shaped = np.array([loss] if reduction == "none" and len(shape) == 3 else loss, values.dtype)

    def again(x: Tensor) -> Tensor:
        return general(x, torch.from_numpy(tokens), [frames], [length], blank, reduction)

    def gradient(weight: Tensor) -> Tensor | None:
        return torch.from_numpy(grad) * weight if math.isfinite(weight.item()) else None

    return attach_gradient(log_probs, [torch.from_numpy(shaped)], gradient, again)
