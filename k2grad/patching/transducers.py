"""Sends real k2's transducer functions to k2grad's, where those are the faster ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k2grad.ops.transducer import losses, pruning
from k2grad.ops.transducer.lattice import kernels
from k2grad.runtime.versions import eager

_jit: Any = torch.jit
_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    losses.mutual_information_recursion,
    losses.rnnt_loss,
    losses.rnnt_loss_pruned,
    losses.rnnt_loss_simple,
    losses.rnnt_loss_smoothed,
    pruning.do_rnnt_pruning,
    pruning.get_rnnt_prune_ranges,
)


def _on_compiled_kernels(ours: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    """k2's own recursion is compiled, and so is far ahead of the kernels in plain torch."""

    @functools.wraps(theirs)
    def call(*args: object, **kwargs: object) -> object:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        scores = next(filter(Tensor.is_floating_point, given), None)
        is_plain = scores is not None and kernels.name(scores.device) == "torch"
        return (theirs if is_plain or _jit.is_tracing() else ours)(*args, **kwargs)

    return eager(call)


REPLACEMENTS = {ours.__name__: functools.partial(_on_compiled_kernels, ours) for ours in _FUNCTIONS}
