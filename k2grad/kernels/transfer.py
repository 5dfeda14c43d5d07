"""Moves tensors between the host and a device, with as few waits as there can be."""

import torch
from torch import Tensor

from k2grad.kernels.interface import Array

# CUDA queues a copy of up to this size from any memory; a larger one waits unless it is pinned.
_MAX_UNPINNED_BYTES = 1 << 16


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def move(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None, copy: bool = False
) -> Tensor:
    """`tensor.to`, which does not wait for a GPU that it copies to."""
    return tensor.to(device, dtype, non_blocking=device.type == "cuda", copy=copy)


def upload(array: Array, device: torch.device) -> Tensor:
    """An array that nobody will edit, as a tensor on the device."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    if device.type == "cuda" and array.nbytes > _MAX_UNPINNED_BYTES:
        tensor = tensor.pin_memory()
    return move(tensor, device)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """The tensors on the CPU, after one wait for all of those on a GPU."""
    # A GPU's last copy waits for the ones that were queued before it.
    fetched = list(tensors)
    away = [i for i, tensor in enumerate(tensors) if not tensor.is_cpu]
    last = {tensors[i].device: i for i in away if tensors[i].numel()}
    for i in away:
        is_queued = tensors[i].is_cuda and i not in last.values()
        fetched[i] = tensors[i].to("cpu", non_blocking=is_queued)
    return fetched
