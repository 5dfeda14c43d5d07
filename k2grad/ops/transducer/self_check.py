"""Compares the Triton kernels with the torch ones, on a small case that runs each of them."""

import numpy as np
import torch

from k2grad.ops.transducer import torch_kernels, triton_kernels
from k2grad.ops.transducer.lattice import Lattice, Pairs, Softmax

_FRAMES, _POSITIONS, _CLASSES = 4, 40, 5  # enough positions that values pass between warps


def check(device: torch.device) -> None:
    rng = np.random.default_rng(0)  # NumPy's, which leaves torch's random state alone
    am, lm = (
        torch.from_numpy(rng.standard_normal((2, size, _CLASSES), np.float32)).to(device)
        for size in (_FRAMES, _POSITIONS)
    )
    labels = torch.from_numpy(rng.integers(1, _CLASSES, (2, _POSITIONS))).to(device)
    boundary = labels.new_tensor([[0, 0, _POSITIONS - 1, _FRAMES], [1, 1, 3, 3]])
    pairs, starts = Pairs(am, lm, labels, boundary, 0), labels.new_zeros((2, _FRAMES))
    softmax = Softmax(am[:, :, None] + lm[:, None], labels[:, None].repeat(1, _FRAMES, 1), 0, 0)
    results = []
    for kernels in (triton_kernels, torch_kernels):
        of_pairs, of_logits = kernels.pair_scores(pairs), kernels.softmax_scores(softmax)
        lattice = Lattice(of_pairs[0], of_pairs[1], starts, boundary, True)
        totals, *shares = kernels.sums(lattice, True, None)
        grads = kernels.pair_gradients(pairs, [*shares, of_pairs[2]])
        grad = kernels.softmax_gradient(softmax, [*shares, of_logits[2]], torch.ones_like(totals))
        results.append([*of_pairs, *of_logits, totals, *shares, *grads, grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
