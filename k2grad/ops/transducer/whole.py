"""A whole loss as one autograd Function, for eager calls.

It runs the kernels of the separate steps, with the reduction and the options inside them. On a GPU
that saves the host's time, and on the CPU passes over the lattice. A backward pass that is itself
differentiated goes through those separate steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from k2grad.ops.transducer.bands import log_unigram
from k2grad.ops.transducer.inputs import Logits, Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Options, Pairs, Weighted
from k2grad.ops.transducer.operations import contiguous_pairs
from k2grad.runtime.function import Context, Grads, Tensors, as_function
from k2grad.runtime.paired import pull_back
from k2grad.runtime.versions import is_transformed


class Passes(Protocol):
    """A module with a loss's two passes. The `scores` of what is `given` end with any unigram."""

    def forward(
        self, given: Any, options: Options, needs_gradient: bool
    ) -> tuple[Tensors, Sequence[Tensor | None]]:
        """The results, and what to save: the two bands' occupancies, the normalizers, and more."""

    def backward(self, given: Any, weighted: Weighted, *more: Tensor) -> Tensors: ...


class _Call(NamedTuple):
    passes: Passes
    given: Logits | Smoothed  # without its scores, which only the saved tensors may keep
    options: Options
    needs_gradient: bool
    by_steps: Callable[..., Tensors]


def pairs_of(given: Smoothed) -> Pairs:
    am, lm = given.scores[:2]
    if am.dtype != lm.dtype:
        am, lm = (x.to(result_dtype(am, lm)) for x in (am, lm))
    return contiguous_pairs(am, lm, *given.targets[:2], given.blank)


class _TransducerLoss:
    @staticmethod
    def forward(ctx: Context, call: _Call, *scores: Tensor) -> Tensors:
        passes, given, options, needs_gradient, _ = call
        whole = given._replace(scores=cast(Any, scores))
        results, saved = passes.forward(whole, options, needs_gradient)
        # The cells are large, so they are freed with the saved tensors.
        targets = given.targets._replace(cells=given.targets.labels)
        ctx.call = call._replace(given=given._replace(targets=targets))
        ctx.save_for_backward(*scores, given.targets.cells, *saved)
        if options.with_occupancies:
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Context, to_loss: Tensor | None, *to_occupancies: None) -> Grads:
        (passes, given, options, _, by_steps), saved = ctx.call, ctx.saved_tensors
        count = len(ctx.needs_input_grad) - 1
        scores, (cells, emit, blank, normalizers, *more) = saved[:count], saved[count:]
        if to_loss is None:
            return (None,) * (1 + count)
        given = given._replace(scores=scores, targets=given.targets._replace(cells=cells))
        if torch.is_grad_enabled() or is_transformed():
            own = scores[:2]  # the steps make their own unigram

            def loss(*inputs: Tensor) -> Tensors:
                found: Tensors = by_steps(given._replace(scores=inputs), options)
                return found[:1]

            return None, *pull_back(loss, len(own), *own, to_loss), *[None] * (count - len(own))
        scale = -1.0 / len(emit) if options.reduction == "mean" else -1.0
        weighted = Weighted(emit, blank, normalizers, to_loss.resolve_neg(), scale)
        return None, *passes.backward(given, weighted, *more)


_apply: Callable[..., Tensors] = as_function(_TransducerLoss, only_eager=True)


def whole_loss(
    passes: Passes, given: Logits | Smoothed, options: Options, by_steps: Callable[..., Tensors]
) -> Tensors:
    """What `by_steps` returns: the loss, and then px and py if the options ask for them."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in given.scores)
    call = _Call(passes, given._replace(scores=cast(Any, ())), options, needs_gradient, by_steps)
    if isinstance(given, Smoothed) and given.am_only_scale:
        return _apply(call, *given.scores, log_unigram(given))
    return _apply(call, *given.scores)
