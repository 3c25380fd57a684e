"""Stores of rows that each lie in the registers of one thread, as Blackwell's do."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import cpasync

from ..common.rows import aligned_piece
from ..common.tma import rows_first, tile_layout


def row_piece(tile: cute.Tensor, row: Int32, column: Int32) -> cute.Tensor:
    """The 8 values of an SMEM tile from a column that is a multiple of 8."""
    offset = (column >> 6) * (64 * cute.size(tile, mode=[0])) + 64 * row + (column & 63)
    return cute.make_tensor(tile.iterator + cute.assume(Int32(offset), 8), 8)


def store_in_row(values: cute.Tensor, tile: cute.Tensor, row: Int32, first: Int32) -> None:
    """Into an SMEM tile, from column `first` on."""
    for i in range(0, cute.size(values), 8):
        cute.autovec_copy(cute.make_tensor(values.iterator + i, 8), row_piece(tile, row, first + i))


@cute.jit
def store_within_row(values: cute.Tensor, row: cute.Tensor, first: Int32, end: Int32) -> None:
    """Writes `values` from column `first` of a row in global memory, 16 bytes at a time, as far as `end`."""
    length = 128 // values.element_type.width
    for i in cutlass.range_constexpr(cute.size(values) // length):
        if first + i * length < end:
            aligned_piece(row, first + i * length, length).store(cute.local_tile(values, (length,), (i,)).load())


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
