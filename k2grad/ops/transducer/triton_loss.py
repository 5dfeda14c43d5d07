"""A whole loss as one autograd Function, for eager calls on a GPU.

It launches the kernels of the separate steps, with the reduction and the options inside them,
since there the host's time counts as much as the device's. A backward pass that is itself
differentiated goes through those separate steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from k2grad.ops.transducer.bands import log_unigram
from k2grad.ops.transducer.inputs import Logits, Smoothed, result_dtype
from k2grad.ops.transducer.lattice import Lattice, Options, Pairs, Softmax, Weighted
from k2grad.ops.transducer.triton_pair_gradients import pair_gradients
from k2grad.ops.transducer.triton_pairs import Exponentials, Smoothing, exponentials, pair_scores
from k2grad.ops.transducer.triton_slots import sweep
from k2grad.ops.transducer.triton_softmax import softmax_gradient, softmax_scores
from k2grad.runtime.function import Context, Grads, Tensors, as_function
from k2grad.runtime.paired import pull_back
from k2grad.runtime.versions import is_transformed


class _Call(NamedTuple):
    given: Logits | Smoothed  # without its scores, which only the saved tensors may keep
    options: Options
    needs_gradient: bool
    by_steps: Callable[..., Tensors]


def _pairs(given: Smoothed, am: Tensor, lm: Tensor, *unigram: Tensor) -> tuple[Pairs, Smoothing]:
    if am.dtype != lm.dtype:
        am, lm = (x.to(result_dtype(am, lm)) for x in (am, lm))
    am, lm = am.contiguous().resolve_neg(), lm.contiguous().resolve_neg()
    pairs = Pairs(am, lm, *given.targets[:2], given.blank)
    return pairs, Smoothing(given.lm_only_scale, given.am_only_scale, *unigram)


def _softmax(given: Logits, logits: Tensor, cells: Tensor) -> Softmax:
    return Softmax(logits, cells, given.blank, given.first, len(given.durations))


def _backward(ctx: Context, to_loss: Tensor | None, *to_occupancies: None) -> Grads:
    (given, options, _, by_steps), saved = cast(_Call, ctx.call), ctx.saved_tensors
    count = len(ctx.needs_input_grad) - 1
    scores, (emit, blank, normalizers, cells, *exps) = saved[:count], saved[count:]
    if to_loss is None:
        return (None,) * (1 + count)
    if isinstance(given, Logits):
        given = given._replace(targets=given.targets._replace(cells=cells))
    if torch.is_grad_enabled() or is_transformed():
        own = scores[:2]  # the steps make their own unigram

        def loss(*inputs: Tensor) -> Tensors:
            return by_steps(given._replace(scores=cast(Any, inputs)), options)[:1]

        return None, *pull_back(loss, len(own), *own, to_loss), *[None] * (count - len(own))
    scale = -1.0 / len(emit) if options.reduction == "mean" else -1.0
    weighted = Weighted(emit, blank, normalizers, to_loss.resolve_neg(), scale)
    if isinstance(given, Logits):
        weighted = weighted._replace(fastemit_lambda=given.fastemit_lambda)
        return None, softmax_gradient(_softmax(given, scores[0], cells), weighted, None)
    pairs, smoothing = _pairs(given, *scores)
    return None, *pair_gradients(pairs, weighted, Exponentials(*exps), smoothing)


class _TransducerLoss:
    @staticmethod
    def forward(ctx: Context, call: _Call, *scores: Tensor) -> Sequence[Tensor | None]:
        given, options, needs_gradient, _ = call
        rnnt_type, _, reduction, with_occupancies, _ = options
        labels, boundary, cells, starts = given.targets
        if isinstance(given, Logits):
            exps: Any = ()
            bands = softmax_scores(_softmax(given, scores[0], cells))
            windows, durations = starts if given.is_pruned else None, given.durations
        else:
            pairs, smoothing = _pairs(given, *scores)
            exps, windows, durations = exponentials(pairs, smoothing.unigram), None, []
            bands = pair_scores(pairs, exps, smoothing)
        (rows, frames, width), is_double = bands[2].shape, result_dtype(*scores) == torch.float64
        is_regular, hands_down = rnnt_type == "regular", needs_gradient or with_occupancies
        lattice = Lattice(
            bands[0], bands[1], windows, boundary, labels.shape[1] - 1, is_regular, is_double,
            durations,
        )  # fmt: skip
        swept = sweep(lattice, hands_down, options)
        new = swept.occupancies.new_empty
        loss = new(rows if reduction == "none" else ())
        grads = [new(bands[0].shape) if hands_down else None for _ in range(2)]
        shapes = (rows, width - 1, frames + is_regular), (rows, width, frames)
        occupancies = [new(shape) if with_occupancies else None for shape in shapes]
        swept.collect(loss, {"none": 0, "sum": 1, "mean": rows}[reduction], *grads, *occupancies)
        # The cells are large, so they are freed with the saved tensors.
        targets = given.targets._replace(cells=labels)
        ctx.call = call._replace(given=given._replace(targets=targets))
        ctx.save_for_backward(*scores, *grads, bands[2], cells, *exps)
        if not with_occupancies:
            return (loss,)
        ctx.mark_non_differentiable(*occupancies)
        ctx.set_materialize_grads(False)
        return loss, *occupancies

    backward = staticmethod(_backward)


_apply: Callable[..., Tensors] = as_function(_TransducerLoss)


def fused_loss(
    given: Logits | Smoothed, options: Options, by_steps: Callable[..., Tensors]
) -> Tensors:
    """What `by_steps` returns: the loss, and then px and py if the options ask for them."""
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in given.scores)
    call = _Call(given._replace(scores=()), options, needs_gradient, by_steps)  # type: ignore[arg-type]
    if isinstance(given, Smoothed) and given.am_only_scale:
        return _apply(call, *given.scores, log_unigram(given))
    return _apply(call, *given.scores)
