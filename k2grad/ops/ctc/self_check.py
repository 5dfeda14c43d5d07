"""Compares the Triton kernels with results from the CPU, on small cases that run each of them."""

import numpy as np
import torch

from k2grad.ops.ctc import torch_kernels, triton_kernels
from k2grad.ops.ctc.loss import loss as ctc_loss
from k2grad.ops.ctc.targets import targets_from
from k2grad.runtime.checks import segments_from
from k2grad.runtime.frames import Request
from k2grad.runtime.triton.spread import spread_atomically

_CLASSES = 70  # more than a tile of slots
_USUAL_SPAN = 128
_MASK = -(2.0**39)


def check(device: torch.device) -> None:
    for log_semiring in (True, False):
        check_form(device, torch.float32, _USUAL_SPAN, log_semiring)


def check_form(device: torch.device, dtype: torch.dtype, span: int, log_semiring: bool) -> None:
    """One target fills the span, so that values pass between all warps, and between windows."""
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    longest = span - 1 if log_semiring or span < triton_kernels.WINDOW else span + 9
    frames = longest + longest // 16 + 9  # with room for a blank between equal tokens
    values = torch.from_numpy(rng.standard_normal((3, frames, _CLASSES))).to(dtype)
    tokens = np.append(rng.integers(1, _CLASSES, longest), [2, 2, 3, 1, 1, 3])
    given = torch.from_numpy(tokens), torch.tensor([frames, 4, 9]), torch.tensor([longest, 2, 4]), 0
    segments, targets = segments_from(given[1].numpy()), targets_from(tokens, given[2].numpy(), 0)
    if not log_semiring:
        found = triton_kernels.align(Request(values.to(device), segments), targets)
        _compare(list(found), list(torch_kernels.align(Request(values, segments), targets)))
        return

    # The last row is a large one: it has a frame that is masked whole, which torch gets as 0.
    values[2, 5] = 0.0
    logits = values.to(torch.float64, copy=True).requires_grad_()
    losses = torch.nn.functional.ctc_loss(logits.transpose(0, 1), *given, reduction="none")
    (grad,) = torch.autograd.grad(losses.sum(), logits)
    grad = torch.where(grad == 0, grad, grad - logits.exp()).to(dtype)  # less a log-softmax's
    values[2, 5], losses = _MASK, losses - losses.new_tensor([0, 0, _MASK])

    log_probs = values.to(device).requires_grad_()
    request = Request(log_probs, segments, frames, min(span, _CLASSES), True)
    totals, posteriors, columns, indices = triton_kernels.sums(request, targets)
    spread = spread_atomically(posteriors, -torch.ones_like(totals), columns, indices, log_probs)
    _compare([-totals, spread], [losses, grad])
    padded = torch.nn.utils.rnn.pad_sequence(list(given[0].split([longest, 2, 4])), True)
    loss = ctc_loss(log_probs.transpose(0, 1), (padded, *given[1:]), "none", False)
    _compare([loss, *torch.autograd.grad(loss.sum(), log_probs)], [losses.to(dtype), grad])


def _compare(found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, check_device=False)
