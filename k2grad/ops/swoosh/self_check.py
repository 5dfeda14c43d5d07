"""Compares the Triton kernel with the torch ones."""

import torch

from k2grad.ops.swoosh import torch_kernels, triton_kernels


def check(device: torch.device) -> None:
    x = torch.linspace(-30, 30, 1500, dtype=torch.float32, device=device)
    results = [
        [kernels.values(x, 4.0, 0.035), kernels.slopes(x, 4.0, x)]
        for kernels in (triton_kernels, torch_kernels)
    ]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
