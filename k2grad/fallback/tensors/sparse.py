"""k2.sparse."""

import torch
from torch import Tensor


def abs(sparse_tensor: Tensor) -> Tensor:
    """The absolute values of a sparse COO tensor, differentiably."""
    if not sparse_tensor.is_sparse:
        raise TypeError("sparse_tensor must be a sparse COO tensor")
    merged = sparse_tensor.coalesce()
    return torch.sparse_coo_tensor(merged.indices(), merged.values().abs(), merged.shape)
