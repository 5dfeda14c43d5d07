"""Compares the Triton kernels with results from the CPU, on small cases that run each of them."""

import numpy as np
import torch

from k2grad.ops.ctc import torch_kernels, triton_kernels
from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.frames import Request

_CLASSES = 70  # more than a tile of slots
_USUAL_SPAN = 128


def check(device: torch.device) -> None:
    for log_semiring in (True, False):
        check_form(device, torch.float32, _USUAL_SPAN, log_semiring)


def check_form(device: torch.device, dtype: torch.dtype, span: int, log_semiring: bool) -> None:
    """One target fills the span, so that values pass between all warps, and between windows."""
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    longest = span - 1 if log_semiring or span < triton_kernels.WINDOW else span + 9
    frames = longest + longest // 16 + 9  # with room for a blank between equal tokens
    values = torch.from_numpy(rng.standard_normal((2, frames, _CLASSES))).to(dtype)
    segments = np.array([[0, 0, frames], [1, 0, 4]], np.int64)
    tokens = np.append(rng.integers(1, _CLASSES, longest), [2, 2]).astype(np.int64)
    starts, lengths = np.array([[0, longest], [longest, 2]], np.int64)
    targets, log_probs = Targets(tokens, starts, lengths, 0), values.to(device)
    if log_semiring:
        request = Request(log_probs, segments, frames, min(span, _CLASSES), True)
        totals, posteriors, *places = triton_kernels.sums(request, targets)
        found = [totals, triton_kernels.spread(posteriors, -totals / totals, *places, log_probs)]
        logits = values.double().requires_grad_()
        losses = torch.nn.functional.ctc_loss(
            logits.transpose(0, 1), *map(torch.from_numpy, (tokens, segments[:, 2], lengths)),
            reduction="none",
        )  # fmt: skip
        (grad,) = torch.autograd.grad(losses.sum(), logits)
        # torch adds the gradient of a log-softmax.
        expected = [-losses, torch.where(grad == 0, grad, grad - logits.exp()).to(dtype)]
    else:
        found = list(triton_kernels.align(Request(log_probs, segments), targets))
        expected = list(torch_kernels.align(Request(values, segments), targets))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, check_device=False)
