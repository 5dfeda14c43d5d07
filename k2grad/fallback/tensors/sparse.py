"""k2.sparse: operations on torch's sparse tensors."""

import torch
from torch import Tensor


def abs(sparse_tensor: Tensor) -> Tensor:
    """Take the absolute values of a sparse tensor, differentiably.

    Args:
        sparse_tensor: A sparse COO tensor. Entries at the same place are added first.

    Returns:
        A sparse COO tensor of the same shape.

    Raises:
        TypeError: If the tensor is not sparse COO.
    """
    if not sparse_tensor.is_sparse:
        raise TypeError("sparse_tensor must be a sparse COO tensor")
    merged = sparse_tensor.coalesce()
    return torch.sparse_coo_tensor(merged.indices(), merged.values().abs(), merged.shape)
