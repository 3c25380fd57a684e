"""One token's indices, 64 at a time, and the rows that they name. All 256 threads of a CTA call each function."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.gather import copy_16_bytes
from ..common.order import choose
from ..sm90.softmax import quad_lane


class StepKeys(NamedTuple):
    """The positions of a step's 64 keys, with -1 for none. Every warp has them all, two in each lane."""

    low: Int32
    high: Int32

    def position(self, slot: Int32) -> Int32:
        return choose(slot < 32, *(cute.arch.shuffle_sync(half, slot & 31) for half in self))

    def hide_absent(self, scores: cute.Tensor, team: Int32) -> None:
        """`scores` is the accumulator of the team's 32 keys."""
        present = cute.arch.vote_ballot_sync(choose(team == 0, self.low, self.high) >= 0) >> 2 * quad_lane()
        for i in range(cute.size(scores)):
            bit = 1 << i // 4 * 8 + i % 2
            scores[i] = Float32(cutlass.select_((present & bit) != 0, scores[i], -Float32.inf))


class Picks(NamedTuple):
    """A token's row of `indices`, and the positions that it may see."""

    indices: cute.Tensor
    start: Int32
    end: Int32

    def picked(self, slot: Int32) -> Int32:
        key = self.indices[cutlass.min(slot, cute.size(self.indices) - 1)]
        return choose((slot < cute.size(self.indices)) & (key >= self.start) & (key < self.end), key, -1)

    def keys_of(self, step: Int32) -> StepKeys:
        return StepKeys(*(self.picked(64 * step + half + cute.arch.lane_idx()) for half in (0, 32)))

    @cute.jit
    def step_count(self) -> Int32:
        """Up to the last step that has a key, so that padding at the end of the row costs nothing."""
        steps = Int32(0)
        for first in cutlass.range(0, (cute.size(self.indices) + 63) >> 6, 8, unroll=1):
            for i in cutlass.range_constexpr(8):  # so that their loads are in flight together
                steps = choose(cutlass.max(*self.keys_of(first + i)) >= 0, first + i + 1, steps)
        return cute.arch.warp_redux_sync(steps, "max")


def start_rows(tile: cute.Tensor, address_of: Callable[[Int32], Int64], columns: int) -> None:
    """Starts to fill a tile of 64 rows. A negative address gives zeros, and so do the tile's columns past `columns`."""
    thread = cute.arch.thread_idx()[0]
    piece = thread & 7  # eight threads copy a row, 16 bytes each of every block
    for row in (thread >> 3, 32 + (thread >> 3)):
        source, target = address_of(row), tile.iterator.toint() + 128 * row + 16 * (piece ^ (row & 7))
        for block in range(0, cute.size(tile, mode=[1]), 64):
            blank = (source < 0) | (block + 8 * piece >= columns)
            copy_16_bytes(target + 128 * block, source + Int64(16 * piece) + 2 * block, blank)
    cute.arch.cp_async_commit_group()


def await_rows() -> None:
    """The tensor cores may then read all that the CTA has copied or written to SMEM."""
    cute.arch.cp_async_wait_group(0)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
