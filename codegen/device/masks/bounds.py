"""The arithmetic of `mask.where`: on numbers, and on the ranges that they take over a whole tile."""

from functools import reduce
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32

from ..common.order import choose


def floor_div(x: Int32, divisor: Int32) -> Int32:
    """Rounds down, as Python does. A divisor below 1 counts as 1."""
    sign = Int32(x) >> 31
    return Int32(Uint32(x ^ sign) // Uint32(cutlass.max(divisor, 1))) ^ sign


def floor_mod(x: Int32, divisor: Int32) -> Int32:
    return x - floor_div(x, divisor) * cutlass.max(divisor, 1)


def whole_abs(x: Int32) -> Int32:
    return cutlass.max(x, -x)


class Bounds(NamedTuple):
    """The least and the most that a number can be."""

    low: Int32
    high: Int32


def exactly(x: int) -> Bounds:
    return Bounds(Int32(x), Int32(x))


def hull(values: list[Int64]) -> Bounds:
    """A number that may have wrapped round can be any."""
    low, high = reduce(cutlass.min, values), reduce(cutlass.max, values)
    fits = (low >= -(2**31)) & (high < 2**31)
    return Bounds(choose(fits, Int32(low), Int32(-(2**31))), choose(fits, Int32(high), Int32(2**31 - 1)))


def bounds_add(x: Bounds, y: Bounds) -> Bounds:
    return hull([Int64(x.low) + Int64(y.low), Int64(x.high) + Int64(y.high)])


def bounds_sub(x: Bounds, y: Bounds) -> Bounds:
    return hull([Int64(x.low) - Int64(y.high), Int64(x.high) - Int64(y.low)])


def bounds_neg(x: Bounds) -> Bounds:
    return bounds_sub(exactly(0), x)


def bounds_mul(x: Bounds, y: Bounds) -> Bounds:
    return hull([Int64(left) * Int64(right) for left in x for right in y])


def bounds_div(x: Bounds, y: Bounds) -> Bounds:
    return hull([Int64(floor_div(left, right)) for left in x for right in y])


def bounds_mod(x: Bounds, y: Bounds) -> Bounds:
    rises = (y.low == y.high) & (floor_div(x.low, y.low) == floor_div(x.high, y.low))
    most = cutlass.max(y.high, 1) - 1
    return Bounds(choose(rises, floor_mod(x.low, y.low), 0), choose(rises, floor_mod(x.high, y.low), most))


def bounds_abs(x: Bounds) -> Bounds:
    low, high = Int64(x.low), Int64(x.high)
    return hull([cutlass.max(low, -high, Int64(0)), cutlass.max(-low, high)])


def bounds_min(x: Bounds, y: Bounds) -> Bounds:
    return Bounds(*map(cutlass.min, x, y))


def bounds_max(x: Bounds, y: Bounds) -> Bounds:
    return Bounds(*map(cutlass.max, x, y))


class Verdict(NamedTuple):
    """Whether a condition holds everywhere within some bounds, and whether it may hold anywhere."""

    surely: Boolean
    possibly: Boolean


def is_less(x: Bounds, y: Bounds) -> Verdict:
    return Verdict(x.high < y.low, x.low < y.high)


def is_equal(x: Bounds, y: Bounds) -> Verdict:
    return Verdict((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def negated(x: Verdict) -> Verdict:
    return Verdict(~x.possibly, ~x.surely)


def both_hold(x: Verdict, y: Verdict) -> Verdict:
    return Verdict(x.surely & y.surely, x.possibly & y.possibly)


def either_holds(x: Verdict, y: Verdict) -> Verdict:
    return Verdict(x.surely | y.surely, x.possibly | y.possibly)
