"""The table of a packed batch. It has a row for each sequence, and a last one with the ends and the totals."""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common.order import choose

Q_START = 0  # a sequence's first token
K_START = 1
Q_TILES = 2  # the tiles that one head has in the earlier sequences
K_TILES = 3
WIDEST = 4  # the most key tiles of any of them


def warp_scan(value: Int32, merge: Callable[[Int32, Int32], Int32]) -> Int32:
    """This lane's value, merged with those of all lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync(value, cute.arch.lane_idx() - distance)
        value = choose(cute.arch.lane_idx() >= distance, merge(value, earlier), value)
    return value


def rising(offset: Int32, before: Int32) -> tuple[Int32, Int32]:
    """The highest offset up to this lane's, and by how much this lane raised it."""
    highest = cutlass.max(warp_scan(offset, cutlass.max), before)
    earlier = cute.arch.shuffle_sync(highest, cute.arch.lane_idx() - 1)
    return highest, highest - choose(cute.arch.lane_idx() > 0, earlier, before)


@cute.jit
def last_up_to(column: cute.Tensor, value: Int32) -> Int32:
    """The last sequence whose entry is at most `value`. A warp searches 32 ways at a time."""
    low, count = Int32(0), Int32(cute.size(column) - 1)
    while count > 1:
        step = (count + 31) >> 5
        probe = cute.arch.lane_idx() * step
        passed = cute.arch.vote_ballot_sync((probe < count) & (column[low + cutlass.min(probe, count - 1)] <= value))
        skipped = (Int32(cute.arch.popc(passed)) - 1) * step
        low, count = low + skipped, cutlass.min(step, count - skipped)
    return low
