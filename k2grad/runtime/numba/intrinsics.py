"""Makes a function that emits LLVM code callable inside Numba kernels."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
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


@intrinsic  # type: ignore[untyped-decorator]
def take(_: object, memory: Any, start: Any, kind: Any, shape: Any) -> tuple[object, Emit]:
    """An array of a dtype and a shape in float64 `memory`, and the cache line that follows it.

    Nothing checks that it fits. Unlike np.empty or reshape, it is quick to compile.
    """
    array_type, word = types.Array(kind.dtype, len(shape), "C"), ir.IntType(64)
    results = types.Tuple([array_type, types.int64])

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Any, given: Any) -> ir.Value:
        sizes, strides = cgutils.unpack_tuple(builder, given[3]), [word(kind.dtype.bitwidth // 8)]
        for size in sizes[::-1]:
            strides.insert(0, builder.mul(strides[0], size))
        array = context.make_array(array_type)(context, builder)
        data = builder.gep(_plain(context, builder, memory, given[0]), [given[1]])
        context.populate_array(
            array, data=builder.bitcast(data, array.data.type), shape=sizes, strides=strides[1:],
            itemsize=strides[-1], meminfo=None,
        )  # fmt: skip
        lines = builder.udiv(builder.add(strides[0], word(63)), word(64))
        end = builder.add(given[1], builder.mul(lines, word(8)))
        return context.make_tuple(builder, results, [array._getvalue(), end])

    return results(memory, types.int64, kind, types.UniTuple(types.int64, len(shape))), lower
