"""Compares the Triton kernels with the torch ones, on a small case that runs each of them."""

import numpy as np
import torch

from k2grad.ops.ctc import torch_kernels, triton_kernels
from k2grad.ops.ctc.targets import Targets
from k2grad.runtime.frames import Request

_FRAMES, _TOKENS, _CLASSES = 40, 35, 5  # enough tokens that values pass between warps


def check(device: torch.device) -> None:
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    log_probs = torch.from_numpy(rng.standard_normal((2, _FRAMES, _CLASSES), np.float32)).to(device)
    segments = np.array([[0, 0, _FRAMES], [1, 0, 4]], np.int64)
    tokens = np.append(np.arange(_TOKENS) % 4 + 1, [2, 2]).astype(np.int64)
    starts, lengths = np.array([[0, _TOKENS], [_TOKENS, 2]], np.int64)
    arguments = (
        Request(log_probs, segments, _FRAMES, _CLASSES, True),
        Targets(tokens, starts, lengths, 0),
    )
    results = []
    for kernels in (triton_kernels, torch_kernels):
        totals, posteriors, *places = kernels.sums(*arguments)
        grad = kernels.spread(posteriors, -torch.ones_like(totals), *places, log_probs)
        results.append([totals, posteriors, grad, *kernels.align(*arguments)])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
