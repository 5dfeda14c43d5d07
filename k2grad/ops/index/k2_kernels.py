"""The index ops by real k2's `_k2`, for CUDA tensors."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.index.torch_kernels import masked_rows

_TYPES = (torch.float32, torch.float64, torch.int32)
_MAX_INT32 = 2**31 - 1


def _native_k2() -> Any:
    """`_k2`, if the program has imported real k2. Importing a broken one could end the process."""
    is_real = getattr(sys.modules.get("k2"), "__name__", None) == "k2"
    return sys.modules.get("_k2") if is_real else None


def can_take(data: Tensor, index: Tensor) -> bool:
    return (
        data.dtype in _TYPES
        and max(len(data), len(index)) * math.prod(data.shape[1:]) <= _MAX_INT32
        and not torch.are_deterministic_algorithms_enabled()  # k2 adds atomically
        and _native_k2() is not None
        and (data.is_cpu or (data.is_cuda and _native_k2().version.with_cuda))
    )


def _for_k2(data: Tensor) -> Tensor:
    # Through 1-D, since k2 also reads the strides of axes of length 1.
    flat = data.detach().contiguous().as_strided((data.numel(),), (1,))
    return flat if data.dim() == 1 else flat.view(len(data), -1)


def add(index: Tensor, value: Tensor, out: Tensor) -> None:
    _native_k2().index_add(_for_k2(index.int()), _for_k2(value), _for_k2(out))


def select(src: Tensor, index: Tensor, default: float) -> Tensor:
    # k2 reads a column of its arcs in place, which spares a copy of a large graph's.
    is_column = src.dim() == 1 and len(src) > 1 and src.stride(0) > 1
    rows = src.detach() if is_column else _for_k2(src)
    out: Tensor = _native_k2().index_select(rows, _for_k2(index.int()), default)
    out = out.view(*index.shape, *src.shape[1:]).detach()
    if src.dim() == 1 or default == 0:  # the cases in which k2 applies the default
        return out
    return out.masked_fill_(masked_rows(index, out), default)
