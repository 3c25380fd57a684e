"""Blackwell's tensor memory. Each thread of a warpgroup has a lane of it."""

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import tcgen05
from cutlass.experimental.primitives import tcgen05_fence

from ..common.channel import smem_at

SMEM_TMEM_ADDRESS = 0  # a module defines it itself


def fence_after_wait() -> None:
    """Keeps the MMAs and TMEM accesses that follow from running ahead of the barrier waits before them."""
    tcgen05_fence("after_thread_sync")


def fence_before_signal() -> None:
    """Keeps the TMEM accesses so far from falling behind the arrivals that follow."""
    tcgen05_fence("before_thread_sync")


def wait_tmem_loads() -> None:
    cute.arch.fence_view_async_tmem_load()


def wait_tmem_stores() -> None:
    cute.arch.fence_view_async_tmem_store()


def tmem_lane() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def tmem_columns(start: cute.Pointer, columns: int) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout((128, columns), stride=(1 << 16, 1)))


def lane_copy(operation: type, tile: cute.Tensor) -> cute.TiledCopy:
    """Between a tile's lanes and a warpgroup's threads, in one instruction."""
    return tcgen05.make_tmem_copy(cute.make_copy_atom(operation(tcgen05.Repetition(tile.shape[1])), Float32), tile)


def column_runs(columns: int) -> list[tuple[int, int]]:
    """Where each instruction starts, and how many columns it moves: 32, or at the end a smaller power of two."""
    ends = [(columns & -2 * count, count) for count in (16, 8, 4) if columns & count]
    return [(first, 32) for first in range(0, columns - 31, 32)] + ends


def load_columns(start: cute.Pointer, columns: int) -> cute.Tensor:
    """Starts to load this thread's lane into registers."""
    values = cute.make_rmem_tensor(columns, Float32)
    for first, count in column_runs(columns):
        tile = tmem_columns(start + first, count)
        copy = lane_copy(tcgen05.Ld32x32bOp, tile)
        thread = copy.get_slice(tmem_lane())
        target = cute.make_tensor(values.iterator + first, thread.partition_D(tile).shape)
        cute.copy(copy, thread.partition_S(tile)[None, 0, 0], target[None, 0, 0])
    return values


def store_columns(values: cute.Tensor, start: cute.Pointer) -> None:
    """Starts to store this thread's lane. 16-bit values go two to a column."""
    words = cute.recast_tensor(values, Float32)
    for first, count in column_runs(cute.size(words)):
        tile = tmem_columns(start + first, count)
        copy = lane_copy(tcgen05.St32x32bOp, tile)
        thread = copy.get_slice(tmem_lane())
        source = cute.make_tensor(words.iterator + first, thread.partition_S(tile).shape)
        cute.copy(copy, source[None, 0, 0], thread.partition_D(tile)[None, 0, 0])


def tmem_address() -> cute.Pointer:
    return cute.recast_ptr(smem_at(SMEM_TMEM_ADDRESS), dtype=Int32)


def tmem_start() -> cute.Pointer:
    """Each role reads this for itself: a value that lives across the split of the registers gets spilled."""
    return cute.arch.retrieve_tmem_ptr(Float32, 16, tmem_address())
