"""Weights that need no running maximum. A score times `scale` is its logit in base 2, and `offset` is in natural units.

`scale` is positive, so a hidden score, which is -inf, weighs exactly 0. A slope is a weight's derivative by its logit.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .order import choose
from .rows import Place, aligned_piece
from .scale import LN_2, LOG2_E, NO_MAXIMUM, exp2
from .score_functions import score_max, score_reciprocal


def sigmoid_weights(scores: cute.TensorSSA, scale: Float32, offset: float) -> cute.TensorSSA:
    """Not by tanh, with which a small weight would be a difference that cancels."""
    return score_reciprocal(exp2(scores * -scale + offset * LOG2_E) + 1.0)


def sigmoid_slopes(weights: cute.TensorSSA) -> cute.TensorSSA:
    return weights - weights * weights


def relu_weights(scores: cute.TensorSSA, scale: Float32, offset: float) -> cute.TensorSSA:
    """A NaN stays one."""
    return score_max(scores * (scale * LN_2) - offset, cute.full_like(scores, 0.0))


def relu_slopes(weights: cute.TensorSSA) -> cute.TensorSSA:
    """A NaN stays one."""
    return cute.where(weights > 0.0, cute.full_like(weights, 1.0), weights)


def fixed_maximum(offset: float, row_sum: Float32) -> Float32:
    """What stands for a finished row's maximum. One that saw no key has none, so that any sink outweighs it."""
    return Float32(cutlass.select_(row_sum == 0.0, Float32(NO_MAXIMUM), Float32(offset * LOG2_E)))


@cute.jit
def add_splits(outs: cute.Tensor, place: Place, batches: Int32, column: Int32) -> cute.TensorSSA:
    """Four columns of a row that is not normalized, over all splits."""
    out = cute.full(4, 0.0, Float32)
    for first in cutlass.range(place.batch, outs.shape[0], 8 * batches, unroll=1):
        # Eight at a time, so that their loads are in flight together. Those past the last weigh nothing.
        for i in cutlass.range_constexpr(8):
            exists = first + i * batches < outs.shape[0]
            index = choose(exists, first + i * batches, first)
            out += aligned_piece(outs[index, place.token, place.head, None], column, 4).load() * Float32(exists)
    return out
