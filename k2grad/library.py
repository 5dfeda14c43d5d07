"""Builds autograd Functions from plain functions, and lets Functions take lists of tensors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map, tree_unflatten

from k2grad.runtime.function import Context, as_function, needs_autograd, refuse_derivative
from k2grad.runtime.versions import eager, eager_on_old_torch

__all__ = ["make_function", "supports_tensorlist"]

_Class = TypeVar("_Class", bound=type)
_Callable = Callable[..., Any]


@dataclass
class _Plain:
    """Hides an argument with no tensor, such as a size, from pytree."""

    value: object


def _opened(value: object) -> object:
    """pytree would not look for tensors in a subclass of list or tuple that it does not know."""

    def as_plain(x: object) -> object:
        return _opened(list(x)) if isinstance(x, list | tuple) else x

    return tree_map(as_plain, value)


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(_opened(value))[0] if isinstance(leaf, Tensor)]


def _flatten(values: tuple[object, ...]) -> tuple[list[object], TreeSpec]:
    def part(x: object) -> object:
        is_blank = type(x) is list and all(item is None for item in x)  # tensors that are left out
        return _opened(x) if is_blank or _tensors_in(x) else _Plain(x)

    leaves, spec = tree_flatten(getattr(values, "_make", type(values))(map(part, values)))
    return [x.value if isinstance(x, _Plain) else x for x in leaves], spec


def _leaves_like(needs: object, grads: Any) -> list[Tensor | None]:
    """A gradient for each leaf of `needs`. None may stand for a whole part. Raises LookupError."""
    if not isinstance(needs, dict | list | tuple):
        if _tensors_in(grads) and not isinstance(grads, Tensor):
            raise LookupError
        return [None if isinstance(grads, list | tuple) else grads]
    parts = needs if isinstance(needs, dict) else dict(enumerate(needs))
    kind = dict if parts is needs else list | tuple
    if grads is None:
        grads = dict.fromkeys(parts)
    elif not isinstance(grads, kind) or len(grads) != len(parts):
        raise LookupError
    return [leaf for key, part in parts.items() for leaf in _leaves_like(part, grads[key])]


def _outline(value: object) -> str:
    """A structure as text, such as `([Tensor, Tensor], int)`."""
    names = tree_map(
        lambda x: "Tensor" if isinstance(x, Tensor) else None if x is None else type(x).__name__,
        value,
    )
    return repr(names).replace("'", "").replace(",)", ")")


@dataclass
class _Call:
    """What one call's passes share. It holds no tensor that could close a reference cycle."""

    name: str
    inputs: TreeSpec
    outline: str
    keywords: dict[str, object] = field(default_factory=dict)
    defaulted: int = 0  # trailing inputs that the caller left out
    outputs: TreeSpec = field(init=False)
    returns_tuple: bool = False

    def flat_outputs(self, output: object) -> tuple[object, ...]:
        self.returns_tuple = isinstance(output, tuple)
        leaves, self.outputs = _flatten(output if isinstance(output, tuple) else (output,))
        return tuple(leaves)

    def nested_output(self, leaves: Sequence[object]) -> object:
        outputs = tree_unflatten(list(leaves), self.outputs)
        return outputs if self.returns_tuple else outputs[0]


class _Context:
    """torch's context, with `needs_input_grad` in the structure of the user's arguments."""

    def __init__(self, ctx: Context, call: _Call) -> None:
        ctx._k2grad_call = call
        needs = ctx.needs_input_grad[1:]
        vars(self).update(_ctx=ctx, needs_input_grad=tree_unflatten(list(needs), call.inputs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)


def _flat_backward(backward: _Callable, ctx: Context, *grads: object) -> tuple[Any, ...]:
    call: _Call = ctx._k2grad_call
    result = backward(_Context(ctx, call), *tree_unflatten(list(grads), call.outputs))
    result = padded = result if isinstance(result, tuple) else (result,)
    count = len(needs := tree_unflatten(list(ctx.needs_input_grad[1:]), call.inputs))
    # As with torch's Functions, there may be spare Nones, and none for defaults.
    if len(result) >= count - call.defaulted and all(grad is None for grad in result[count:]):
        padded = (*result, *[None] * count)[:count]
    try:
        found = _leaves_like(needs, padded)
    except LookupError:
        raise RuntimeError(
            f"the backward of {call.name} returned {_outline(result)}, "
            f"but its inputs were {call.outline}"
        ) from None
    # once_differentiable, which leaves this mark, does not look inside lists.
    live = [grad for grad in grads if isinstance(grad, Tensor) and grad.requires_grad]
    if live and torch.is_grad_enabled() and hasattr(backward, "__wrapped__"):
        zero = refuse_derivative(f"the backward of {call.name} is once_differentiable", *live)
        found = [x if x is None or x.requires_grad else x + zero for x in found]
    return None, *found


def _flat_function(
    name: str, forward: _Callable, setup: _Callable, backward: _Callable
) -> _Callable:
    def flat_forward(call: _Call, *leaves: object) -> Any:
        inputs = tree_unflatten(list(leaves), call.inputs)
        return call.flat_outputs(forward(*inputs, **call.keywords))

    def flat_setup(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
        call = inputs[0]
        nested = tree_unflatten(list(inputs[1:]), call.inputs)
        setup(_Context(ctx, call), nested, call.keywords, call.nested_output(output))

    members = {
        "forward": flat_forward,
        "setup_context": flat_setup,
        "backward": functools.partial(_flat_backward, backward),
    }
    return as_function(type(name, (), members))


def _run(apply: _Callable, name: str, inputs: tuple[Any, ...], **options: Any) -> Any:
    leaves, spec = _flatten(inputs)
    call = _Call(name, spec, _outline(inputs), **options)
    return call.nested_output(apply(call, *leaves))


def _bind(
    signature: inspect.Signature, args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional inputs with their defaults, and the other fields of the `_Call`."""
    bound = signature.bind(*args, **kwargs)
    given = len(bound.args)
    bound.apply_defaults()
    return bound.args, {"keywords": bound.kwargs, "defaulted": len(bound.args) - given}


def _check_keywords(name: str, keywords: dict[str, object]) -> None:
    for key, value in keywords.items():
        if torch.is_grad_enabled() and any(x.requires_grad for x in _tensors_in(value)):
            raise ValueError(
                f"{name}: the keyword-only input {key!r} requires grad, but only positional "
                "inputs get gradients"
            )


def _standard_setup(setup_context: _Callable | None) -> _Callable:
    """`setup_context` as a function of (ctx, inputs, keyword_only_inputs, output)."""
    if setup_context is None:
        return lambda *_: None
    names = ("ctx", "inputs", "keyword_only_inputs", "output")
    parameters = inspect.signature(setup_context).parameters
    if set(parameters) == set(names):
        return lambda *values: setup_context(**dict(zip(names, values, strict=True)))
    if len(parameters) == 3:
        return lambda ctx, inputs, _, output: setup_context(ctx, inputs, output)
    return setup_context


def make_function(
    name: str,
    forward: _Callable,
    backward: _Callable | None = None,
    setup_context: _Callable | None = None,
) -> _Callable:
    """Build a differentiable callable from plain functions, whose tensors may come in lists.

    Where no gradient is needed, the callable bypasses autograd. `ctx.needs_input_grad` has the
    structure of the positional inputs.

    Args:
        name: Its name, in errors and in autograd's graph.
        forward: Computes the result. Only its positional inputs get gradients.
        backward: `backward(ctx, *grads)` returns the gradients, in the structure of the positional
            inputs. Any may be None. Without this function, backpropagating raises.
        setup_context: `setup_context(ctx, inputs, keyword_only_inputs, output)` saves what
            `backward` needs. The inputs have their defaults filled in. It may leave out
            `keyword_only_inputs`.

    Returns:
        A callable with the signature of `forward`.

    Raises:
        TypeError: `name` is no string, or one of the functions is not callable.
        RuntimeError: In the backward pass, if there is no `backward`.

    Examples:
        >>> import torch, k2grad
        >>> def setup_context(ctx, inputs, keyword_only_inputs, output):
        ...     ctx.scale, ctx.count = keyword_only_inputs["scale"], len(inputs[0])
        >>> scaled_sum = k2grad.library.make_function(
        ...     "scaled_sum",
        ...     forward=lambda tensors, *, scale=2.0: scale * sum(tensors),
        ...     backward=lambda ctx, grad: [ctx.scale * grad] * ctx.count,
        ...     setup_context=setup_context,
        ... )
        >>> x = torch.ones((), requires_grad=True)
        >>> scaled_sum([x, x]).backward()
        >>> x.grad.item()
        4.0
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    roles = {"forward": forward, "backward": backward, "setup_context": setup_context}
    for role, function in roles.items():
        if not callable(function) and (function is not None or role == "forward"):
            raise TypeError(f"the {role} of {name} must be callable, not {type(function).__name__}")

    def no_backward(*_: object) -> None:
        raise RuntimeError(f"{name} cannot be differentiated: make_function was given no backward")

    try:
        signature = inspect.signature(forward)
    except ValueError:  # a built-in, such as torch.sin
        signature = inspect.signature(lambda *args, **kwargs: None)
    apply = _flat_function(name, forward, _standard_setup(setup_context), backward or no_backward)

    @functools.wraps(forward)
    def call(*args: object, **kwargs: object) -> Any:
        inputs, options = _bind(signature, args, kwargs)
        _check_keywords(name, options["keywords"])
        if any(map(needs_autograd, _tensors_in((inputs, options["keywords"])))):
            return _run(apply, name, inputs, **options)
        with torch.no_grad():
            return forward(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return eager_on_old_torch(call)


def _backward_of(cls: Any) -> Any:
    return cls.vjp if cls.backward is torch.autograd.Function.backward else cls.backward


def _classic_function(cls: Any) -> _Callable:
    def forward(ctx: Context, call: _Call, *leaves: Any) -> object:
        inputs = tree_unflatten(list(leaves), call.inputs)
        return call.flat_outputs(cls.forward(_Context(ctx, call), *inputs, **call.keywords))

    members = {"forward": forward, "backward": functools.partial(_flat_backward, _backward_of(cls))}
    return as_function(type(cls.__name__, (), members))


@functools.cache
def _implementation(cls: Any) -> tuple[_Callable, inspect.Signature]:
    base_setup = getattr(torch.autograd.Function, "setup_context", None)
    if getattr(cls, "setup_context", None) is base_setup:
        return _classic_function(cls), inspect.signature(functools.partial(cls.forward, None))
    methods = cls.forward, _standard_setup(cls.setup_context), _backward_of(cls)
    return _flat_function(cls.__name__, *methods), inspect.signature(cls.forward)


def supports_tensorlist(cls: _Class) -> _Class:
    """Let an autograd.Function take and return lists of tensors. Use it as a class decorator.

    Its `backward` gets a list of gradients for each list that `forward` returned, and returns one
    for each list that `forward` took. Any gradient may be None. `ctx.needs_input_grad` has the
    structure of the positional inputs.

    Args:
        cls: A subclass of `torch.autograd.Function`.

    Returns:
        That class, with a new `apply`.

    Raises:
        TypeError: `cls` is no such class.

    Examples:
        >>> import torch, k2grad
        >>> @k2grad.library.supports_tensorlist
        ... class Sum(torch.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, tensors):
        ...         return sum(tensors)
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         return [grad for _ in ctx.needs_input_grad[0]]
        >>> x = torch.ones((), requires_grad=True)
        >>> Sum.apply([x, x, x]).backward()
        >>> x.grad.item()
        3.0
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.autograd.Function)):
        raise TypeError(f"supports_tensorlist takes a subclass of autograd.Function, not {cls!r}")

    def apply(function: type, /, *args: object, **kwargs: object) -> Any:
        flat_apply, signature = _implementation(function)
        inputs, options = _bind(signature, args, kwargs)
        _check_keywords(function.__name__, options["keywords"])
        return _run(flat_apply, function.__name__, inputs, **options)

    # torch.compile would go straight to forward, and see no inputs in the lists.
    cls.forward = staticmethod(eager(cls.forward))  # type: ignore[method-assign]
    cls.apply = classmethod(eager(apply))  # type: ignore[method-assign, assignment]
    return cls
