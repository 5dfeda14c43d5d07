"""Plain float32 or float64 vectors ("lanes") as values inside Numba kernels.

They take `+`, `-`, `*` and `/`, with each other and with numbers. Numba's own loops will not do
where a sum or an exp must be vectorised, since that needs fastmath and SVML.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.extending import lower_builtin, models, register_model, type_callable

from k2grad.runtime.numba.intrinsics import Emit, Kinds, as_intrinsic
from k2grad.runtime.numba.vector_ir import Vector, Vectors

_BITS = 512  # one register with AVX-512, two with AVX2 and four with NEON
_INT, _WORD = ir.IntType(64), ir.IntType(32)
# log(2), as a part whose small multiples are exact in float32, and the rest.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


class _Emitter(Vectors):
    def __init__(self, context: BaseContext, builder: ir.IRBuilder, dtype: types.Type) -> None:
        super().__init__(builder, _BITS // dtype.bitwidth, dtype.bitwidth)
        self.context, self.dtype, self.is_single = context, dtype, dtype.bitwidth == 32

    def lower(self, kind: types.Type, value: ir.Value) -> ir.Value:
        """A float goes in every lane."""
        if isinstance(kind, types.Float):
            return self.repeat(self.context.cast(self.builder, value, kind, self.dtype))
        return value

    def repeat(self, number: ir.Value) -> Vector:
        empty = ir.VectorType(number.type, self.width)(ir.Undefined)
        first = self.builder.insert_element(empty, number, _WORD(0))
        return self.shuffle(first, first, [0] * self.width)

    def masked(
        self, name: str, result: Any, before: list[ir.Value], count: ir.Value, *after: ir.Value
    ) -> ir.Value:
        """Call llvm.masked.load or store, for the first `count` lanes."""
        counts = self.repeat(self.builder.trunc(count, _WORD))
        mask = self.builder.icmp_signed("<", counts.type(list(range(self.width))), counts)
        arguments = [*before, _WORD(4), mask, *after]
        kind = ir.FunctionType(result, [x.type for x in arguments])
        full_name = f"llvm.masked.{name}.v{self.width}f{self.dtype.bitwidth}.p0"
        return self.builder.call(
            self.builder.module.declare_intrinsic(full_name, fnty=kind), arguments
        )

    def fold(self, combine: Callable[[Vector, Vector], Vector], x: Vector) -> ir.Value:
        """Combine the lanes of `x` into one float64."""
        x = self.builder.fpext(x, ir.VectorType(ir.DoubleType(), x.type.count))
        while (half := x.type.count // 2) > 0:
            x = combine(*(self.shuffle(x, x, list(range(i, i + half))) for i in (0, half)))
        return self.builder.extract_element(x, _WORD(0))


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: object, lanes: _LanesType) -> None:
        bits = lanes.dtype.bitwidth
        super().__init__(manager, lanes, Vectors(None, _BITS // bits, bits).type)


def _dtype(kinds: Kinds) -> types.Type:
    return next(x.dtype for x in kinds if isinstance(x, _LanesType | types.Array))


def _operation(result: types.Type | None = None) -> Callable[[Emit], Any]:
    """Make `emit(v, *arguments)` callable in kernels. It gives lanes, unless it has a `result`."""

    def decorate(emit: Emit) -> Any:
        def lower(context: BaseContext, builder: ir.IRBuilder, kinds: Kinds, values: Any) -> Any:
            v = _Emitter(context, builder, _dtype(kinds))
            return emit(v, *map(v.lower, kinds, values))

        return as_intrinsic(emit, lambda kinds: result or _LanesType(_dtype(kinds)), lower)

    return decorate


def _add_operator(symbol: Callable[..., object], instruction: str) -> None:
    def result(x: types.Type, y: types.Type) -> types.Type | None:
        return x if isinstance(x, _LanesType) else y if isinstance(y, _LanesType) else None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Any, values: Any) -> Vector:
        v = _Emitter(context, builder, signature.return_type.dtype)
        operands = map(v.lower, signature.args, values)
        return getattr(builder, instruction)(*operands, flags=("contract",))

    type_callable(symbol)(lambda _: result)
    for kinds in (_LanesType, _LanesType), (_LanesType, types.Float), (types.Float, _LanesType):
        lower_builtin(symbol, *kinds)(emit)


_add_operator(operator.add, "fadd")
_add_operator(operator.sub, "fsub")
_add_operator(operator.mul, "fmul")
_add_operator(operator.truediv, "fdiv")


@_operation(types.int64)
def width(v: _Emitter, like: ir.Value) -> ir.Value:
    return _INT(v.width)


@_operation()
def full(v: _Emitter, like: ir.Value, number: Vector) -> Vector:
    """The number in every lane, in the dtype of an array or of other lanes."""
    return number


@_operation()
def repeat(v: _Emitter, data: ir.Value, at: ir.Value) -> Vector:
    """data[at] in every lane. Here and below, `data` is contiguous and is indexed flat."""
    return v.repeat(v.builder.load(v.builder.gep(data, [at])))


@_operation()
def load(v: _Emitter, data: ir.Value, at: ir.Value) -> Vector:
    return v.load(data, at)


@_operation(types.none)
def store(v: _Emitter, data: ir.Value, at: ir.Value, x: Vector) -> None:
    v.store(data, at, x)


@_operation()
def load_until(v: _Emitter, data: ir.Value, at: ir.Value, end: ir.Value, fill: Vector) -> Vector:
    """As `load`, with `fill` in place of all from `end` on."""
    builder, count = v.builder, v.builder.sub(end, at)
    with builder.if_else(builder.icmp_signed(">=", count, _INT(v.width)), True) as (whole, part):
        with whole:
            first = v.load(data, at), builder.block
        with part:
            second = v.masked("load", v.type, [v.address(data, at)], count, fill), builder.block
    result = builder.phi(v.type)
    result.add_incoming(*first)
    result.add_incoming(*second)
    return result


@_operation(types.none)
def store_until(v: _Emitter, data: ir.Value, at: ir.Value, end: ir.Value, x: Vector) -> None:
    builder, count = v.builder, v.builder.sub(end, at)
    with builder.if_else(builder.icmp_signed(">=", count, _INT(v.width)), True) as (whole, part):
        with whole:
            v.store(data, at, x)
        with part:
            v.masked("store", ir.VoidType(), [x, v.address(data, at)], count)


@_operation()
def if_above(v: _Emitter, x: Vector, y: Vector, then: Vector, otherwise: Vector) -> Vector:
    return v.if_above(x, y, then, otherwise)


@_operation()
def maximum(v: _Emitter, x: Vector, y: Vector) -> Vector:
    """`y` where either is NaN."""
    return v.max(x, y)


@_operation(types.float64)
def total(v: _Emitter, x: Vector) -> ir.Value:
    return v.fold(v.builder.fadd, x)


@_operation(types.float64)
def largest(v: _Emitter, x: Vector) -> ir.Value:
    return v.fold(v.max, x)


@_operation()
def exp(v: _Emitter, x: Vector, lowest: Vector) -> Vector:
    """e ** x, and 0 below `lowest`, which must keep results out of the slow denormal range."""
    mantissa_bits, bias = (23, 127) if v.is_single else (52, 1023)
    # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
    to_bits = 1.5 * 2**mantissa_bits + bias
    biased = v.add(v.mul(x, 1 / math.log(2)), to_bits)
    whole = v.sub(biased, to_bits)
    rest = v.add(v.mul(whole, -_LN2_LOW), v.add(v.mul(whole, -_LN2_HIGH), x))
    series = v.horner([1 / math.factorial(n) for n in range(7 if v.is_single else 13)], rest)
    power = v.builder.bitcast(v.builder.shl(v.bits(biased), v.ints(mantissa_bits)), v.type)
    return v.if_above(lowest, x, 0.0, v.mul(series, power))


def _log1p(v: _Emitter, x: Vector) -> Vector:
    """log(1 + x) for x from 0 to 1, as 2 * atanh(x / (2 + x))."""
    ratio = v.builder.fdiv(x, v.add(x, 2.0))
    terms = [2 / (2 * n + 1) for n in range(7 if v.is_single else 16)]
    return v.mul(ratio, v.horner(terms, v.mul(ratio, ratio)))


log1p = _operation()(_log1p)


@_operation()
def log(v: _Emitter, x: Vector) -> Vector:
    """For float64 lanes. It stops at the log of the least normal number."""
    exponent = v.exponent(x)
    bits = v.builder.or_(v.builder.and_(v.bits(x), v.ints(2**52 - 1)), v.bits(v.of(1.0)))
    excess = v.sub(v.builder.bitcast(bits, v.type), 1.0)
    return v.add(v.mul(exponent, math.log(2)), _log1p(v, excess))
