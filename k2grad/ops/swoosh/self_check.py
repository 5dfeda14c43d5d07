"""Compares the Triton kernel with the torch ones on the CPU."""

import torch

from k2grad.ops.swoosh import torch_kernels, triton_kernels

_SIZE = triton_kernels.TILE.value + 77  # a whole tile and a part of one take different code


def check(device: torch.device) -> None:
    check_form(device, torch.float32, True, True)


def check_form(
    device: torch.device, dtype: torch.dtype, is_aligned: bool, is_grad_aligned: bool
) -> None:
    """Runs the values alone, the values with the derivative, and the backward pass."""
    x = torch.linspace(-30, 30, _SIZE + 1, dtype=torch.float64).to(dtype)
    grad = x.to(torch_kernels.result_type(x)).cos()
    results = []
    for kernels, target in ((triton_kernels, device), (torch_kernels, torch.device("cpu"))):
        given, weights = (
            tensor.to(target)[:-1] if aligned else tensor.to(target)[1:]
            for tensor, aligned in ((x, is_aligned), (grad, is_grad_aligned))
        )
        results.append(
            [
                *kernels.forward(given, 4.0, 0.035, False),
                *kernels.forward(given, 1.0, 0.313, True),
                kernels.backward(weights, given, 4.0),
            ]
        )
    for found, expected in zip(*results, strict=True):
        tolerance = max(torch.finfo(expected.dtype).eps, 1e-12 if dtype == torch.float64 else 1e-5)
        torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)
