"""Swoosh in torch operations: softplus(x - shift) - LEAK * x - offset."""

import torch
from torch import Tensor

LEAK = 0.08
_LINEAR_FROM = 40.0  # where softplus(x) is x to the last bit of a float64


def result_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _derivative(x: Tensor, shift: float) -> Tensor:
    return torch.sigmoid(x.to(result_type(x)) - shift) - LEAK


def forward(x: Tensor, shift: float, offset: float, with_derivative: bool) -> list[Tensor]:
    x = x.to(result_type(x))
    values = torch.nn.functional.softplus(x - shift, threshold=_LINEAR_FROM) - LEAK * x - offset
    return [values, _derivative(x, shift)] if with_derivative else [values]


def backward(grad: Tensor, x: Tensor, shift: float) -> Tensor:
    return (_derivative(x, shift) * grad).to(x.dtype)
