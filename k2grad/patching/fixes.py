"""Replacements that know real k2's insides.

A k2.Fsa holds its scores twice: as the tensor `scores`, and as bits within `arcs`, whose memory
other tensors and graphs may share. Here the tensor is the truth, and arcs that disagree with it
are swapped for a copy that agrees.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from k2grad.autograd.attributes import copyable_state, plain_attributes
from k2grad.autograd.dense import make_dense, remake_arguments
from k2grad.autograd.phantom import Source, attach
from k2grad.backend.arcs import holds_scores, score_column, shares_scores
from k2grad.backend.checks import check_dense_scores
from k2grad.backend.lookup import backend_of_dense
from k2grad.backend.real_k2 import call_outside_inference_mode, stored_arcs
from k2grad.ops.index.rows import Rows
from k2grad.runtime.checks import as_int, check_same_device, check_tensor
from k2grad.runtime.devices import move, on_host
from k2grad.runtime.k2_types import DenseFsaVec, Fsa, RaggedArcs
from k2grad.runtime.waits import is_trusted, trusting

_Function = Callable[..., Any]

# The arcs that each such graph had first. A decoder from before the patch may point to them.
first_arcs: weakref.WeakKeyDictionary[Fsa, RaggedArcs] = weakref.WeakKeyDictionary()


def imported_k2() -> Any:
    return sys.modules["k2"]


def _copy_arcs(arcs: RaggedArcs, scores: Tensor) -> RaggedArcs:
    copy = arcs.clone()
    score_column(copy.values()).copy_(scores.detach())
    return copy


def present_arcs(fsa: Fsa) -> RaggedArcs:
    tensors, arcs = fsa._tensor_attr, cast(RaggedArcs, fsa.__dict__["arcs"])
    if "labels" not in tensors:  # it is being made
        return arcs
    scores = tensors["scores"]
    # The labels are a view of the arcs, and quicker to reach. A score follows its label.
    if scores.data_ptr() == tensors["labels"].data_ptr() + 4 and scores.stride() == (4,):
        return arcs
    if (is_trusted() and not on_host(scores)) or holds_scores(arcs.values(), scores):
        return arcs
    return renew_arcs(fsa)


def renew_arcs(fsa: Fsa) -> RaggedArcs:
    """Give it a copy of its arcs that has its present scores."""
    first_arcs.setdefault(fsa, old := stored_arcs(fsa))
    fsa.__dict__["arcs"] = arcs = _copy_arcs(old, fsa.scores)
    # The same tensor, which the user may hold, so that it stays the graph's own.
    fsa._tensor_attr["labels"].data = call_outside_inference_mode(lambda: arcs.values()[:, 2])
    fsa._invalidate_cache_()
    return arcs


def _shape(fsa: Fsa) -> tuple[int | None, ...]:
    arcs = stored_arcs(fsa)
    return (arcs.dim0(), *[None] * (arcs.num_axes() - 1))


# Every algorithm gets its input from `arcs`. The other two skip its look at the scores.
arcs = property(present_arcs)
shape = property(_shape)
num_arcs = property(lambda fsa: stored_arcs(fsa).num_elements())


def with_copy_on_write(original: _Function) -> _Function:
    @functools.wraps(original)
    def set_attribute(fsa: Fsa, name: str, value: Any) -> None:
        if name == "labels_version":  # k2 copies a source graph's, and then trips over it
            value = fsa._tensor_attr["labels"]._version
        old = fsa._tensor_attr["scores"]
        if name != "scores":
            if on_host(old):
                original(fsa, name, value)
                return
            if name == "labels":
                present_arcs(fsa)
            with trusting():  # for any other name, k2 looks at the arcs only to count them
                original(fsa, name, value)
            return
        check_tensor("scores", value)
        if value.dtype != torch.float32:
            raise TypeError(f"scores must be a 1-D torch.float32 tensor, not {value.dtype}")
        if value.shape != old.shape:
            raise ValueError(
                f"scores has shape {tuple(value.shape)}, but the Fsa has {len(old)} arcs"
            )
        check_same_device("scores", value, "the Fsa", old)
        fsa._tensor_attr["scores"] = value
        if on_host(value) or shares_scores(stored_arcs(fsa).values(), value):
            present_arcs(fsa)
        else:  # a copy costs less than a wait to compare them
            renew_arcs(fsa)
        if fsa._cache:
            fsa._invalidate_cache_()

    return set_attribute


def init_in_any_mode(original: _Function) -> _Function:
    @functools.wraps(original)
    def init(fsa: Fsa, *args: object, **kwargs: object) -> None:
        call_outside_inference_mode(original, fsa, *args, **kwargs)

    return init


def get_graph(fsas: Fsa, i: int) -> Fsa:
    """Graph i of an FsaVec, with arcs of its own."""
    stored = stored_arcs(fsas)
    if stored.num_axes() != 3:
        raise ValueError("only an FsaVec can be indexed; see create_fsa_vec")
    if not 0 <= as_int("the index", i) < stored.dim0():
        raise IndexError(f"graph {i} is not among {stored.dim0()}")
    arcs, begin = stored.index(0, int(i))
    end = begin + arcs.num_elements()
    scores = fsas._tensor_attr["scores"][begin:end]
    graph = imported_k2().Fsa(_copy_arcs(arcs, scores))
    for name, value in fsas.named_tensor_attr(include_scores=False):
        is_plain = isinstance(value, Tensor)
        graph._tensor_attr[name] = value[begin:end] if is_plain else value.arange(0, begin, end)
    graph._non_tensor_attr.update(plain_attributes(fsas))
    attach(graph, [Source(scores)])
    return cast(Fsa, graph)


def reduce_fsa(fsa: Fsa) -> tuple[object, ...]:
    """A pickle that k2 loads by itself."""
    return imported_k2().Fsa.from_dict, (copyable_state(fsa),)


def copy_fsa(fsa: Fsa) -> Fsa:
    """A shallow copy, which keeps the history."""
    return cast(
        Fsa,
        imported_k2().Fsa.from_dict(
            {"arcs": fsa.arcs, **dict(fsa.named_tensor_attr()), **plain_attributes(fsa)}
        ),
    )


def reduce_dense(dense: Any) -> tuple[object, ...]:
    return type(dense), remake_arguments(backend_of_dense("dense", dense).read_dense(dense))


def init_dense(
    self: DenseFsaVec, log_probs: Tensor, supervision_segments: Tensor, allow_truncate: int = 0
) -> None:
    scores, row_splits = make_dense(log_probs, supervision_segments, allow_truncate)
    inner = sys.modules["_k2"].DenseFsaVec(scores, move(row_splits, scores.device))
    self.__dict__.update(dense_fsa_vec=inner, scores=scores, _duration=row_splits.diff() - 1)


def set_dense_attribute(self: Any, name: str, value: Any) -> None:
    if name == "scores" and "scores" in vars(self):
        inner = self.dense_fsa_vec
        rows = inner.shape()
        check_dense_scores(value, (rows.numel(), inner.scores_dim1()))
        splits = rows.row_splits(1).to(value.device)
        self.dense_fsa_vec = type(inner)(value.detach().contiguous(), splits)
    self.__dict__[name] = value


# k2's own gradients of these three ragged methods have no second derivative.
def ragged_sum(self: Any, initial_value: float = 0) -> Tensor:
    return Rows(self.shape, self.values).sum() + initial_value


def ragged_logsumexp(self: Any, initial_value: float = -math.inf) -> Tensor:
    return Rows(self.shape, self.values).logsumexp(initial_value)


def ragged_normalize(self: Any, use_log: bool) -> Any:
    return type(self)(self.shape, Rows(self.shape, self.values).normalized(use_log))


def if_recorded(replacement: _Function, original: _Function) -> _Function:
    def call(self: Any, *args: object, **kwargs: object) -> object:
        return (replacement if self.requires_grad else original)(self, *args, **kwargs)

    return call
