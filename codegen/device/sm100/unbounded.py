"""Exponentials of powers that no maximum has bounded."""

import cutlass.cute as cute
from cutlass import Float32

from .softmax import exp2_by_polynomial, exp2_each, in_registers, span


def exp2_mixed_unbounded(powers: cute.TensorSSA, polynomial_pairs: int) -> cute.Tensor:
    """Of every 16 pairs, some go to the FMA units. The polynomial alone would lose an overflow or a NaN."""
    x, results = in_registers(powers, Float32), exp2_each(powers)
    for first in range(0, cute.size(x), 32):
        count = min(2 * polynomial_pairs, cute.size(x) - first)
        share = span(x, first, count).load()
        values = cute.where(share < 128.0, exp2_by_polynomial(share), share + Float32.inf)
        span(results, first, count).store(values)
    return results
