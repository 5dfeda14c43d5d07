"""Vector arithmetic, emitted as LLVM IR. LLVM maps it onto whatever CPU it has."""

import math
from typing import TypeAlias

from llvmlite import ir

Vector: TypeAlias = ir.Value

_BIAS, _MANTISSA_BITS = 1023, 52
# Adding this to a small whole number leaves that number in the low bits.
_TO_BITS = float(2**_MANTISSA_BITS)
# Powers of two stop here, well above the slow denormal range.
MIN_EXPONENT = -900.0
_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(13)]


class Vectors:
    """Emits operations on vectors of `width` lanes. Python floats are broadcast.

    `pow2`, `exponent` and `exp` are for lanes of 64 bits.
    """

    def __init__(self, builder: ir.IRBuilder, width: int, bits: int = 64) -> None:
        self.builder = builder
        self.width = width
        self.type = ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), width)
        self._int_type, self._alignment = ir.VectorType(ir.IntType(bits), width), bits // 8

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
        bits = self.builder.shl(self.bits(biased), self.ints(_MANTISSA_BITS))
        return self.builder.bitcast(bits, self.type)

    def exponent(self, x: Vector) -> Vector:
        """floor(log2(x)), for x >= 0."""
        biased = self.builder.lshr(self.bits(x), self.ints(_MANTISSA_BITS))
        as_float = self.builder.or_(biased, self.bits(self.of(_TO_BITS)))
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
        even, odd = self.horner(_TAYLOR[::2], square), self.horner(_TAYLOR[1::2], square)
        return self.add(self.mul(odd, fraction), even), whole

    def load(self, data: ir.Value, offset: ir.Value) -> Vector:
        return self.builder.load(self.address(data, offset), align=self._alignment)

    def store(self, data: ir.Value, offset: ir.Value, x: Vector) -> None:
        self.builder.store(self.of(x), self.address(data, offset), align=self._alignment)

    def shuffle(self, x: Vector, y: Vector, lanes: list[int]) -> Vector:
        """The given lanes of `x` followed by `y`."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
        return self.builder.shuffle_vector(x, y, mask)

    def join(self, parts: list[Vector]) -> Vector:
        """Vectors of one length, end to end."""
        count = len(parts) * parts[0].type.count
        while len(parts) > 1:
            lanes = list(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [self.shuffle(x, y, lanes) for x, y in pairs]
        return self.shuffle(parts[0], parts[0], list(range(count)))

    def horner(self, coefficients: list[float], x: Vector) -> Vector:
        result = self.of(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = self.add(self.mul(result, x), coefficient)
        return result

    def address(self, data: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.type.as_pointer())

    def bits(self, x: Vector) -> ir.Value:
        return self.builder.bitcast(x, self._int_type)

    def ints(self, value: int) -> ir.Value:
        return ir.Constant(self._int_type, [value] * self.width)
