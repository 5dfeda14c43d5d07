"""The index_fsa of `patch(fuse=True)`: copies of one graph are made only if they are looked at.

icefall's MMI loss copies its denominator for each row, and a fused total needs just one.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k2grad.autograd.copies import MIN_ARCS_EACH
from k2grad.backend.lookup import backend_of
from k2grad.runtime.k2_types import Fsa
from k2grad.runtime.versions import eager

_Index = Callable[[Fsa, Tensor], Fsa]
_making = threading.RLock()


class _Copies(NamedTuple):
    graph: Fsa  # a vector of one, which only this holds
    indexes: Tensor
    index_fsa: _Index


class _Pending:
    """An Fsa's first base, until any of its attributes is read. It is then an ordinary Fsa."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        # Its attributes have a history exactly if the call was recorded.
        with _making, torch.inference_mode(False), torch.enable_grad():
            if copies := state.get("_copies"):  # or another thread has made them
                state.update(vars(made := copies.index_fsa(copies.graph, copies.indexes)))
                object.__setattr__(self, "__class__", type(made))
                del state["_copies"]
        return getattr(self, name)


@functools.cache
def _pending_type(base: type) -> type:
    return type("Fsa", (_Pending, base), {})


def one_for_all(graphs: Fsa, count: int) -> Fsa:
    """The graph that these `count` copies stand for, if they are not made yet. Else `graphs`."""
    if not issubclass(type(graphs), _Pending):
        return graphs
    copies: _Copies | None = object.__getattribute__(graphs, "__dict__").get("_copies")
    return copies.graph if copies and len(copies.indexes) == count else graphs


def putting_off_copies(original: _Index) -> _Index:
    @eager
    @functools.wraps(original)
    def index_fsa(src: Fsa, indexes: Tensor) -> Fsa:
        base = backend_of("src", src).fsa_type
        is_plain = isinstance(indexes, Tensor) and indexes.dtype == torch.int32
        is_large = src.shape == (1, None, None) and src.num_arcs >= MIN_ARCS_EACH
        if not (is_plain and is_large and indexes.dim() == 1 and indexes.device == src.device):
            return original(src, indexes)
        if len(indexes) < 2 or src.requires_grad or indexes.any():
            return original(src, indexes)
        pending: Fsa = object.__new__(_pending_type(base))
        copies = _Copies(src.clone(), torch.zeros_like(indexes), original)
        object.__getattribute__(pending, "__dict__")["_copies"] = copies
        return pending

    return index_fsa
