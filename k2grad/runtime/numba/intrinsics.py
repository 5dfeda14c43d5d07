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
def take(_: object, memory: types.Type, kind: types.Type, shape: types.Type) -> tuple[object, Emit]:
    """An array of a dtype and a shape from the start of float64 `memory`, and the rest of that.

    It takes whole cache lines. Unlike np.empty or reshape, it costs the compiler next to nothing.
    """
    sizes = types.UniTuple(types.int64, len(shape))
    results = types.Tuple([types.Array(kind.dtype, len(shape), "C"), memory])

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Any, given: Any) -> ir.Value:
        source, arrays = context.make_array(memory)(context, builder, given[0]), []
        data, (left,) = source.data, cgutils.unpack_tuple(builder, source.shape)
        extents = cgutils.unpack_tuple(builder, given[2])
        for array_type in results:
            array = context.make_array(array_type)(context, builder)
            strides = [left.type(array_type.dtype.bitwidth // 8)]
            for extent in extents[::-1]:
                strides.insert(0, builder.mul(strides[0], extent))
            start = builder.bitcast(data, array.data.type)
            context.populate_array(
                array, data=start, shape=extents, strides=strides[1:], itemsize=strides[-1],
                meminfo=None,
            )  # fmt: skip
            arrays.append(array._getvalue())
            lines = builder.udiv(builder.add(strides[0], left.type(63)), left.type(64))
            used = builder.mul(lines, left.type(8))
            data, extents = builder.gep(data, [used]), [builder.sub(left, used)]
        return context.make_tuple(builder, results, arrays)

    return results(memory, kind, sizes), lower
