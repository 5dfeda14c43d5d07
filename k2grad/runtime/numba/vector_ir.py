"""Float64 vector arithmetic, emitted as LLVM IR. LLVM maps it onto whatever CPU it has."""

import math
from typing import Any, TypeAlias

from llvmlite import ir

Vector: TypeAlias = Any

_FLOAT, _INT = ir.DoubleType(), ir.IntType(64)
_BIAS, _MANTISSA_BITS = 1023, 52
# Adding this to a small whole number leaves that number in the low bits.
_TO_BITS = float(2**_MANTISSA_BITS)
# Powers of two stop here, well above the slow denormal range.
MIN_EXPONENT = -900.0
_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(13)]


class Vectors:
    """Emits operations on vectors of `width` float64 lanes. Python floats are broadcast."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder = builder
        self.width = width
        self.type = ir.VectorType(_FLOAT, width)
        self._int_type = ir.VectorType(_INT, width)

    def of(self, x: Vector | float) -> Vector:
        return ir.Constant(self.type, [x] * self.width) if isinstance(x, float) else x

    def add(self, x: Vector, y: Vector) -> Vector:
        return self.builder.fadd(self.of(x), self.of(y), flags=("contract",))

    def sub(self, x: Vector, y: Vector) -> Vector:
        return self.builder.fsub(self.of(x), self.of(y))

    def mul(self, x: Vector, y: Vector) -> Vector:
        return self.builder.fmul(self.of(x), self.of(y), flags=("contract",))

    def reciprocal(self, x: Vector) -> Vector:
        return self.builder.fdiv(self.of(1.0), x)

    def if_above(self, x: Vector, y: Vector, then: Vector, otherwise: Vector) -> Vector:
        above = self.builder.fcmp_ordered(">", self.of(x), self.of(y))
        return self.builder.select(above, self.of(then), self.of(otherwise))

    def max(self, x: Vector, y: Vector) -> Vector:
        """The larger value, and `y` where `x` is NaN."""
        return self.if_above(x, y, x, y)

    def pow2(self, exponent: Vector) -> Vector:
        """2 ** exponent, for whole numbers. NaN and -inf count as MIN_EXPONENT."""
        biased = self.add(self.max(exponent, MIN_EXPONENT), _TO_BITS + _BIAS)
        bits = self.builder.shl(self._bits(biased), self._ints(_MANTISSA_BITS))
        return self.builder.bitcast(bits, self.type)

    def exponent(self, x: Vector) -> Vector:
        """floor(log2(x)), for x >= 0."""
        biased = self.builder.lshr(self._bits(x), self._ints(_MANTISSA_BITS))
        as_float = self.builder.or_(biased, self._bits(self.of(_TO_BITS)))
        return self.sub(self.builder.bitcast(as_float, self.type), _TO_BITS + _BIAS)

    def exp(self, x: Vector) -> tuple[Vector, Vector]:
        """e ** x as a mantissa near 1 and a binary exponent, so that it cannot underflow."""
        power = self.builder.fmul(x, self.of(1 / math.log(2)))
        kind = ir.FunctionType(self.type, [self.type])
        rint = self.builder.module.declare_intrinsic(f"llvm.rint.v{self.width}f64", fnty=kind)
        whole = self.builder.call(rint, [power])
        fraction = self.max(self.sub(power, whole), -0.5)
        square = self.mul(fraction, fraction)
        # Two chains, of even and of odd terms, halve the latency.
        even, odd = self._horner(_TAYLOR[::2], square), self._horner(_TAYLOR[1::2], square)
        return self.add(self.mul(odd, fraction), even), whole

    def load(self, data: Any, offset: Any) -> Vector:
        return self.builder.load(self._address(data, offset), align=8)

    def store(self, data: Any, offset: Any, x: Vector) -> None:
        self.builder.store(self.of(x), self._address(data, offset), align=8)

    def gather(self, data: Any, offsets: list[Any]) -> Vector:
        result = ir.Constant(self.type, ir.Undefined)
        for lane, offset in enumerate(offsets):
            value = self.builder.load(self.builder.gep(data, [offset]))
            result = self.builder.insert_element(result, value, ir.IntType(32)(lane))
        return result

    def shuffle(self, x: Vector, y: Vector, lanes: list[int]) -> Vector:
        """The given lanes of `x` followed by `y`."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
        return self.builder.shuffle_vector(x, y, mask)

    def _horner(self, coefficients: list[float], x: Vector) -> Vector:
        result = self.of(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = self.add(self.mul(result, x), coefficient)
        return result

    def _address(self, data: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.type.as_pointer())

    def _bits(self, x: Vector) -> Any:
        return self.builder.bitcast(x, self._int_type)

    def _ints(self, value: int) -> Any:
        return ir.Constant(self._int_type, [value] * self.width)
