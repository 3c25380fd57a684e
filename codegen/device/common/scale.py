"""The softmax scale, and what a finished row gives."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
NO_MAXIMUM = -3.0e38  # finite, so that a row whose keys are all masked so far gives 0 and not NaN
HUGE = 2.0**27  # a smaller logit is rounded by 4 at most, which P has room for even in fp16


class Scale(NamedTuple):
    """The softmax scale in base 2, as `early * late`.

    `late` rides in the FMA that subtracts the row maximum. That needs a positive factor, and a small one, since the
    FMA does not round as the maximum did. Any other scale is `early`: it multiplies the scores before they are masked.
    """

    is_early: Boolean
    early: Float32
    late: Float32


def split_scale(scale: Float32) -> Scale:
    factor = scale * LOG2_E
    is_early = (factor < 1e-30) | (factor > 2.0)
    early, late = cutlass.select_(is_early, factor, 1.0), cutlass.select_(is_early, 1.0, factor)
    return Scale(is_early, Float32(early), Float32(late))


def split_scales(first: Float32, second: Float32) -> Scale:
    """Of a thread's two rows. Unless they are the same, they are early, and `early` has both."""
    both = split_scale(first)
    is_early = both.is_early | (first != second)
    early = [Float32(cutlass.select_(is_early, scale * LOG2_E, 1.0)) for scale in (first, second)]
    return Scale(is_early, early, Float32(cutlass.select_(is_early, 1.0, both.late)))


def logit_of(score: Float32, scale: Float32) -> Float32:
    """Rounded, and never fused into what follows."""
    return cute.math.mul(score, Float32(scale), rounding=cute.math.RoundingMode.NEAREST_EVEN)


def is_huge(logit: Float32) -> Boolean:
    """Whether it may be too far from the product that it was rounded from to serve as the offset of an FMA."""
    return cute.math.absf(logit) >= HUGE


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def inverse_sum(row_sum: Float32) -> Float32:
    """A row that sees no key has a sum of 0, and an output of 0."""
    return Float32(cutlass.select_(row_sum == 0.0, 0.0, cute.arch.rcp_approx(row_sum)))


def log_sum_exp(row_max: Float32, row_sum: Float32) -> Float32:
    return (row_max + cute.math.log2(row_sum, fastmath=True)) * LN_2


def natural_max(row_max: Float32, row_sum: Float32) -> Float32:
    """The row maximum as callers see it: in natural-log units, and -inf for a row that sees no key."""
    return Float32(cutlass.select_(row_sum == 0.0, -Float32.inf, row_max * LN_2))
