"""Ring elements ("packs") as values inside Numba kernels, where they live in registers.

In memory, pack `i` of a float64 array starts at `i * ring.size`. It holds item after item, and each
item field after field.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from k2grad.runtime.numba.intrinsics import Emit, Kinds, as_intrinsic
from k2grad.runtime.numba.jit import inlined
from k2grad.runtime.numba.rings import Compensated, Fields, Probabilities, Ring, RingType, Tropical
from k2grad.runtime.numba.vector_ir import Vectors
from k2grad.runtime.scores import EXTREME, LOWEST, POISON

_INT = ir.IntType(64)


class _PackType(types.Type):  # type: ignore[misc]
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        super().__init__(f"Pack({ring})")


@register_model(_PackType)
class _PackModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: object, pack: _PackType) -> None:
        vector = ir.VectorType(ir.DoubleType(), pack.ring.width)
        super().__init__(manager, pack, ir.LiteralStructType([vector] * pack.ring.fields))


register_model(RingType)(models.OpaqueModel)
typeof_impl.register(Ring)(lambda ring, _: ring._numba_type_)
unbox(RingType)(lambda _type, _value, c: NativeValue(c.context.get_dummy_value()))


class _Site(NamedTuple):
    """What an operation needs to emit its code. The ring is that of its first argument."""

    ring: Ring
    v: Vectors

    @property
    def sums(self) -> Probabilities:
        return cast(Probabilities, self.ring)

    def offset(self, index: ir.Value, step: int, extra: int = 0) -> ir.Value:
        return self.v.builder.add(self.v.builder.mul(index, _INT(step)), _INT(extra))


def _aggregate(builder: ir.IRBuilder, kind: types.Type, members: list[ir.Value]) -> ir.Value:
    whole = kind(ir.Undefined)
    for index, member in enumerate(members):
        whole = builder.insert_value(whole, member, index)
    return whole


def _operation(result: Callable[[Ring], types.Type]) -> Callable[[Emit], Any]:
    """Make `emit(site, *arguments)` callable in kernels as `emit(*arguments)`."""

    def decorate(emit: Emit) -> Any:
        def lower(_: object, builder: ir.IRBuilder, kinds: Kinds, values: Fields) -> ir.Value:
            for at, kind in enumerate(kinds):
                if isinstance(kind, _PackType):
                    fields = range(kind.ring.fields)
                    values[at] = [builder.extract_value(values[at], i) for i in fields]
            out = emit(_Site(kinds[0].ring, Vectors(builder, kinds[0].ring.width)), *values)
            if isinstance(out, list):
                return _aggregate(builder, ir.LiteralStructType([x.type for x in out]), out)
            return out

        return as_intrinsic(emit, lambda kinds: result(kinds[0].ring), lower)

    return decorate


def _constant(read: Callable[[Ring], int]) -> Any:
    """A fact about a ring, which the compiler knows."""
    return _operation(lambda _: types.int64)(lambda site, ring: _INT(int(read(site.ring))))


_gives_pack = _operation(_PackType)
_gives_nothing = _operation(lambda _: types.none)
width = _constant(lambda ring: ring.width)
items = _constant(lambda ring: ring.items)
rows = _constant(lambda ring: ring.rows)
size = _constant(lambda ring: ring.size)
is_dual = _constant(lambda ring: ring.dual)
has_narrow_range = _constant(lambda ring: ring.narrow_range)
is_tropical = _constant(lambda ring: isinstance(ring, Tropical))
is_compensated = _constant(lambda ring: isinstance(ring, Compensated))


@_gives_pack
def zero(site: _Site, ring: Ring) -> Fields:
    return site.ring.constant(site.v, False)


@_gives_pack
def one(site: _Site, ring: Ring) -> Fields:
    return site.ring.constant(site.v, True)


@_gives_pack
def ones_at(site: _Site, ring: Ring, first: ir.Value, count: ir.Value) -> Fields:
    """One in `count` lanes from the `first` on, and zero in the others."""
    builder, lanes = site.v.builder, range(site.ring.width)
    is_one = [builder.icmp_unsigned("<", builder.sub(_INT(i), first), count) for i in lanes]
    mask = ir.VectorType(ir.IntType(1), len(lanes))(ir.Undefined)
    for lane in lanes:
        mask = builder.insert_element(mask, is_one[lane], _INT(lane))
    pairs = zip(site.ring.constant(site.v, True), site.ring.constant(site.v, False), strict=True)
    return [builder.select(mask, *pair) for pair in pairs]


@_gives_pack
def plus(site: _Site, x: Fields, y: Fields) -> Fields:
    return site.ring.plus(site.v, x, y)


@_gives_pack
def times(site: _Site, x: Fields, y: Fields) -> Fields:
    return site.ring.times(site.v, x, y)


@_gives_pack
def settle(site: _Site, x: Fields) -> Fields:
    return site.ring.settle(site.v, x)


@_gives_pack
def inverse(site: _Site, x: Fields) -> Fields:
    return site.sums.inverse(site.v, x)


@_gives_pack
def rescaler(site: _Site, total: Fields) -> Fields:
    return site.ring.rescaler(site.v, total)


@_gives_pack
def from_logs(
    site: _Site, ring: Ring, logs: ir.Value, tangents: ir.Value, index: ir.Value
) -> Fields:
    """The pack for vector `index` of plain scores. Only a dual ring reads their `tangents`."""
    offset = site.offset(index, site.ring.width)
    tangent = site.v.load(tangents, offset) if site.ring.dual else 0.0
    return site.ring.from_log(site.v, site.v.load(logs, offset), tangent)


@_gives_pack
def from_scores(
    site: _Site, ring: Ring, scores: ir.Value, tangents: ir.Value, index: ir.Value
) -> Fields:
    """`from_logs`, for a caller's scores that have not been through `admit`."""
    v, offset = site.v, site.offset(index, site.ring.width)
    given = v.load(scores, offset)
    logs = v.if_above(LOWEST, given, -math.inf, v.if_above(EXTREME, given, given, POISON))
    return site.ring.from_log(v, logs, v.load(tangents, offset) if site.ring.dual else 0.0)


@_gives_nothing
def store_ratio(
    site: _Site, x: Fields, values: ir.Value, tangents: ir.Value, index: ir.Value
) -> None:
    """Write a Wide number of at most 1 as vector `index` of plain values, and of their tangents."""
    for data, vector in zip((values, tangents), site.sums.ratio(site.v, x), strict=False):
        site.v.store(data, site.offset(index, site.ring.width), vector)


@_gives_pack
def load_ratio(
    site: _Site, ring: Ring, values: ir.Value, tangents: ir.Value, index: ir.Value
) -> Fields:
    """What `store_ratio` wrote, in the Scaled ring."""
    offset = site.offset(index, site.ring.width)
    return [site.v.load(data, offset) for data in (values, tangents)[: site.ring.fields]]


def _fields(site: _Site, in_memory: ir.Value) -> Fields:
    """Takes apart a vector that holds a whole pack."""
    ring = site.ring
    starts = [
        item * ring.fields * ring.rows + row
        for item in range(ring.items)
        for row in range(ring.rows)
    ]
    return [
        site.v.shuffle(in_memory, in_memory, [start + field * ring.rows for start in starts])
        for field in range(ring.fields)
    ]


def _item(site: _Site, x: Fields, item: int) -> ir.Value:
    """As it lies in memory."""
    lanes = list(range(item * site.ring.rows, (item + 1) * site.ring.rows))
    return site.v.join([site.v.shuffle(field, field, lanes) for field in x])


def _items_at(site: _Site, first: ir.Value, indices: ir.Value, index: ir.Value) -> list[ir.Value]:
    """The offsets of the items that row `index` of the `indices` numbers, from pack `first` on."""
    ring, builder = site.ring, site.v.builder
    numbers = (
        builder.load(builder.gep(indices, [site.offset(index, ring.items, item)]))
        for item in range(ring.items)
    )
    base, size = site.offset(first, ring.size), ring.fields * ring.rows
    return [builder.add(base, site.offset(builder.zext(each, _INT), size)) for each in numbers]


def _load(site: _Site, data: ir.Value, index: ir.Value) -> Fields:
    whole = Vectors(site.v.builder, site.ring.size)
    return _fields(site, whole.load(data, site.offset(index, site.ring.size)))


@_gives_pack
def load(site: _Site, ring: Ring, data: ir.Value, index: ir.Value) -> Fields:
    return _load(site, data, index)


@_gives_pack
def load_weight(site: _Site, ring: Ring, data: ir.Value, index: ir.Value) -> Fields:
    """Load a pack of `ring.for_weights`, across all lanes."""
    stored, width = site.ring.for_weights, site.ring.width
    fields = _load(_Site(stored, site.v), data, index)
    lanes = [lane * stored.width // width for lane in range(width)]
    return [site.v.shuffle(field, field, lanes) for field in fields]


def _pick(
    site: _Site, data: ir.Value, first: ir.Value, indices: ir.Value, index: ir.Value
) -> Fields:
    one = Vectors(site.v.builder, site.ring.fields * site.ring.rows)
    offsets = _items_at(site, first, indices, index)
    return _fields(site, site.v.join([one.load(data, offset) for offset in offsets]))


def _repeat(site: _Site, data: ir.Value, first: ir.Value, number: ir.Value) -> Fields:
    one = Vectors(site.v.builder, site.ring.fields * site.ring.rows)
    offset = one.builder.add(site.offset(first, site.ring.size), site.offset(number, one.width))
    return _fields(site, site.v.join([one.load(data, offset)] * site.ring.items))


def _store(site: _Site, x: Fields, data: ir.Value, index: ir.Value) -> None:
    whole = site.v.join([_item(site, x, item) for item in range(site.ring.items)])
    Vectors(site.v.builder, site.ring.size).store(data, site.offset(index, site.ring.size), whole)


@_gives_pack
def pick(
    site: _Site, ring: Ring, data: ir.Value, first: ir.Value, indices: ir.Value, index: ir.Value
) -> Fields:
    """The items that row `index` of the uint32 `indices` numbers, from pack `first` on."""
    return _pick(site, data, first, indices, index)


@_gives_pack
def repeat_item(
    site: _Site, ring: Ring, data: ir.Value, first: ir.Value, number: ir.Value
) -> Fields:
    """One item, from pack `first` on, in place of each."""
    return _repeat(site, data, first, number)


@_gives_pack
def load_from(site: _Site, ring: Ring, data: ir.Value, first: ir.Value, number: ir.Value) -> Fields:
    """The consecutive items that start with one, from pack `first` on."""
    start = site.offset(number, site.ring.fields * site.ring.rows)
    return _load(site, site.v.builder.gep(data, [start]), first)


@_gives_nothing
def add_to(site: _Site, x: Fields, data: ir.Value, indices: ir.Value, index: ir.Value) -> None:
    """Add plain items to those that `pick` would take."""
    one = Vectors(site.v.builder, site.ring.fields * site.ring.rows)
    for item, at in enumerate(_items_at(site, _INT(0), indices, index)):
        one.store(data, at, one.add(one.load(data, at), _item(site, x, item)))


@_gives_pack
def across(site: _Site, x: Fields) -> Fields:
    """The sum of the items, in each of them."""
    ring, half = site.ring, site.ring.width // 2
    while half >= ring.rows:
        lanes = [lane ^ half for lane in range(ring.width)]
        x, half = ring.plus(site.v, x, [site.v.shuffle(f, f, lanes) for f in x]), half // 2
    return x


@_operation(lambda ring: _PackType(ring.plain))
def plain(site: _Site, x: Fields) -> Fields:
    return site.sums.ratio(site.v, x)


def _by_lane(site: _Site) -> _Site:
    """For a *table*, in which each lane is an item."""
    return _Site(dataclasses.replace(site.ring, items=site.ring.width), site.v)


@_gives_pack
def look_up(
    site: _Site, ring: Ring, data: ir.Value, first: ir.Value, indices: ir.Value, index: ir.Value
) -> Fields:
    """`pick` from a table."""
    return _pick(_by_lane(site), data, first, indices, index)


@_gives_pack
def look_up_first(site: _Site, ring: Ring, data: ir.Value, first: ir.Value) -> Fields:
    """A table's first item, in every lane."""
    return _repeat(_by_lane(site), data, first, _INT(0))


@_gives_nothing
def store_in_table(site: _Site, x: Fields, data: ir.Value, index: ir.Value) -> None:
    _store(_by_lane(site), x, data, index)


@_gives_nothing
def store(site: _Site, x: Fields, data: ir.Value, index: ir.Value) -> None:
    _store(site, x, data, index)


@_gives_nothing
def store_share(site: _Site, x: Fields, data: ir.Value, index: ir.Value) -> None:
    """Write a posterior as vector `index` of plain numbers."""
    site.v.store(data, site.offset(index, site.ring.width), site.sums.share(site.v, x))


@_gives_pack
def choose(site: _Site, x: Fields, y: Fields, mask: ir.Value, index: ir.Value) -> Fields:
    """`x` in the lanes where vector `index` of the float `mask` is positive, else `y`."""
    flags = site.v.load(mask, site.offset(index, site.ring.width))
    return [site.v.if_above(flags, 0.0, a, b) for a, b in zip(x, y, strict=True)]


def _window(site: _Site, low: Fields, high: Fields, start: int) -> Fields:
    lanes = list(range(start, start + site.ring.width))
    return [site.v.shuffle(a, b, lanes) for a, b in zip(low, high, strict=True)]


@_gives_pack
def previous_lanes(site: _Site, before: Fields, x: Fields) -> Fields:
    """Each lane's left neighbour, where `before` is the pack to the left of `x`."""
    return _window(site, before, x, site.ring.width - 1)


@_gives_pack
def next_lanes(site: _Site, x: Fields, after: Fields) -> Fields:
    return _window(site, x, after, 1)


@_gives_pack
def repeat_lane(site: _Site, x: Fields, lane: ir.Value) -> Fields:
    builder, count = site.v.builder, site.ring.width
    firsts = [builder.insert_element(f, builder.extract_element(f, lane), _INT(0)) for f in x]
    return [site.v.shuffle(first, first, [0] * count) for first in firsts]


@_operation(lambda _: types.UniTuple(types.float64, 2))
def log_parts(site: _Site, x: Fields, lane: ir.Value) -> ir.Value:
    builder = site.v.builder
    parts = site.ring.log_parts(site.v, x)
    numbers = [builder.extract_element(part, lane) for part in parts]
    return _aggregate(builder, ir.ArrayType(ir.DoubleType(), len(numbers)), numbers)


def _prefetch(_: object, builder: ir.IRBuilder, __: Kinds, values: Fields) -> None:
    address = builder.bitcast(builder.gep(values[0], values[1:]), ir.IntType(8).as_pointer())
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
    builder.call(function, [address, word(0), word(3), word(1)])  # to read, soon, as data


# Starts to load array[index]. An index out of range is harmless.
prefetch = as_intrinsic(lambda _, array, index: None, lambda _: types.none, _prefetch)


@inlined
def to_log(x: float, lane: int) -> float:
    mantissa, score = log_parts(x, lane)
    return float(math.log(mantissa) + score)


@inlined
def admit(score: float) -> float:
    """A caller's score as the rings take it."""
    if score < LOWEST:
        return -math.inf
    return score if score < EXTREME else POISON


@_gives_nothing
def weigh_shares(site: _Site, x: Fields, factors: ir.Value, out: ir.Value) -> None:
    """Write each item's sum of posteriors times factors to its lanes. A posterior of 0 adds 0."""
    v, shares = site.v, site.sums.share(site.v, x)
    is_zero = v.builder.fcmp_ordered("==", shares, v.of(0.0))
    terms = v.builder.select(is_zero, shares, v.mul(shares, v.load(factors, _INT(0))))
    half = site.ring.rows // 2
    while half:
        terms = v.add(terms, v.shuffle(terms, terms, [lane ^ half for lane in range(v.width)]))
        half //= 2
    v.store(out, _INT(0), terms)
