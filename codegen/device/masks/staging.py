"""A 16-bit bias on its way through SMEM. Each warp fetches its own part a step ahead, and waits for no other."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warp

from ..backward.weights import unpack_pairs
from ..common.gather import copy_16_bytes
from .summaries import shared_at


def has_whole_pieces(bias: cute.Tensor) -> Boolean:
    """Whether each row is made of aligned pieces of 16 bytes."""
    steps = [cutlass.select_(bias.shape[i] > 1, bias.stride[i], cutlass.Int64(0)) for i in range(3)]
    return ((bias.iterator.toint() >> 1) | cutlass.Int64(bias.shape[3]) | steps[0] | steps[1] | steps[2]) & 7 == 0


@cute.jit
def fetch_pieces(rows: list[cute.Tensor], key: Int32, targets: list[cute.Pointer], is_whole: Boolean) -> None:
    """Eight values from `key` on, of each row. Those past a row's end are hidden in any case."""
    if is_whole:
        for i in cutlass.range_constexpr(len(rows)):
            source = rows[i].iterator + cutlass.min(key, cute.size(rows[i]) - 8)
            copy_16_bytes(targets[i].toint(), source.toint(), Boolean(False))
    else:
        for j in cutlass.range(8, unroll=4):
            values = [shared_at(row, key + j) for row in rows]
            for i in cutlass.range_constexpr(len(rows)):
                cute.make_tensor(targets[i], 8)[j] = values[i]


def piece_at(buffer: cute.Pointer, index: Int32) -> cute.Pointer:
    return buffer + cute.assume(Int32(8 * index), 8)


def row_major_piece(buffer: cute.Pointer, row: Int32, piece: Int32) -> cute.Pointer:
    """In blocks of 16 rows and 64 keys, swizzled."""
    return piece_at(buffer, 128 * (piece >> 3) + 8 * row + ((piece ^ row) & 7))


def key_major_piece(buffer: cute.Pointer, row: Int32, piece: Int32) -> cute.Pointer:
    """In blocks of 8 rows and 16 keys."""
    return piece_at(buffer, 16 * (row >> 3) + 8 * piece + ((row & 7) ^ 4 * piece))


def add_fetched(scores: cute.Tensor, buffer: cute.Pointer, factor: Float32, transposed: bool = False) -> None:
    """Adds it, times `factor`, to a wgmma accumulator whose rows are queries, or if `transposed` keys."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()
    atom, lane = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(transposed, 4), buffer.dtype), cute.arch.lane_idx()
    for step in range(cute.size(scores) // 8):
        if transposed:
            source = key_major_piece(buffer, 16 * step + 8 * (lane >> 4) + (lane & 7), (lane >> 3) & 1)
        else:
            source = row_major_piece(buffer, lane & 15, 2 * step + (lane >> 4))
        values, own = cute.make_rmem_tensor(8, buffer.dtype), cute.make_tensor(scores.iterator + 8 * step, 8)
        cute.copy(atom, cute.make_tensor(source, 8), values)
        own.store(own.load() + unpack_pairs(cute.recast_tensor(values, Int32), buffer.dtype).load() * factor)
    cute.arch.sync_warp()
