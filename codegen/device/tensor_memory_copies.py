"""The copies of the Blackwell kernels: parts of tiles in, and rows that threads hold out."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from .channel import Channel
from .tma import Loader, expect_tile, rows_first, tile_layout


@cute.jit
def load_tile(source: Loader, channel: Channel, use: Uint32, tiles: cute.Tensor, at: tuple[Int32, ...]) -> None:
    """The tile at (row, column, head, batch), its row and column counted in tiles, goes into the channel's slot.

    It takes one copy for every 64 columns. Unrolled, those would need more uniform registers than there are.
    """
    row, column, head, batch = at
    block = (cute.size(tiles, mode=[0]), 64)
    sBlocks = cute.local_tile(tiles[None, None, channel.slot(use)], block, (0, None))
    gBlocks = cute.local_tile(source.tensor[None, None, head, batch], block, (row, None))
    modes = cute.group_modes(sBlocks, 0, 2), cute.group_modes(gBlocks, 0, 2)
    smem, gmem = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), *modes)
    expect_tile(channel, use, tiles)
    blocks = cute.size(smem, mode=[1])
    for i in cutlass.range(blocks, unroll=1):
        cute.copy(source.atom, gmem[None, column * blocks + i], smem[None, i], tma_bar_ptr=channel.full(use))


def row_piece(tile: cute.Tensor, row: Int32, index: Int32, length: int) -> cute.Tensor:
    """Piece `index` of a row of an SMEM tile, when the row is cut into pieces of `length`."""
    return cute.local_tile(tile, (1, length), (row, index))[0, None]


@cute.jit
def store_within_row(values: cute.Tensor, row: cute.Tensor, first: Int32) -> None:
    """Writes `values` from column `first` of a row in global memory, 16 bytes at a time, as far as the row goes."""
    length = 128 // values.element_type.width
    for i in cutlass.range_constexpr(cute.size(values) // length):
        if first + i * length < cute.size(row):
            start = (row.iterator + (first + i * length)).align(16)
            cute.autovec_copy(cute.local_tile(values, (length,), (i,)), cute.make_tensor(start, length))


class BlockStorer(NamedTuple):
    """Stores a warp's 32 rows from SMEM. What lies past the tensor's last row or column is dropped."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def store(self, block: cute.Tensor, at: tuple[Int32, ...]) -> None:
        """Starts the store to (row, column, head, batch), its row and column counted in blocks."""
        gmem = cute.local_tile(self.tensor[None, None, at[2], at[3]], cute.product_each(block.shape), at[:2])
        modes = cute.group_modes(block, 0, 2), cute.group_modes(gmem, 0, 2)
        smem, gmem = cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *modes)
        with cute.arch.elect_one():
            cute.copy(self.atom, smem, gmem)
            cute.arch.cp_async_bulk_commit_group()


def block_storer(tensor: cute.Tensor, columns: int) -> BlockStorer:
    operation, block = cpasync.CopyBulkTensorTileS2GOp(), tile_layout(32, columns)
    return BlockStorer(*cpasync.make_tiled_tma_atom(operation, rows_first(tensor), block, (32, columns)))


def wait_block_stores() -> None:
    """Until this warp's stores have read their SMEM."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
