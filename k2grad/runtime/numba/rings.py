"""The number systems that the fused sweeps run in.

A ring's element is a list of vectors, its *fields*. A dual ring carries each mantissa's
derivative along one direction as a last field, which turns a gradient sweep into a
Hessian-vector product.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeAlias

from numba import types

from k2grad.runtime.numba.vector_ir import MIN_EXPONENT, Vector, Vectors
from k2grad.runtime.scores import DROPPED_BITS, VAST

Fields: TypeAlias = list[Vector]

# Scaled adds this to every state, so its sums are upper bounds and never denormal.
FLOOR = 1e-150
# If every frame's sum of forward * backward stays above this, the floor adds under 1e-12 of
# the total, for up to 1e9 arcs and 1e9 frames. docs/kernels.md has the argument.
MIN_OVERLAP = 1e-120


@dataclass(frozen=True)
class Ring:
    """`width` numbers side by side. Passing one to a kernel compiles the kernel for it.

    The lanes may be divided among *items*, such as states, which lie apart in memory.
    """

    width: int
    dual: bool = False
    items: int = 1
    rows: int = field(init=False, repr=False)  # the lanes of one item
    fields: int = field(init=False, repr=False)
    size: int = field(init=False, repr=False)  # the float64 values in one element

    primal_fields: ClassVar[int] = 1
    # Whether sums can underflow, so that a sweep has to rescale and check them.
    narrow_range: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # Not properties: Numba would swallow a Ctrl-C that arrives within one.
        fields = self.primal_fields + self.dual
        vars(self).update(fields=fields, size=fields * self.width, rows=self.width // self.items)
        vars(self)["_numba_type_"] = RingType(self)  # a quicker way to what `typeof_impl` says

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.width, self.dual, self.items)

    @functools.cached_property
    def for_weights(self) -> "Ring":
        """An item's lanes share an arc's weight, but not that weight's derivatives."""
        return self if self.dual else replace(self, width=self.items)

    @functools.cached_property
    def plain(self) -> "Ring":
        """The ring of posteriors."""
        return Scaled(self.width, self.dual, self.items)

    def from_log(self, v: Vectors, x: Vector, tangent: Vector) -> Fields:
        raise NotImplementedError

    def constant(self, v: Vectors, is_one: bool) -> Fields:
        raise NotImplementedError

    def plus(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        raise NotImplementedError

    def times(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        raise NotImplementedError

    def settle(self, v: Vectors, x: Fields) -> Fields:
        """Keep a sum within the range that later operations need."""
        return x

    def rescaler(self, v: Vectors, total: Fields) -> Fields:
        """The factor to apply to a frame whose states add up to `total`."""
        return self.constant(v, True)

    def log_parts(self, v: Vectors, x: Fields) -> tuple[Vector, Vector]:
        """(m, s) such that the element's score is log(m) + s."""
        raise NotImplementedError


class RingType(types.Dummy):  # type: ignore[misc]
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        super().__init__(repr(ring))


class Tropical(Ring):
    """Scores, where a sum is the maximum."""

    def from_log(self, v: Vectors, x: Vector, tangent: Vector) -> Fields:
        return [x]

    def constant(self, v: Vectors, is_one: bool) -> Fields:
        return [v.of(0.0 if is_one else -math.inf)]

    def plus(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.max(x[0], y[0])]

    def times(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.add(x[0], y[0])]

    def log_parts(self, v: Vectors, x: Fields) -> tuple[Vector, Vector]:
        return v.of(1.0), x[0]


class Probabilities(Ring):
    """What the two forms of the log semiring share: a mantissa first, its derivative last."""

    def inverse(self, v: Vectors, x: Fields) -> Fields:
        raise NotImplementedError

    def share(self, v: Vectors, x: Fields) -> Vector:
        """A ratio of at most 1 as a plain number; in a dual ring, its derivative."""
        raise NotImplementedError

    def ratio(self, v: Vectors, x: Fields) -> Fields:
        """A number of about 1 or less, in the Scaled ring."""
        return x

    def _product_tangent(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.add(v.mul(x[0], y[-1]), v.mul(x[-1], y[0]))] if self.dual else []

    def _inverse_tangent(self, v: Vectors, inverse: Vector, x: Fields) -> Fields:
        return [v.mul(v.mul(v.sub(0.0, x[-1]), inverse), inverse)] if self.dual else []


class Scaled(Probabilities):
    """Plain probabilities, rescaled each frame: one multiply-add an arc, but a narrow range."""

    narrow_range = True

    def from_log(self, v: Vectors, x: Vector, tangent: Vector) -> Fields:
        mantissa, exponent = v.exp(x)
        value = v.if_above(exponent, MIN_EXPONENT, v.mul(mantissa, v.pow2(exponent)), 0.0)
        return [value, v.mul(value, tangent)][: self.fields]

    def constant(self, v: Vectors, is_one: bool) -> Fields:
        return [v.of(float(is_one)), v.of(0.0)][: self.fields]

    def plus(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.add(a, b) for a, b in zip(x, y, strict=True)]

    def times(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.mul(x[0], y[0]), *self._product_tangent(v, x, y)]

    def settle(self, v: Vectors, x: Fields) -> Fields:
        return [v.add(x[0], FLOOR), *x[1:]]

    def rescaler(self, v: Vectors, total: Fields) -> Fields:
        return [v.pow2(v.sub(0.0, v.exponent(total[0]))), v.of(0.0)][: self.fields]

    def log_parts(self, v: Vectors, x: Fields) -> tuple[Vector, Vector]:
        return x[0], v.of(0.0)

    def inverse(self, v: Vectors, x: Fields) -> Fields:
        inverse = v.reciprocal(x[0])
        return [inverse, *self._inverse_tangent(v, inverse, x)]

    def share(self, v: Vectors, x: Fields) -> Vector:
        # What is left of the floor must read as exactly 0.
        return v.if_above(x[0], 1e5 * FLOOR / MIN_OVERLAP, x[-1], 0.0)


class Wide(Probabilities):
    """A mantissa and a float64 exponent: the range of logs, with no exp or log in a sum."""

    primal_fields = 2

    def from_log(self, v: Vectors, x: Vector, tangent: Vector) -> Fields:
        mantissa, exponent = v.exp(x)
        return [mantissa, exponent, v.mul(mantissa, tangent)][: self.fields]

    def constant(self, v: Vectors, is_one: bool) -> Fields:
        return [v.of(1.0), v.of(0.0 if is_one else -math.inf), v.of(0.0)][: self.fields]

    def plus(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        top = v.max(x[1], y[1])
        x_scale, y_scale = v.pow2(v.sub(x[1], top)), v.pow2(v.sub(y[1], top))
        return [
            top if i == 1 else v.add(v.mul(x[i], x_scale), v.mul(y[i], y_scale))
            for i in range(self.fields)
        ]

    def times(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        return [v.mul(x[0], y[0]), v.add(x[1], y[1]), *self._product_tangent(v, x, y)]

    def settle(self, v: Vectors, x: Fields) -> Fields:
        excess = v.exponent(x[0])
        scale = v.pow2(v.sub(0.0, excess))
        return [v.mul(x[0], scale), v.add(x[1], excess), v.mul(x[-1], scale)][: self.fields]

    def log_parts(self, v: Vectors, x: Fields) -> tuple[Vector, Vector]:
        return x[0], v.mul(x[1], math.log(2))

    def inverse(self, v: Vectors, x: Fields) -> Fields:
        """The inverse of zero is zero, which gives a row with no path a gradient of 0."""
        inverse = v.if_above(x[1], -math.inf, v.reciprocal(x[0]), 1.0)
        exponent = v.if_above(x[1], -math.inf, v.sub(0.0, x[1]), -math.inf)
        return [inverse, exponent, *self._inverse_tangent(v, inverse, x)]

    def share(self, v: Vectors, x: Fields) -> Vector:
        # Exponents beyond 2 ** 53 are rounded, and only they can put a share above 1.
        exponent = v.if_above(x[1], 256.0, v.sub(0.0, v.exponent(x[0])), x[1])
        value = v.mul(x[-1] if self.dual else x[0], v.pow2(exponent))
        return v.if_above(x[1], MIN_EXPONENT, value, 0.0)

    def ratio(self, v: Vectors, x: Fields) -> Fields:
        # Even times Scaled's floor, the result is not denormal.
        scale = v.if_above(x[1], MIN_EXPONENT / 2, v.pow2(x[1]), 0.0)
        return [v.mul(mantissa, scale) for mantissa in x[::2]]


class Compensated(Probabilities):
    """A Wide number times exp(score), for large rows. The score is the third field.

    It holds a best path's sum, and what its additions round away goes into the Wide number. Each
    operation takes an exp or two, so a sweep is several times slower.
    """

    primal_fields = 3

    @functools.cached_property
    def _wide(self) -> Wide:
        return Wide(self.width, self.dual, self.items)

    def _times_exp(self, v: Vectors, x: Fields, score: Vector) -> Fields:
        """The Wide part of `x`, times exp(score). NaN comes of -inf, and counts as that."""
        mantissa, exponent = v.exp(v.max(score, -math.inf))
        return [v.mul(x[0], mantissa), v.add(x[1], exponent), *(v.mul(y, mantissa) for y in x[3:])]

    def _whole(self, v: Vectors, x: Fields) -> Fields:
        """A posterior or a count, as a Wide number. Only sums past 32 digits can make it huge."""
        mantissa, exponent, *tangent = self._wide.settle(v, self._times_exp(v, x, x[2]))
        return [mantissa, v.if_above(exponent, 32.0, 0.0, exponent), *tangent]

    def from_log(self, v: Vectors, x: Vector, tangent: Vector) -> Fields:
        bits = v.builder.and_(v.bits(x), v.ints(-1 << DROPPED_BITS))
        score = v.if_above(x, VAST, v.builder.bitcast(bits, v.type), x)
        return [v.of(1.0), v.if_above(x, -math.inf, 0.0, x), score, tangent][: self.fields]

    def constant(self, v: Vectors, is_one: bool) -> Fields:
        wide = self._wide.constant(v, is_one)
        return _with_score(wide, wide[1])

    def plus(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        top = v.max(x[2], y[2])
        terms = (self._times_exp(v, each, v.sub(each[2], top)) for each in (x, y))
        return _with_score(self._wide.plus(v, *terms), top)

    def times(self, v: Vectors, x: Fields, y: Fields) -> Fields:
        score = v.add(x[2], y[2])
        part = v.sub(score, x[2])  # Knuth's two-sum
        error = v.add(v.sub(x[2], v.sub(score, part)), v.sub(y[2], part))
        product = _with_score(self._wide.times(v, _wide_part(x), _wide_part(y)), score)
        return _with_score(self._times_exp(v, product, error), score)

    def settle(self, v: Vectors, x: Fields) -> Fields:
        return _with_score(self._wide.settle(v, _wide_part(x)), x[2])

    def log_parts(self, v: Vectors, x: Fields) -> tuple[Vector, Vector]:
        return x[0], v.add(self._wide.log_parts(v, x)[1], x[2])

    def inverse(self, v: Vectors, x: Fields) -> Fields:
        score = v.if_above(x[2], -math.inf, v.sub(0.0, x[2]), x[2])
        return _with_score(self._wide.inverse(v, _wide_part(x)), score)

    def share(self, v: Vectors, x: Fields) -> Vector:
        return self._wide.share(v, self._whole(v, x))

    def ratio(self, v: Vectors, x: Fields) -> Fields:
        return self._wide.ratio(v, self._whole(v, x))


def _wide_part(x: Fields) -> Fields:
    return [*x[:2], *x[3:]]


def _with_score(wide: Fields, score: Vector) -> Fields:
    return [*wide[:2], score, *wide[2:]]
