"""Registers torch.ops.k2grad.*, through which torch.compile sees the kernels (torch 2.4 up).

Each operation is two operators. The opaque one runs the kernel and has a fake kernel. The
differentiable one applies the same autograd Function as eager code does, around the opaque
one. `register_autograd` is no use here: through it, forward mode silently gives zeros.
"""

from collections.abc import Callable
from typing import Any

import torch

from k2grad.runtime.function import as_function
from k2grad.runtime.versions import HAS_OPERATORS, is_compiling, is_transformed

_library: Any = torch.library
_namespace = _library.Library("k2grad", "FRAGMENT") if HAS_OPERATORS else None


def _define(schema: str, body: Callable[..., object], key: str) -> Any:
    if _namespace is None:
        return body
    name = schema.partition("(")[0]
    _namespace.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _namespace.impl(name, body, key)
    return getattr(torch.ops.k2grad, name).default


def opaque_operator(schema: str, body: Callable[..., object], fake: Callable[..., object]) -> Any:
    operator = _define(schema, body, "CompositeExplicitAutograd")
    if HAS_OPERATORS:
        _library.register_fake(operator, fake, lib=_namespace)
    return operator


def differentiable_operator(schema: str, body: Callable[..., object]) -> Any:
    return _define(schema, body, "CompositeImplicitAutograd")


def integer_operator(
    schema: str, body: Callable[..., object], fake: Callable[..., object]
) -> Callable[..., Any]:
    """Lets `body` read values under torch.compile and torch.func. Its results have no gradient."""
    operator = opaque_operator(schema, body, fake)

    class Integers:
        forward = staticmethod(body)
        setup_context = backward = staticmethod(lambda *_: None)

    unwrapped = as_function(Integers)

    def call(*arguments: object) -> Any:
        return (operator if is_compiling() else unwrapped if is_transformed() else body)(*arguments)

    return call
