"""The few things that differ under torchrun. In a single process they do nothing."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import distributed

_Value = TypeVar("_Value")


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Gives this rank's own device."""
    if "RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
        distributed.barrier()
    finally:
        distributed.destroy_process_group()


def is_first() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def gather(value: _Value) -> list[_Value]:
    """Every rank's value. It waits for them all."""
    if not distributed.is_initialized():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def share(items: list[_Value]) -> list[_Value]:
    """This rank's part, with none repeated to make the parts equal."""
    if not distributed.is_initialized():
        return items
    return items[distributed.get_rank() :: distributed.get_world_size()]


def synchronized(model: torch.nn.Module) -> torch.nn.Module:
    is_parallel = distributed.is_initialized()
    return torch.nn.parallel.DistributedDataParallel(model) if is_parallel else model
