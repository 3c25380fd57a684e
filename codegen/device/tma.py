"""Tiles in SMEM, and the TMA copies that fill them."""

from typing import NamedTuple

import cuda.bindings.driver as cuda  # noqa: F401  (templates name the stream type)
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from .channel import Channel, smem_at


def tile_layout(rows: int, columns: int) -> cute.ComposedLayout:
    """A (rows, columns) tile of 16-bit values, in blocks of 64 columns under the 128-byte swizzle."""
    block = cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout((8, 64), stride=(64, 1)))
    return cute.tile_to_shape(block, (rows, columns), order=(0, 1))


def smem_tiles(dtype: type, offset: int, shape: tuple[int, int, int], slot_bytes: int) -> cute.Tensor:
    """A ring of tiles, as (row, column, slot)."""
    tile = tile_layout(*shape[:2])
    ring = cute.append(tile.outer, cute.make_layout(shape[2], stride=slot_bytes // 2))
    return cute.make_tensor(cute.recast_ptr(smem_at(offset), tile.inner, dtype), ring)


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tiles.iterator, cute.select(tiles.layout, [1, 0, 2]))


def rows_first(tensor: cute.Tensor) -> cute.Tensor:
    """(batch, seq, head, dim) as (seq, dim, head, batch)."""
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [1, 3, 2, 0]))


class Loader(NamedTuple):
    """Loads tiles of one tensor. What lies past its last row or column arrives as zeros."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def partition(self, tiles: cute.Tensor, head: Int32, batch: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        gmem = cute.local_tile(self.tensor[None, None, head, batch], cute.product_each(tiles.shape[:2]), (None, 0))
        parts = cute.group_modes(tiles, 0, 2), cute.group_modes(gmem, 0, 2)
        return cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *parts)

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, index: Int32, head: Int32, batch: Int32) -> None:
        """Tile `index` of a head goes into the channel's slot as soon as that is empty."""
        smem, gmem = self.partition(tiles, head, batch)
        expect_tile(channel, use, tiles)
        cute.copy(self.atom, gmem[None, index], smem[None, channel.slot(use)], tma_bar_ptr=channel.full(use))


def loader(tensor: cute.Tensor, rows: int, columns: int) -> Loader:
    operation = cpasync.CopyBulkTensorTileG2SOp()
    return Loader(*cpasync.make_tiled_tma_atom(operation, rows_first(tensor), tile_layout(rows, columns), (rows, columns)))


def prefetch_tile(source: Loader, tiles: cute.Tensor, index: Int32, head: Int32, batch: Int32) -> None:
    """Brings a tile as far as L2."""
    cute.prefetch(source.atom, source.partition(tiles, head, batch)[1][None, index])


class PairLoader(NamedTuple):
    """Loads tiles for a cluster of two: each CTA fetches half of a tile, and both receive all of it."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, index: Int32, head: Int32, batch: Int32) -> None:
        """Tile `index` of a head goes into the channel's slot as soon as that is empty in both CTAs."""
        gmem = cute.local_tile(self.tensor[None, None, head, batch], cute.product_each(tiles.shape[:2]), (None, 0))
        parts = cute.group_modes(tiles, 0, 2), cute.group_modes(gmem, 0, 2)
        smem, gmem = cpasync.tma_partition(self.atom, cute.arch.block_idx_in_cluster(), cute.make_layout(2), *parts)
        expect_tile(channel, use, tiles)
        slot, full = smem[None, channel.slot(use)], channel.full(use)
        cute.copy(self.atom, gmem[None, index], slot, tma_bar_ptr=full, mcast_mask=cutlass.Int16(0b11))


def pair_loader(tensor: cute.Tensor, rows: int, columns: int) -> PairLoader:
    operation, tile = cpasync.CopyBulkTensorTileG2SMulticastOp(), tile_layout(rows, columns)
    return PairLoader(*cpasync.make_tiled_tma_atom(operation, rows_first(tensor), tile, (rows, columns), 2))


def expect_tile(channel: Channel, use: Uint32, tiles: cute.Tensor) -> None:
    channel.wait_empty(use)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(channel.full(use), 2 * cute.size(tiles.shape[:2]))
