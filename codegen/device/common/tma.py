"""Tiles in SMEM, and the TMA copies that fill them."""

import cuda.bindings.driver as cuda  # noqa: F401  (templates name the stream type)
import cutlass.cute as cute
from cutlass import Int32, Uint32

from .channel import Channel, smem_at


def block_layout(rows: int) -> cute.ComposedLayout:
    """Rows of 64 16-bit values under the 128-byte swizzle."""
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout((rows, 64), stride=(64, 1)))


def tile_layout(rows: int, columns: int) -> cute.ComposedLayout:
    """A (rows, columns) tile, one block of 64 columns after another."""
    return cute.tile_to_shape(block_layout(8), (rows, columns), order=(0, 1))


def smem_tiles(dtype: type, offset: int, shape: tuple[int, int, int], slot_bytes: int) -> cute.Tensor:
    """A ring of tiles, as (row, column, slot)."""
    tile = tile_layout(*shape[:2])
    ring = cute.append(tile.outer, cute.make_layout(shape[2], stride=slot_bytes // 2))
    return cute.make_tensor(cute.recast_ptr(smem_at(offset), tile.inner, dtype), ring)


def columns_from(tile: cute.Tensor, start: Int32) -> cute.Tensor:
    """A tile from the start of one of its blocks on. The shape stays, so the caller must know how much is left."""
    return cute.make_tensor(tile.iterator + cute.assume(Int32(start * cute.size(tile, mode=[0])), 512), tile.layout)


def rows_from(tile: cute.Tensor, start: Int32) -> cute.Tensor:
    """A tile from a row that is a multiple of 8 on. The shape stays here too."""
    return cute.make_tensor(tile.iterator + cute.assume(Int32(64 * start), 512), tile.layout)


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tiles.iterator, cute.select(tiles.layout, [1, 0, 2]))


def rows_first(tensor: cute.Tensor) -> cute.Tensor:
    """(batch, seq, head, dim) as (seq, dim, head, batch)."""
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [1, 3, 2, 0]))


def expect_tile(channel: Channel, use: Uint32, tiles: cute.Tensor) -> None:
    channel.wait_empty(use)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(channel.full(use), 2 * cute.size(tiles.shape[:2]))
