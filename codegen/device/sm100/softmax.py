"""Softmax on the scores of a row that one thread holds, in Blackwell's packed and three-input arithmetic."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.hiding import keep_elements
from ..common.rows import to_output
from ..common.scale import Scale, is_huge, logit_of, split_scale


def span(values: cute.Tensor, start: int, count: int) -> cute.Tensor:
    return cute.make_tensor(values.iterator + start, count)


def in_registers(values: cute.TensorSSA, dtype: type) -> cute.Tensor:
    result = cute.make_rmem_tensor(values.shape, dtype)
    result.store(values.to(dtype))
    return result


def counting_up(count: int) -> cute.TensorSSA:
    numbers = cute.make_rmem_tensor(count, Int32)
    for i in range(count):
        numbers[i] = i
    return numbers.load()


def scaled(values: cute.Tensor, factor: Float32, dtype: type = Float32) -> cute.Tensor:
    products = cute.arch.mul_packed_f32x2(values.load(), cute.full(values.shape, factor, Float32))
    return in_registers(to_output(products, dtype), dtype)


def split_in_warp(scale: Float32) -> Scale:
    """Each row may have its own, but a warp must take one path. `early` is 1 in a row that did not need it."""
    own = split_scale(scale)
    return own._replace(is_early=cute.arch.vote_any_sync(own.is_early))


class ThreadRow(NamedTuple):
    scores: cute.Tensor

    def keep_before(self, end: Int32) -> None:
        keep_elements(self.scores, Int32(0), end)

    def keep_between(self, start: Int32, end: Int32) -> None:
        keep_elements(self.scores, start, end)


def row_peak(scores: cute.Tensor) -> Float32:
    """Four chains, so that no instruction waits for the one before it. It keeps a NaN, which a polynomial would not."""
    peaks = [scores[i] for i in range(4)]
    for pair in range(2, cute.size(scores) // 2):
        peaks[pair % 4] = cute.arch.fmax(peaks[pair % 4], scores[2 * pair], scores[2 * pair + 1], nan=True)
    return cute.arch.fmax(cute.arch.fmax(*peaks[:3], nan=True), peaks[3], nan=True)


def row_total(values: cute.Tensor) -> Float32:
    sums = span(values, 0, 4).load()
    for i in range(4, cute.size(values), 4):
        sums = cute.arch.add_packed_f32x2(sums, span(values, i, 4).load())
    low, high = cute.arch.add_packed_f32x2((sums[0], sums[1]), (sums[2], sums[3]))
    return low + high


def exponent_terms(peak: Float32, scale: Float32, row_max: Float32) -> tuple[Float32, Float32]:
    """The factor and offset that turn scores up to `peak` into exponents: as a rule, the scale and the row's maximum.

    Under a huge maximum the factor is the power of two in the scale, whose products are exact. Scores that differ at
    all are then so far apart that only the largest count.
    """
    power = (Float32(scale).bitcast(Uint32) & 0x7F800000).bitcast(Float32)
    offset, huge = peak * power + (row_max - logit_of(peak, scale)), is_huge(row_max) & (peak > -Float32.inf)
    return Float32(cutlass.select_(huge, power, Float32(scale))), Float32(cutlass.select_(huge, offset, row_max))


def exponents(scores: cute.Tensor, factor: Float32, offset: Float32) -> cute.TensorSSA:
    factors, addends = (cute.full(scores.shape, value, Float32) for value in (factor, -offset))
    return cute.arch.fma_packed_f32x2(scores.load(), factors, addends)


def exp2_each(powers: cute.TensorSSA) -> cute.Tensor:
    return in_registers(cute.math.exp2(powers, fastmath=True), Float32)


def exp2_mixed(powers: cute.TensorSSA, polynomial_pairs: int) -> cute.Tensor:
    """Of every 16 pairs, some go to the FMA units, which would otherwise wait for the exp2 unit."""
    x, results = in_registers(powers, Float32), exp2_each(powers)
    for first in range(0, cute.size(x), 32):
        count = min(2 * polynomial_pairs, cute.size(x) - first)
        span(results, first, count).store(exp2_by_polynomial(span(x, first, count).load()))
    return results


def exp2_by_polynomial(powers: cute.TensorSSA) -> cute.TensorSSA:
    """2^floor(x) times a cubic in the fraction. The relative error is under 9e-5, and -inf gives exactly 0."""
    x = cute.where(powers < -127.0, -127.0, powers)
    shifter = cute.full_like(x, 1.5 * 2**23)  # adding this leaves the integer part in the lowest bits
    shifted = cute.arch.add_packed_f32x2(x, shifter, rnd="rm")
    fraction = cute.arch.sub_packed_f32x2(x, cute.arch.sub_packed_f32x2(shifted, shifter))
    cubic = cute.full_like(x, 0.077067197)
    for coefficient in (0.22764482, 0.69511682, 1.0):
        cubic = cute.arch.fma_packed_f32x2(cubic, fraction, cute.full_like(x, coefficient))
    return (shifted.bitcast(Int32) * 2**23 + cubic.bitcast(Int32)).bitcast(Float32)
