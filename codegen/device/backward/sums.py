"""Sums in fp32 that pass from job to job, and the clearing of what no job writes.

An accumulator's sums lie as the warp holds them: for every 8 columns, the four values of one lane after another.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.rows import aligned_piece


def columns_in(values: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """Part of an accumulator, or of an A operand, as an accumulator."""
    return cute.make_tensor(values.iterator + first // 2, count // 2)


def lane_values(sums: cute.Pointer, column: int) -> cute.Tensor:
    return aligned_piece(cute.make_tensor(sums, 1), 16 * column + 4 * cute.arch.lane_idx(), 4)


def leave_sums(values: cute.Tensor, sums: cute.Pointer) -> None:
    for column in range(0, 2 * cute.size(values), 8):
        lane_values(sums, column).store(columns_in(values, column, 8).load())


def take_sums(values: cute.Tensor, sums: cute.Pointer) -> None:
    for column in range(0, 2 * cute.size(values), 8):
        own = columns_in(values, column, 8)
        own.store(own.load() + lane_values(sums, column).load())


@cute.jit
def add_share(share: cute.Pointer, value: Float32) -> None:
    """Adds the sum over the warp. One lane alone adds to a share, so the order of the additions is fixed."""
    total = cute.arch.warp_reduction_sum(value)
    if cute.arch.lane_idx() == 0:
        cute.arch.red(share, total, op="add", dtype="f32", sem="relaxed", scope="gpu")


@cute.jit
def sum_shares(shares: cute.Tensor, thread: Int32) -> Float32:
    """What one of 1024 threads has of (row, warp) shares."""
    total = Float32(0.0)
    for row in cutlass.range(thread >> 3, shares.shape[0], 128):
        total += shares[row, thread & 7]
    return total


@cute.jit
def sum_over_cta(value: Float32) -> Float32:
    """In a fixed order, for a CTA of 32 warps with 128 bytes of SMEM."""
    totals = cute.make_tensor(cute.arch.get_dyn_smem(Float32), 32)
    cute.arch.sync_threads()
    totals[cute.arch.warp_idx()] = cute.arch.warp_reduction_sum(value)
    cute.arch.sync_threads()
    return cute.arch.warp_reduction_sum(totals[cute.arch.lane_idx()])


@cute.jit
def clear(scratch: cute.Tensor) -> None:
    """The whole grid zeroes a contiguous tensor."""
    threads, flat = cute.arch.block_dim()[0], cute.make_tensor(scratch.iterator, cute.size(scratch))
    own = cutlass.Int64(cute.arch.block_idx()[0]) * threads + cute.arch.thread_idx()[0]
    stride = cutlass.Int64(cute.arch.grid_dim()[0]) * threads
    while own < cute.size(scratch):
        flat[Int32(own)] = scratch.element_type(0)
        own += stride


@cute.jit
def clear_outside(packed: cute.Tensor, start: Int32, end: Int32) -> None:
    """The whole grid zeroes the tokens that are in no sequence. A CTA takes one at a time."""
    _, tokens, heads, columns = packed.shape
    for index in cutlass.range(cute.arch.block_idx()[0], tokens - (end - start), cute.arch.grid_dim()[0]):
        token = Int32(cutlass.select_(index < start, index, index + end - start))
        for piece in cutlass.range(cute.arch.thread_idx()[0], heads * (columns // 8), cute.arch.block_dim()[0]):
            row = packed[0, token, piece // (columns // 8), None]
            aligned_piece(row, piece % (columns // 8) * 8, 8).fill(0)
