"""Online softmax on a wgmma accumulator.

A thread holds two rows, 8 apart. Of every 8 columns it has two, and the other threads of its quad have the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.scale import NO_MAXIMUM, exp2
from .wgmma import narrow, warpgroup_thread


def thread_row(r: int) -> Int32:
    """One of this thread's two rows among its warpgroup's 64."""
    thread = warpgroup_thread()
    return (thread >> 5) * 16 + ((thread & 31) >> 2) + 8 * r


def quad_lane() -> Int32:
    return cute.arch.thread_idx()[0] & 3


def row_of(values: cute.Tensor, r: int) -> cute.Tensor:
    """This thread's elements of one of its two rows, from left to right."""
    return cute.make_tensor(values.iterator + 2 * r, cute.make_layout((2, cute.size(values) // 4), stride=(1, 4)))


def columns_of(row: cute.Tensor) -> cute.TensorSSA:
    """The columns of a row's elements in the quad's first thread. Each further thread's are two more."""
    columns = cute.make_rmem_tensor(row.shape, Int32)
    for i in range(cute.size(row)):
        columns[i] = i // 2 * 8 + i % 2
    return columns.load()


class QuadRow(NamedTuple):
    row: cute.Tensor

    def keep_before(self, end: Int32) -> None:
        self.row.store(cute.where(columns_of(self.row) < end - 2 * quad_lane(), self.row.load(), -Float32.inf))

    def keep_between(self, start: Int32, end: Int32) -> None:
        self.keep_before(end)
        self.row.store(cute.where(columns_of(self.row) >= start - 2 * quad_lane(), self.row.load(), -Float32.inf))


def multiply_rows(values: cute.Tensor, factors: list[Float32]) -> None:
    for r in range(2):
        row_of(values, r).store(row_of(values, r).load() * factors[r])


def quad_reduce(value: Float32, merge: Callable[[Float32, Float32], Float32]) -> Float32:
    value = merge(value, cute.arch.shuffle_sync_bfly(value, 1))
    return merge(value, cute.arch.shuffle_sync_bfly(value, 2))


class RowSoftmax(NamedTuple):
    """The running state of a thread's two rows, in base 2. A maximum may lag behind its row's scores."""

    maximum: cute.Tensor
    total: cute.Tensor  # this thread's share of the sum

    def reset(self) -> None:
        self.maximum.fill(NO_MAXIMUM)
        self.total.fill(0.0)

    def raise_maximum(self, peaks: list[Float32]) -> list[Float32]:
        """Takes in the `thread_peaks` of a tile, and returns the factors for everything summed before it."""
        shrink = []
        for r in range(2):
            maximum = cute.arch.fmax(self.maximum[r], quad_reduce(peaks[r], cute.arch.fmax))
            shrink.append(exp2(self.maximum[r] - maximum))
            self.maximum[r], self.total[r] = maximum, self.total[r] * shrink[r]
        return shrink

    def exponentiate(self, scores: cute.Tensor, scale: Float32, p: cute.Tensor) -> list[Float32]:
        """Writes P and returns this thread's sums of it. The scores and the state stay as they are."""
        exact = cute.make_rmem_tensor_like(scores)
        for r in range(2):
            row_of(exact, r).store(exp2(row_of(scores, r).load() * scale - self.maximum[r]))
        narrow(exact, p)
        return [row_of(exact, r).load().reduce(cute.ReductionOp.ADD, -0.0, 0) for r in range(2)]

    def add(self, sums: list[Float32]) -> None:
        for r in range(2):
            self.total[r] += sums[r]

    def row_sum(self, r: int) -> Float32:
        return quad_reduce(self.total[r], Float32.__add__)


def row_softmax() -> RowSoftmax:
    return RowSoftmax(cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32))


def thread_peaks(scores: cute.Tensor, scale: Float32) -> list[Float32]:
    return [row_of(scores, r).load().reduce(cute.ReductionOp.MAX, -Float32.inf, 0) * scale for r in range(2)]


def peaks_outgrow(softmax: RowSoftmax, peaks: list[Float32], threshold: float) -> Boolean:
    """Whether a score of this warp passes its row's maximum by more than `threshold`."""
    excess = cute.arch.fmax(peaks[0] - softmax.maximum[0], peaks[1] - softmax.maximum[1])
    return cute.arch.vote_any_sync(excess > threshold)


def sums_outgrow(sums: list[Float32], count: int, threshold: float) -> Boolean:
    """Whether the `count` exponentials of a thread of this warp average more than 2^threshold.

    NaN counts as more, or a row of NaN would hide an overflow in the thread's other row.
    """
    return ~cute.arch.vote_all_sync(sums[0] + sums[1] <= count * 2.0**threshold)
