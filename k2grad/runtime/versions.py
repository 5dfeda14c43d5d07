"""What differs between torch versions, and how to keep torch.compile out of a function."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
HAS_SETUP_CONTEXT = hasattr(torch.autograd.Function, "setup_context")
HAS_COMPILE = hasattr(torch, "compile")
# From torch 2.4. Without operators, torch.compile must stay out of all of k2grad.
HAS_OPERATORS = hasattr(torch.library, "register_fake")
# Whether torch.compile can enter a TorchFunctionMode.
TRACES_MODES = torch.__version__ >= "2.7"

is_compiling: Callable[[], bool] = torch.compiler.is_compiling if HAS_OPERATORS else bool
# Whether torch.func is at work. A torch that cannot say takes the routes that allow for it.
is_transformed: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", functools.partial(bool, HAS_SETUP_CONTEXT)
)


def variable_reader(name: str) -> Callable[[], str]:
    """For a variable that each call reads. os.environ takes ten times as long as its table."""
    table: Any = getattr(os.environ, "_data", os.environ)
    key = getattr(os.environ, "encodekey", str)(name)
    return lambda: os.fsdecode(table[key]) if key in table else ""


def backward_hooks(tensor: torch.Tensor) -> dict[Any, Any] | None:
    """The table of the hooks on a tensor's gradient, or None on a torch that does not show it."""
    return (tensor._backward_hooks or {}) if hasattr(tensor, "_backward_hooks") else None


def _disabled(function: Callable[..., object]) -> Any:
    """Not at import, where it would load the whole compiler."""
    compiler = getattr(torch, "compiler", None) or sys.modules["torch._dynamo"]  # torch 2.0
    return compiler.disable(function)


def eager(function: _F) -> _F:
    """Keep torch.compile out of a function that reads Fsa objects: the graph breaks there."""

    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        # `is_compiling` is not enough: after a break this frame runs as it is, and the next is
        # traced again. It keeps the compiler from sys.modules, which it would trace key by key.
        if not (HAS_COMPILE and (is_compiling() or "torch._dynamo" in sys.modules)):
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(_disabled(function))
        return disabled[0](*args, **kwargs)

    return cast(_F, call)


class EagerBackward:
    """A static `backward` whose context the compiler never sees, not even in a wrapper's frame.

    It would read the saved tensors there, and a checkpoint gives them out only once.
    """

    def __init__(self, backward: Callable[..., object]) -> None:
        self._backward, self._disabled = backward, functools.cache(lambda: _disabled(backward))

    def __get__(self, *_: object) -> Any:
        is_loaded = HAS_COMPILE and "torch._dynamo" in sys.modules
        return self._disabled() if is_loaded else self._backward


def eager_on_old_torch(function: _F) -> _F:
    """`eager` on torch 2.0 to 2.3, for entry points. Otherwise free."""
    return eager(function) if HAS_COMPILE and not HAS_OPERATORS else function
