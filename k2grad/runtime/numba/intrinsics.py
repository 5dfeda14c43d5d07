"""Makes a function that emits LLVM code callable inside Numba kernels."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.extending import intrinsic

Kinds = Sequence[types.Type]
Emit = Callable[..., Any]


def _plain(context: BaseContext, builder: ir.IRBuilder, kind: types.Type, x: ir.Value) -> ir.Value:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, x).data
    return context.cast(builder, x, kind, types.int64) if isinstance(kind, types.Integer) else x


def as_intrinsic(like: Emit, result: Callable[[Kinds], types.Type], emit: Emit) -> Any:
    """It has the name of `like`, and its parameters after the first.

    `emit(context, builder, kinds, values)` gets an array as its address, and an integer as int64.
    """

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Any, given: Any) -> ir.Value:
        values = [_plain(context, builder, *x) for x in zip(signature.args, given, strict=True)]
        out = emit(context, builder, signature.args, values)
        return context.get_dummy_value() if out is None else out

    def typer(_context: object, *kinds: types.Type) -> tuple[object, Emit]:
        return result(kinds)(*kinds), lower

    typer.__name__ = like.__name__
    typer.__signature__ = inspect.signature(like)  # type: ignore[attr-defined]
    return intrinsic(typer)
