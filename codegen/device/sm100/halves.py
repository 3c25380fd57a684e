"""A tile of 64 rows, in which two threads share a row: lane i has its first half, and lane i + 64 the second."""

import cutlass.cute as cute
from cutlass import Float32, Int32

from .tensor_memory import tmem_lane


def row_half() -> Int32:
    return cute.arch.make_warp_uniform(tmem_lane() >> 6)


def from_other_half(value: Float32, mailbox: cute.Tensor) -> Float32:
    """What the row's other thread gave. Only their two warps wait for each other."""
    barrier = 1 + (tmem_lane() >> 5 & 1)
    mailbox[tmem_lane()] = value
    cute.arch.barrier(barrier_id=barrier, number_of_threads=64)
    other = mailbox[tmem_lane() ^ 64]
    cute.arch.barrier(barrier_id=barrier, number_of_threads=64)
    return other
