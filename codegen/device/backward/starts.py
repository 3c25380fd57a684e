"""The table of a packed batch. It has a row for each sequence, and a last one with the ends and the totals."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common.order import choose
from ..common.scans import warp_scan

Q_START = 0  # a sequence's first token
K_START = 1
Q_TILES = 2  # the tiles that one head has in the earlier sequences
K_TILES = 3
WIDEST = 4  # the most key tiles of any of them


def rising(offset: Int32, before: Int32) -> tuple[Int32, Int32]:
    """The highest offset up to this lane's, and by how much this lane raised it."""
    highest = cutlass.max(warp_scan(offset, cutlass.max), before)
    earlier = cute.arch.shuffle_sync(highest, cute.arch.lane_idx() - 1)
    return highest, highest - choose(cute.arch.lane_idx() > 0, earlier, before)
