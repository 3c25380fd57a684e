"""Softmax with a fixed maximum, on a wgmma accumulator."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32

from ..common.scale import LOG2_E, exp2
from .softmax import quad_reduce, row_of


class FixedSoftmax(NamedTuple):
    """The running state of a thread's two rows."""

    total: cute.Tensor  # this thread's share of the sum

    def reset(self) -> None:
        self.total.fill(0.0)

    def weigh(self, scores: cute.Tensor, scale: Float32, offset: float) -> None:
        """Turns the scores into their weights, and sums them."""
        for r in range(2):
            row = row_of(scores, r)
            row.store(exp2(row.load() * scale - offset * LOG2_E))
            self.total[r] += row.load().reduce(cute.ReductionOp.ADD, -0.0, 0)

    def row_sum(self, r: int) -> Float32:
        return quad_reduce(self.total[r], Float32.__add__)


def fixed_softmax() -> FixedSoftmax:
    return FixedSoftmax(cute.make_rmem_tensor(2, Float32))
