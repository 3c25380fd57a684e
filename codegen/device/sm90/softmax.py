"""Online softmax on a wgmma accumulator.

A thread holds two rows, 8 apart. Of every 8 columns it has two, and the other threads of its quad have the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.hiding import keep_elements
from ..common.scale import NO_MAXIMUM, exp2, is_huge, logit_of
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


def elements_before(column: Int32) -> Int32:
    """How many of this thread's elements of a row lie left of the column."""
    own = column - 2 * quad_lane()
    return (own >> 3) * 2 + cutlass.min(own & 7, 2)


class QuadRow(NamedTuple):
    row: cute.Tensor

    def keep_before(self, end: Int32) -> None:
        """With one bound, comparing is quicker than making a word of bits."""
        self.row.store(cute.where(columns_of(self.row) < end - 2 * quad_lane(), self.row.load(), -Float32.inf))

    def keep_between(self, start: Int32, end: Int32) -> None:
        keep_elements(self.row, elements_before(start), elements_before(end))


def multiply_rows(values: cute.Tensor, factors: list[Float32]) -> None:
    for r in range(2):
        row_of(values, r).store(row_of(values, r).load() * factors[r])


def quad_reduce(value: Float32, merge: Callable[[Float32, Float32], Float32]) -> Float32:
    value = merge(value, cute.arch.shuffle_sync_bfly(value, 1))
    return merge(value, cute.arch.shuffle_sync_bfly(value, 2))


class RowSoftmax(NamedTuple):
    """The running state of a thread's two rows, in base 2. A maximum may lag behind its row's scores.

    A whole warp takes each branch, but only a row's own scores move its maximum, so its bits depend on no other row.
    """

    maximum: cute.Tensor
    total: cute.Tensor  # this thread's share of the sum

    def reset(self) -> None:
        self.maximum.fill(NO_MAXIMUM)
        self.total.fill(0.0)

    def start(self, peaks: list[Float32], scale: Float32) -> None:
        """From the `thread_peaks` of the first step."""
        for r in range(2):
            self.maximum[r] = cute.arch.fmax(quad_reduce(logit_of(peaks[r], scale), cute.arch.fmax), NO_MAXIMUM)
        self.total.fill(-0.0)

    def raise_maximum(self, peaks: list[Float32], scale: Float32, due: list[Boolean]) -> list[Float32]:
        """Takes in the `thread_peaks` that are `due`, and returns the factors for everything summed before."""
        shrink = []
        for r in range(2):
            logit = Float32(cutlass.select_(due[r], logit_of(peaks[r], scale), -Float32.inf))
            maximum = cute.arch.fmax(self.maximum[r], quad_reduce(logit, cute.arch.fmax))
            shrink.append(exp2(self.maximum[r] - maximum))
            self.maximum[r], self.total[r] = maximum, self.total[r] * shrink[r]
        return shrink

    def peaks_outgrow(self, peaks: list[Float32], scale: Float32, threshold: float) -> list[Boolean]:
        """A row with a huge maximum always counts, as it needs `recentre`."""
        return [(peaks[r] * scale - self.maximum[r] > threshold) | is_huge(self.maximum[r]) for r in range(2)]

    def sums_outgrow(self, sums: list[Float32], limit: float) -> list[Boolean]:
        """NaN counts as too large. So does any sum under a huge maximum, which needs `recentre`."""
        return [~(sums[r] <= limit) | is_huge(self.maximum[r]) for r in range(2)]

    def offsets(self) -> list[Float32]:
        """What `exponentiate` subtracts, as a rule."""
        return [self.maximum[0], self.maximum[1]]

    @cute.jit
    def recentre(self, scores: cute.Tensor, peaks: list[Float32], scale: Float32) -> list[Float32]:
        """The offsets for any row. A huge one's scores first lose their peak, which is exact where it matters."""
        offsets = self.offsets()
        huge = [needs_recentring(peaks[0], scale), needs_recentring(peaks[1], scale)]
        if any_in_warp(huge):
            for r in cutlass.range_constexpr(2):
                shift = Float32(cutlass.select_(huge[r], peaks[r], 0.0))
                row_of(scores, r).store(row_of(scores, r).load() - shift)
                offsets[r] -= logit_of(shift, scale)
        return offsets

    def exponentiate(
        self, scores: cute.Tensor, scale: Float32, offsets: list[Float32], p: cute.Tensor
    ) -> list[Float32]:
        """Writes P and returns this thread's sums of it. The scores and the state stay as they are."""
        exact = cute.make_rmem_tensor_like(scores)
        for r in range(2):
            row_of(exact, r).store(exp2(row_of(scores, r).load() * scale - offsets[r]))
        narrow(exact, p)
        return [row_of(exact, r).load().reduce(cute.ReductionOp.ADD, -0.0, 0) for r in range(2)]

    def add(self, sums: list[Float32]) -> None:
        for r in range(2):
            self.total[r] += sums[r]

    def row_sum(self, r: int) -> Float32:
        return quad_reduce(self.total[r], Float32.__add__)


def row_softmax() -> RowSoftmax:
    return RowSoftmax(cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32))


def thread_peaks(scores: cute.Tensor) -> list[Float32]:
    return [row_of(scores, r).load().reduce(cute.ReductionOp.MAX, -Float32.inf, 0) for r in range(2)]


def needs_recentring(peak: Float32, scale: Float32) -> Boolean:
    return is_huge(logit_of(peak, scale)) & (peak > -Float32.inf)


def any_in_warp(due: list[Boolean]) -> Boolean:
    return cute.arch.vote_any_sync(due[0] | due[1])
