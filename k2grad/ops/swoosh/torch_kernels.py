"""Swoosh in torch operations: softplus(x - shift) - LEAK * x - offset."""

import torch
from torch import Tensor

LEAK = 0.08
_LINEAR_FROM = 40.0  # where softplus(x) is x to the last bit of a float64


def values(x: Tensor, shift: float, offset: float) -> Tensor:
    return torch.nn.functional.softplus(x - shift, threshold=_LINEAR_FROM) - LEAK * x - offset


def slopes(x: Tensor, shift: float, factors: Tensor | None) -> Tensor:
    found = torch.sigmoid(x - shift) - LEAK
    return found if factors is None else found * factors
