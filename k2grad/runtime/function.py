"""Builds autograd Functions that behave alike on every torch version."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from k2grad.runtime.versions import HAS_SETUP_CONTEXT, EagerBackward, is_compiling, is_transformed

_T = TypeVar("_T")
Tensors = Sequence[Tensor]
Grads = Sequence[Tensor | None]  # what a backward method returns


class Context(Protocol):
    """Autograd's `ctx`, which also holds whatever a forward method puts on it."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def needs_autograd(tensor: Tensor) -> bool:
    """False only where no derivative of any mode can pass, so that a Function can be skipped."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or is_transformed()
        or unpack_dual(tensor).tangent is not None
    )


def as_function(spec: type, only_eager: bool = False) -> Callable[..., Any]:
    """Turn a class of static forward, setup_context and backward methods into a callable.

    All of k2grad's own Functions are made here. vmap runs one once an item, unless it has a rule of
    its own. With no setup_context, forward takes the context, and torch.func refuses the Function.
    None has a forward-mode rule, so torch refuses that mode. `only_eager` skips torch's look for
    torch.func, for a caller that has looked already.
    """
    members: Any = spec

    def built(**methods: Callable[..., object]) -> Callable[..., Any]:
        namespace: dict[str, object] = {name: staticmethod(each) for name, each in methods.items()}
        namespace["backward"] = EagerBackward(members.backward)
        function: Any = type(spec.__name__.lstrip("_"), (torch.autograd.Function,), namespace)
        owner: Any = super(torch.autograd.Function, function) if only_eager else function
        return cast(Callable[..., Any], owner.apply)

    def forward(*args: object) -> object:
        return members.forward(*args)

    def forward_with_context(ctx: Context, *args: object) -> object:
        output = members.forward(*args)
        members.setup_context(ctx, args, output)
        return output

    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: object) -> object:
        return map_over_batch(apply, info.batch_size, in_dims, args)

    def apply(*args: object) -> object:
        # With a setup_context, torch binds the arguments to a signature at every call.
        return (transformable if is_compiling() or is_transformed() else plain)(*args)

    if not hasattr(spec, "setup_context"):
        return built(forward=members.forward)
    plain = built(forward=forward_with_context)
    if not HAS_SETUP_CONTEXT:
        return plain
    transformable = built(
        forward=forward, setup_context=members.setup_context, vmap=getattr(spec, "vmap", vmap)
    )
    return apply


def map_over_batch(
    call: Callable[..., Any], size: int, in_dims: tuple[Any, ...], args: tuple[Any, ...]
) -> Any:
    """A vmap rule: call once an item, and stack the results."""
    results = [
        call(
            *(
                a.select(d, i) if isinstance(d, int) else a
                for a, d in zip(args, in_dims, strict=True)
            )
        )
        for i in range(size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    stacked = tuple(
        torch.stack(parts) if isinstance(parts[0], Tensor) else parts[0]
        for parts in zip(*results, strict=True)
    )
    return stacked, tuple(0 if isinstance(part, Tensor) else None for part in stacked)


def times(x: Tensor, y: Tensor) -> Tensor:
    """x * y, where zero times NaN or infinity is zero. Derivatives at finite zeros survive."""
    x_kept = torch.where((y == 0) & ~x.isfinite(), x.new_zeros(()), x)
    return x_kept * torch.where((x == 0) & ~y.isfinite(), y.new_zeros(()), y)


class _Refusal:
    @staticmethod
    def forward(message: str, *tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> None:
        raise NotImplementedError(ctx.message)


# (message, *tensors) -> a zero that depends on the tensors, and raises if it is differentiated.
# Adding it to a result keeps a derivative that is unknown from reading as zero.
refuse_derivative = as_function(_Refusal)


class _Untransformed:
    @staticmethod
    def forward(work: Callable[[], None]) -> Tensor:
        work()
        return torch.empty(0, dtype=torch.bool)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> None:
        return None


_untransformed = as_function(_Untransformed)


def untransformed(read: Callable[[], _T]) -> _T:
    """Call `read` where it can see tensors' memory, which torch.func hides even for constants."""
    if not is_transformed():
        return read()
    results: list[_T] = []
    _untransformed(lambda: results.append(read()))
    return results[0]
