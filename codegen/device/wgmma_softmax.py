"""Online softmax on a wgmma accumulator.

A thread holds two rows, 8 apart. Of every 8 columns it has two, and the other threads of its quad have the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from .scale import NO_MAXIMUM, exp2
from .wgmma import warpgroup_thread


def thread_rows() -> tuple[Int32, Int32]:
    """This thread's two rows among its warpgroup's 64."""
    thread = warpgroup_thread()
    row = (thread >> 5) * 16 + ((thread & 31) >> 2)
    return row, row + 8


def quad_lane() -> Int32:
    return cute.arch.thread_idx()[0] & 3


def row_of(values: cute.Tensor, row: int) -> cute.Tensor:
    """This thread's elements of one of its two rows, from left to right."""
    return cute.make_tensor(values.iterator + 2 * row, cute.make_layout((2, cute.size(values) // 4), stride=(1, 4)))


def mask_from(scores: cute.Tensor, end: Int32) -> None:
    """Hides a row's columns from `end` on."""
    end -= 2 * quad_lane()
    for i in range(cute.size(scores)):
        scores[i] = Float32(cutlass.select_(i // 2 * 8 + i % 2 < end, scores[i], -Float32.inf))


def mask_before(scores: cute.Tensor, start: Int32) -> None:
    """Hides a row's columns before `start`."""
    start -= 2 * quad_lane()
    for i in range(cute.size(scores)):
        scores[i] = Float32(cutlass.select_(i // 2 * 8 + i % 2 >= start, scores[i], -Float32.inf))


def multiply_rows(values: cute.Tensor, factors: cute.Tensor) -> None:
    for row in range(2):
        part = row_of(values, row)
        part.store(part.load() * factors[row])


def thread_reduce(row: cute.Tensor, combine: Callable[[Float32, Float32], Float32]) -> Float32:
    """In two chains, which with a thread's two rows hides the latency of each step."""
    chains = [row[0], row[1]]
    for i in range(2, cute.size(row)):
        chains[i % 2] = combine(chains[i % 2], row[i])
    return combine(*chains)


def quad_reduce(value: Float32, combine: Callable[[Float32, Float32], Float32]) -> Float32:
    value = combine(value, cute.arch.shuffle_sync_bfly(value, 1))
    return combine(value, cute.arch.shuffle_sync_bfly(value, 2))


def add(a: Float32, b: Float32) -> Float32:
    return a + b


class RowSoftmax(NamedTuple):
    """The running state of a thread's two rows. Scores and maxima are scaled, in base 2."""

    maximum: cute.Tensor
    total: cute.Tensor  # this thread's share of the sum
    shrink: cute.Tensor  # what the last change of the maximum does to everything summed before it

    def reset(self) -> None:
        self.maximum.fill(NO_MAXIMUM)
        self.total.fill(0.0)

    def raise_maximum(self, peaks: list[Float32]) -> None:
        for row in range(2):
            maximum = cute.arch.fmax(self.maximum[row], quad_reduce(peaks[row], cute.arch.fmax))
            self.shrink[row] = exp2(self.maximum[row] - maximum)
            self.total[row] *= self.shrink[row]
            self.maximum[row] = maximum

    def exponentiate(self, scores: cute.Tensor, scale: Float32, poly: int = 0) -> None:
        for row in range(2):
            part, offset = row_of(scores, row), -self.maximum[row]
            for i in range(cute.size(part)):
                x = cute.math.fma(part[i], scale, offset)
                part[i] = poly_exp2(x) if poly and i % poly == poly // 2 else exp2(x)
            self.total[row] += thread_reduce(part, add)

    def sums(self) -> list[Float32]:
        return [quad_reduce(self.total[row], add) for row in range(2)]


def poly_exp2(x: Float32) -> Float32:
    x = cute.arch.fmax(x, -127.0)
    shifted = x + 12582912.0
    f = x - (shifted - 12582912.0)
    p = cute.math.fma(cute.math.fma(cute.math.fma(Float32(0.05500893), f, Float32(0.24221097)), f, Float32(0.6932829)), f, Float32(1.0))
    return (p.bitcast(Int32) + (shifted.bitcast(Int32) << 23)).bitcast(Float32)


def row_softmax() -> RowSoftmax:
    return RowSoftmax(*(cute.make_rmem_tensor(2, Float32) for _ in range(3)))


def thread_peaks(scores: cute.Tensor, scale: Float32) -> list[Float32]:
    return [thread_reduce(row_of(scores, row), cute.arch.fmax) * scale for row in range(2)]


def any_above(softmax: RowSoftmax, peaks: list[Float32], threshold: float) -> Boolean:
    """Whether a score of this warp passes its row's maximum by more than `threshold`."""
    excess = cute.arch.fmax(peaks[0] - softmax.maximum[0], peaks[1] - softmax.maximum[1])
    return cute.arch.vote_any_sync(excess > threshold)


def exponentials(softmax: RowSoftmax, scores: cute.Tensor, scale: Float32, tP: cute.Tensor, poly: int) -> list[Float32]:
    p = cute.make_rmem_tensor_like(scores)
    for i in range(cute.size(scores)):
        x = cute.math.fma(scores[i], scale, -softmax.maximum[i // 2 % 2])
        p[i] = poly_exp2(cute.arch.fmin(x, 100.0)) if poly and i % poly == poly // 2 else exp2(x)
    narrow(p, tP)
    return [thread_reduce(row_of(p, row), add) for row in range(2)]
