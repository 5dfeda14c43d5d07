"""Autograd for *fused* operations, whose kernels compute totals and their gradients in one pass.

The forward pass keeps each total's gradient, in whatever compact form suits the operation, and
backward only weighs them. A second derivative is one more pass, which differentiates the gradients
along a direction.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from k2grad.runtime.function import Context, Grads, Tensors, as_function, refuse_derivative
from k2grad.runtime.operators import differentiable_operator, opaque_operator
from k2grad.runtime.versions import is_compiling, is_transformed

_NO_THIRD_DERIVATIVE = (
    "k2grad's fused scores have first and second derivatives only; "
    "get_tot_scores on a lattice has all orders"
)


class Wanted(NamedTuple):
    """What a pass is asked for."""

    gradients: Sequence[bool]  # for each input; one that is not wanted has no rows
    # Shapes that follow from the arguments' shapes alone, as vmap and torch.compile need.
    static_shapes: bool = False
    # Shaped like the gradients, which then come as their derivative along it.
    direction: Tensors | None = None


class Reduction(NamedTuple):
    """Makes a loss of totals. An eager call does so within its Function, sparing autograd nodes."""

    kind: str  # "none", "sum" or "mean"
    dtype: torch.dtype  # the loss's
    zero_infinity: bool = False  # whether a row with no path counts as 0
    divisors: Tensor | None = None  # of the totals, in a tensor like them; None stands for -1

    def loss(self, totals: Tensor) -> Tensor:
        if self.zero_infinity:
            totals = torch.threshold(totals, -math.inf, 0.0)  # which lets NaN through
        losses = totals.neg() if self.divisors is None else totals.div(self.divisors)
        if self.kind != "none":
            losses = losses.sum() if self.kind == "sum" else losses.mean()
        return losses.type(self.dtype)

    def weights(self, to_loss: Tensor, totals: Tensor) -> Tensor:
        """The gradient of the totals. A row with no path needs no mask, as its gradients are 0."""
        if self.divisors is None:
            weights = to_loss.neg().type(totals.dtype).expand_as(totals)
        else:
            weights = to_loss.div(self.divisors)
        return weights / totals.shape[0] if self.kind == "mean" else weights


class FusedOperation(ABC):
    """An operation from *arguments* to a total for each segment. Call it with them.

    Its first `num_inputs` arguments are its *inputs*, which get gradients. A *pass* returns the
    totals (S,), a gradient for each input, and `num_indices` integer tensors (S, n) that say
    where the gradients belong.
    """

    num_inputs: ClassVar[int]
    num_indices: ClassVar[int]
    schema: ClassVar[str]  # of the arguments, as torch.library reads it

    def __init__(self, name: str) -> None:
        results = ", ".join(["Tensor"] * (1 + self.num_inputs + self.num_indices))
        self.pass_operator = opaque_operator(
            f"_{name}_pass(bool[] wanted, {self.schema}) -> ({results})",
            lambda gradients, *arguments: tuple(self.run(Wanted(gradients, True), *arguments)),
            lambda gradients, *arguments: self.fake(gradients, *arguments),
        )
        self._operator = differentiable_operator(
            f"{name}_totals({self.schema}) -> Tensor",
            lambda *arguments: self.totals(arguments, traced=True),
        )
        self._gradients_operator = differentiable_operator(
            f"_{name}_gradients({self.schema}) -> Tensor[]",
            lambda *arguments: self._with_gradients(arguments, traced=True),
        )

    @abstractmethod
    def run(self, wanted: Wanted, *arguments: object) -> Tensors:
        """Check the arguments' values, and make a pass."""

    @abstractmethod
    def fake(self, gradients: Sequence[bool], *arguments: object) -> Tensors:
        """Empty tensors like those of a pass with static shapes."""

    @abstractmethod
    def gradient(
        self,
        index: int,
        found: Tensors,
        weights: Tensor,
        arguments: Sequence[object],
        is_plain: bool,
    ) -> Tensor:
        """The gradient of `weights @ totals` for one input, from what a pass `found`.

        Unless the call `is_plain`, it may use only torch operations, which can be differentiated.
        """

    def is_linear(self, arguments: Sequence[object]) -> bool:
        """Whether the totals are piecewise linear, so that second derivatives are 0."""
        return False

    def __call__(self, *arguments: object, reduction: Reduction | None = None) -> Tensor:
        if not is_compiling():  # the dispatcher would cost more than a small batch
            return self.totals(arguments, reduction)
        totals: Tensor = self._operator(*arguments)
        return totals if reduction is None else reduction.loss(totals)

    def totals(
        self, arguments: Sequence[Any], reduction: Reduction | None = None, traced: bool = False
    ) -> Tensor:
        # torch.func hides what an outer transform will differentiate.
        transformed, recording = is_transformed(), torch.is_grad_enabled()
        inputs = arguments[: self.num_inputs]
        gradients = [transformed or (recording and x.requires_grad) for x in inputs]
        wanted = Wanted(gradients, static_shapes=traced or transformed)
        if not wanted.static_shapes:
            call = _Call(self, wanted, False, reduction)
            loss: Tensor = _eager((call, tuple(arguments[self.num_inputs :])), *inputs)[0]
            return loss
        totals: Tensor = _traceable(_Call(self, wanted, traced), *arguments)[0]
        return totals if reduction is None else reduction.loss(totals)

    def with_gradients(self, *arguments: object) -> Tensors:
        """The totals, and then each input's gradient, which is a constant to autograd."""
        if not is_compiling():
            return self._with_gradients(arguments, traced=False)
        found: Tensors = self._gradients_operator(*arguments)
        return found

    def _with_gradients(self, arguments: Sequence[object], traced: bool) -> Tensors:
        count = self.num_inputs
        wanted = Wanted([True] * count, static_shapes=traced or is_transformed())
        totals, *rest = _traceable(_Call(self, wanted, traced), *arguments)
        return [totals, *rest[count + 1 : 2 * count + 1]]

    def gradients_anew(self, weights: Tensor, *arguments: Any) -> list[Tensor | None]:
        """The inputs' gradients, from a new pass, in a form that can be differentiated."""
        with torch.no_grad():
            found = self.run(
                Wanted([x.requires_grad for x in arguments[: self.num_inputs]]), *arguments
            )
        return self.gradients_from(found, weights, *arguments)

    def gradients_from(
        self, found: Tensors, weights: Tensor, *arguments: Any
    ) -> list[Tensor | None]:
        """The same, from what a pass has `found`."""
        needed = [x.requires_grad for x in arguments[: self.num_inputs]]
        call = _Call(self, Wanted(needed))
        return _gradients(call, needed, _differentiable(call, found, arguments), weights, arguments)


@dataclass  # not a tuple, which torch.func would take apart
class _Call:
    operation: FusedOperation
    wanted: Wanted
    traced: bool = False
    reduction: Reduction | None = None


def _gradients(
    call: _Call,
    needed: Sequence[bool],
    found: Tensors,
    weights: Tensor,
    arguments: Sequence[object],
) -> list[Tensor | None]:
    # torch.func wraps what is saved, even after it has returned.
    is_plain = not (call.wanted.static_shapes or torch.is_grad_enabled())
    return [
        call.operation.gradient(index, found, weights, arguments, is_plain) if is_needed else None
        for index, is_needed in enumerate(needed)
    ]


def _backward(ctx: Context, weights: Tensor | None, *to_aliases: Tensor | None) -> Grads:
    """Both routes return an *alias* of each input, through which second derivatives come back.

    Unlike the input, it can be saved and still let the caller edit that input before backward.
    """
    call: _Call = ctx.call
    count = call.operation.num_inputs
    needed, grads = ctx.needs_input_grad[1 : 1 + count], list(to_aliases[:count])
    if weights is not None:
        if any(map(operator.gt, needed, call.wanted.gradients)):
            raise RuntimeError(
                "k2grad: an input did not appear to require grad in the forward call, "
                "so its gradient was not kept"
            )
        saved = ctx.saved_tensors
        arguments, found = saved[:count] + ctx.rest, cast(Tensors, saved[count:])
        if call.reduction is not None:
            weights = call.reduction.weights(weights, found[0])
        if torch.is_grad_enabled():
            found = _differentiable(call, found, arguments)
        for index, grad in enumerate(_gradients(call, needed, found, weights, arguments)):
            if grad is not None:
                through_alias = grads[index]
                grads[index] = grad if through_alias is None else grad + through_alias
    return None, *grads, *[None] * len(ctx.rest)


class _FusedTotals:
    """The eager route."""

    @staticmethod
    def forward(ctx: Context, hidden: tuple[_Call, tuple[object, ...]], *inputs: Tensor) -> Tensors:
        call, rest = ctx.call, ctx.rest = hidden  # since autograd spends time on each argument
        found, aliases = call.operation.run(call.wanted, *inputs, *rest), [x.data for x in inputs]
        ctx.save_for_backward(*aliases, *found)
        ctx.set_materialize_grads(False)
        return call.reduction.loss(found[0]) if call.reduction else found[0].clone(), *aliases

    backward = staticmethod(_backward)


class _TraceableTotals:
    """The route of torch.compile and torch.func, which can save only what a Function returns."""

    @staticmethod
    def forward(call: _Call, *arguments: Any) -> Tensors:
        operation, inputs = call.operation, arguments[: call.operation.num_inputs]
        if call.traced:
            found = operation.pass_operator(call.wanted.gradients, *arguments)
        else:
            found = operation.run(call.wanted, *arguments)
        return found[0].clone(), *(x.detach() if call.traced else x.data for x in inputs), *found

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensors) -> None:
        count = inputs[0].operation.num_inputs
        ctx.call, ctx.rest = inputs[0], inputs[1 + count :]
        ctx.save_for_backward(*output[1:])
        ctx.mark_non_differentiable(*output[1 + count :])
        ctx.set_materialize_grads(False)

    backward = staticmethod(_backward)


class _LinkedGradients:
    """Gives the gradients that a pass found their dependence on its inputs."""

    @staticmethod
    def forward(call: _Call, size: int, *kept: Any) -> Tensors:
        return tuple(gradient.detach() for gradient in kept[1 : 1 + call.operation.num_inputs])

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.call, ctx.size, *kept = inputs
        ctx.rest = tuple(kept[ctx.size + ctx.call.operation.num_inputs :])
        ctx.save_for_backward(*kept[: len(kept) - len(ctx.rest)])

    @staticmethod
    def backward(ctx: Context, *direction: Tensor) -> Grads:
        call, saved = ctx.call, ctx.saved_tensors
        found, arguments = saved[: ctx.size], saved[ctx.size :] + ctx.rest
        if call.operation.is_linear(arguments):
            grads: Sequence[Any] = [torch.zeros_like(x) for x in saved[ctx.size :]]
        else:
            products = _products(call, direction, found, arguments)
            found = (found[0], *products, *found[1 + len(products) :])
            ones = torch.ones_like(found[0])
            grads = _gradients(call, call.wanted.gradients, found, ones, arguments)
        return None, None, *[None] * ctx.size, *grads, *[None] * len(ctx.rest)


class _HessianProduct:
    """Linear and symmetric in its direction, so it is its own backward pass."""

    @staticmethod
    def forward(call: _Call, size: int, *given: Any) -> Tensors:
        count = call.operation.num_inputs
        direction, old, arguments = given[:count], given[count:][:size], given[count + size :]
        new = call.operation.run(call.wanted._replace(direction=direction), *arguments)
        tolerance = 1e-11 if old[0].dtype == torch.float64 else 1e-6
        # Each set of kernels has its own order of indices, which matters where there is a path.
        indices = zip(new[1 + count :], old[1 + count :], strict=True)
        if not torch.allclose(new[0], old[0], tolerance, tolerance, equal_nan=True) or any(
            ((now != then) & old[0].isfinite()[:, None]).any() for now, then in indices
        ):
            raise RuntimeError(
                "k2grad: log_probs, lengths or targets were edited in place after the forward "
                "call, or K2GRAD_KERNELS changed, and a second derivative needs their old values"
            )
        return tuple(new[1 : 1 + count])

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensors) -> None:
        ctx.call, ctx.size, ctx.kept = *inputs[:2], inputs[2 + len(output) :]

    @staticmethod
    def backward(ctx: Context, *direction: Tensor) -> Grads:
        products = _products(ctx.call, direction, ctx.kept[: ctx.size], ctx.kept[ctx.size :])
        return None, None, *products, *[None] * len(ctx.kept)


_eager, _traceable = as_function(_FusedTotals, only_eager=True), as_function(_TraceableTotals)
_linked, _hessian_product = as_function(_LinkedGradients), as_function(_HessianProduct)


def _differentiable(call: _Call, found: Tensors, arguments: Sequence[object]) -> Tensors:
    gradients = _linked(call, len(found), *found, *arguments)
    return found[0], *gradients, *found[1 + len(gradients) :]


def _products(
    call: _Call, direction: Tensors, found: Tensors, arguments: Sequence[object]
) -> Tensors:
    """The gradients' derivatives along a direction."""
    products: Tensors = _hessian_product(call, len(found), *direction, *found, *arguments)
    if not torch.is_grad_enabled():
        return products
    refusal = refuse_derivative(_NO_THIRD_DERIVATIVE, *arguments[: len(direction)])
    return [product + refusal.to(product.dtype) for product in products]
