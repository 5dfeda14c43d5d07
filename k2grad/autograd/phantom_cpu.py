"""A shortcut for the phantom Functions on the CPU, where a small graph's cost is all Python.

It takes only plain, valid input. The general route has every other case, and every message.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, float32, from_numpy, int32, is_grad_enabled

from k2grad.backend.interface import Fsa
from k2grad.backend.lookup import BY_FSA_TYPE
from k2grad.ops import index_routes as routes
from k2grad.ops.function import eager_on_old_torch, is_compiling
from k2grad.ops.index import scatter

# os.environ raises and catches an error for a name that is not set; the dict behind it does not.
_environment = getattr(os.environ, "_data", os.environ)
_VERIFY = "K2GRAD_VERIFY" if _environment is os.environ else os.environ.encodekey("K2GRAD_VERIFY")


class _PhantomOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, Any], source: Tensor) -> Tensor:
        scores, ctx.route = known
        return scores.detach()

    @staticmethod
    @eager_on_old_torch
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        if ctx.route is None:
            return None, grad
        kernels, arc_map, size = ctx.route
        if grad.requires_grad and is_grad_enabled():
            return None, scatter(from_numpy(arc_map), grad, size)
        sums = np.zeros(size, np.float32)
        kernels.add_rows(arc_map, (grad.detach() if grad.requires_grad else grad).numpy(), 1, sums)
        return None, from_numpy(sums)


_apply: Callable[..., Tensor] = _PhantomOnCpu.apply


def try_to_attach(fsa: Fsa, source: Tensor, arc_map: Tensor | None) -> bool:
    """Attach `source` through `arc_map`, or directly if that is None. False if it did nothing."""
    if is_compiling() or _VERIFY in _environment:
        return False
    backend = BY_FSA_TYPE.get(type(fsa))
    if backend is None or not isinstance(source, Tensor) or source.dtype is not float32:
        return False
    scores, shape, route = backend.read_scores(fsa), source.shape, None
    if not (type(scores) is Tensor and source.is_cpu and scores.is_cpu and len(shape) == 1):
        return False
    if arc_map is not None:
        kernels = routes.cpu_kernels()
        if not (kernels and type(arc_map) is Tensor and arc_map.dtype is int32 and arc_map.is_cpu):
            return False
        size, shape = shape[0], arc_map.shape
        if len(shape) != 1 or not arc_map.is_contiguous():
            return False
        entries = np.empty(shape[0], np.int32)
        if not kernels.copy_index(arc_map.data_ptr(), size, entries):
            return False
        route = kernels, entries, size
    if shape != scores.shape:
        return False
    backend.replace_scores(fsa, _apply((scores, route), source))
    return True
