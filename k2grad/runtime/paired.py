"""Autograd for *paired* operations, which have a kernel for each of forward and backward.

Higher derivatives are rare, so they come from autograd, on the operation's formula in torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from k2grad.runtime.function import Context, Grads, Tensors, as_function
from k2grad.runtime.operators import differentiable_operator, opaque_operator
from k2grad.runtime.versions import is_compiling

Formula = Callable[..., Tensors]


class PairedOperation(ABC):
    """An operation from *arguments* to `num_outputs` tensors of one shape. Call it with them.

    The first `num_tensors` arguments are tensors, and the first `num_inputs` get gradients.
    Backward reads those tensors themselves, so torch raises if one was edited in place.
    """

    num_inputs: ClassVar[int]
    num_tensors: ClassVar[int]
    num_outputs: ClassVar[int]
    num_notes: ClassVar[int]  # the further tensors that forward leaves for backward
    schema: ClassVar[str]  # of the arguments, as torch.library reads it

    def __init__(self, name: str) -> None:
        count = self.num_outputs + self.num_notes
        self.forward_operator = opaque_operator(
            f"_{name}_forward({self.schema}) -> Tensor[]",
            lambda *arguments: list(self.forward(*arguments)),
            lambda *arguments: list(self.fake(*arguments)),
        )
        self.backward_operator = opaque_operator(
            f"_{name}_backward(Tensor[] given, {self.schema}) -> Tensor[]",
            lambda given, *arguments: list(self.backward(*given[:count], *arguments)),
            lambda given, *arguments: [x.new_empty(x.shape) for x in arguments[: self.num_inputs]],
        )
        self._operator = differentiable_operator(
            f"{name}({self.schema}) -> Tensor[]",
            lambda *arguments: list(_forward(self, True, *arguments)[: self.num_outputs]),
        )

    @abstractmethod
    def forward(self, *arguments: object) -> Tensors:
        """The outputs, then the notes."""

    @abstractmethod
    def fake(self, *arguments: object) -> Tensors:
        """Empty tensors like those of `forward`."""

    @abstractmethod
    def backward(self, *given: object) -> Tensors:
        """The outputs' gradients, the notes and the arguments -> contiguous inputs' gradients."""

    @abstractmethod
    def formula(self, *arguments: object) -> Tensors:
        """The outputs, by operations that autograd can differentiate to any order."""

    def __call__(self, *arguments: object) -> Tensors:
        found = self._operator(*arguments) if is_compiling() else _forward(self, False, *arguments)
        return tuple(found[: self.num_outputs])


class _Forward:
    @staticmethod
    def forward(operation: PairedOperation, traced: bool, *arguments: object) -> Tensors:
        return tuple((operation.forward_operator if traced else operation.forward)(*arguments))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.operation, ctx.traced, *arguments = inputs
        notes, count = output[ctx.operation.num_outputs :], ctx.operation.num_tensors
        ctx.options = arguments[count:]
        ctx.save_for_backward(*notes, *arguments[:count])
        ctx.mark_non_differentiable(*notes)
        ctx.set_materialize_grads(False)  # which would fill zeros for the notes

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Grads:
        operation, grads = ctx.operation, grads[: ctx.operation.num_outputs]
        if (like := next((grad for grad in grads if grad is not None), None)) is None:
            return (None,) * len(ctx.needs_input_grad)
        filled = [torch.zeros_like(like) if grad is None else grad for grad in grads]
        given = *filled, *ctx.saved_tensors, *ctx.options
        found = _backward(operation, ctx.traced, *given)
        return None, None, *found, *[None] * (operation.num_tensors - len(found) + len(ctx.options))


class _Backward:
    @staticmethod
    def forward(operation: PairedOperation, traced: bool, *given: object) -> Tensors:
        if not traced:
            return tuple(operation.backward(*given))
        count = operation.num_outputs + operation.num_notes
        return tuple(operation.backward_operator(given[:count], *given[count:]))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.operation, _, *given = inputs
        start = ctx.operation.num_outputs + ctx.operation.num_notes
        end = start + ctx.operation.num_tensors
        ctx.options = given[end:]
        ctx.save_for_backward(*given[start:end], *given[: ctx.operation.num_outputs])

    @staticmethod
    def backward(ctx: Context, *directions: Tensor) -> Grads:
        operation, options, saved = ctx.operation, ctx.options, ctx.saved_tensors
        count = operation.num_tensors

        def formula(*tensors: Tensor) -> Tensors:
            return tuple(operation.formula(*tensors, *options))

        def first(*tensors: Tensor) -> Tensors:
            return pull_back(formula, count, *tensors)[: operation.num_inputs]

        second = _floats_among(
            saved, recomputed(partial(pull_back, first, len(saved)), *saved, *directions)
        )
        notes, rest = [None] * operation.num_notes, [None] * len(options)
        return None, None, *second[count:], *notes, *second[:count], *rest


def pull_back(formula: Formula, count: int, *tensors: Tensor) -> Tensors:
    """`count` arguments, then the results' gradients -> the gradients of the float arguments."""
    is_recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each, so that autograd tells apart two arguments that are one tensor.
        arguments = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_(x.is_floating_point())
            for x in tensors[:count]
        ]
        pairs = zip(formula(*arguments), tensors[count:], strict=True)
        live = [(result, grad) for result, grad in pairs if result.requires_grad]
        floats = [x for x in arguments if x.is_floating_point()]
        found: Sequence[Tensor | None] = [None] * len(floats)
        if live:
            results, grads = zip(*live, strict=True)
            found = torch.autograd.grad(
                results, floats, grads, create_graph=is_recording, allow_unused=True
            )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(floats, found, strict=True)]


def _floats_among(tensors: Tensors, grads: Tensors) -> list[Tensor | None]:
    """The float tensors' gradients in their places, and None for the other tensors."""
    remaining = iter(grads)
    return [next(remaining) if x.is_floating_point() else None for x in tensors]


class _Recomputed:
    @staticmethod
    def forward(formula: Formula, *tensors: Tensor) -> Tensors:
        return tuple(x.detach() for x in formula(*(x.detach() for x in tensors)))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensors) -> None:
        ctx.formula = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> Grads:
        saved = ctx.saved_tensors
        found = recomputed(partial(pull_back, ctx.formula, len(saved)), *saved, *grads)
        return None, *_floats_among(saved, found)


_forward, _backward = as_function(_Forward), as_function(_Backward)
# (formula, *tensors) -> its results. It keeps only the tensors, at every order of derivative, and
# unlike torch's checkpoint it works under torch.func.
recomputed: Callable[..., Tensors] = as_function(_Recomputed)
