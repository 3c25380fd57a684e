"""TMA loads of Q, K and V, one kind for each way in which a sequence can lie in memory.

All have `load(channel, use, tiles, where, column)`: the tile at `where` goes into the channel's slot as soon as that
is empty. A whole warp calls it. What lies past the end of the sequence or of the head arrives as zeros.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from .channel import Channel
from .order import choose
from .tma import expect_tile, rows_first, tile_layout


class Box(NamedTuple):
    """Where a tile starts, in a tensor whose sequences fill it."""

    row: Int32
    head: Int32
    batch: Int32


class Span(NamedTuple):
    """Where a tile starts, in a sequence of `length` rows that begins at the tensor's row `start`."""

    row: Int32
    head: Int32
    batch: Int32
    length: Int32
    start: Int32 = 0


def block_map(operation: cute.atom.CopyOp, tensor: cute.Tensor, rows: int, ctas: int = 1) -> cpasync.TmaInfo:
    """A tensor map that moves one block of 64 columns at a time."""
    return cpasync.make_tiled_tma_atom(operation, tensor, tile_layout(rows, 64), (rows, 64), ctas)


def block_pairs(
    atom: cute.CopyAtom, tile: cute.Tensor, plane: cute.Tensor, corner: tuple, rows: int, at: Int32 = 0, ctas: int = 1
) -> list[tuple[cute.Tensor, cute.Tensor]]:
    """The SMEM and global side of each copy between `plane` from `corner` and `rows` rows of `tile` from row `at`."""
    rank = cute.arch.block_idx_in_cluster() if ctas > 1 else 0
    pairs = []
    for column in range(0, cute.size(tile, mode=[1]), 64):
        offset = cute.assume(Int32(tile.layout((0, column)) + 64 * at), 512)
        smem = cute.make_tensor(tile.iterator + offset, tile_layout(rows, 64).outer)
        gmem = cute.local_tile(cute.domain_offset((corner[0], corner[1] + column), plane), (rows, 64), (0, 0))
        sides = cute.group_modes(smem, 0, 2), cute.group_modes(gmem, 0, 2)
        pairs.append(cpasync.tma_partition(atom, rank, cute.make_layout(ctas), *sides))
    return pairs


class TileLoader(NamedTuple):
    atom: cute.CopyAtom
    tensor: cute.Tensor

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Box, column: Int32 = 0) -> None:
        tile, plane = tiles[None, None, channel.slot(use)], self.tensor[None, None, where.head, where.batch]
        expect_tile(channel, use, tiles)
        for smem, gmem in block_pairs(self.atom, tile, plane, (where.row, column), cute.size(tile, mode=[0])):
            cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use))


def tile_loader(tensor: cute.Tensor, rows: int) -> TileLoader:
    return TileLoader(*block_map(cpasync.CopyBulkTensorTileG2SOp(), rows_first(tensor), rows))


def prefetch_tile(source: TileLoader, tiles: cute.Tensor, where: Box, column: Int32 = 0) -> None:
    """Brings a tile as far as L2."""
    tile, plane = tiles[None, None, 0], source.tensor[None, None, where.head, where.batch]
    for _, gmem in block_pairs(source.atom, tile, plane, (where.row, column), cute.size(tile, mode=[0])):
        cute.prefetch(source.atom, gmem)


class PairLoader(NamedTuple):
    """For a cluster of two: each CTA fetches half of a tile, and both receive all of it."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Box, column: Int32 = 0) -> None:
        tile, plane = tiles[None, None, channel.slot(use)], self.tensor[None, None, where.head, where.batch]
        expect_tile(channel, use, tiles)
        for smem, gmem in block_pairs(self.atom, tile, plane, (where.row, column), cute.size(tile, mode=[0]), ctas=2):
            cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use), mcast_mask=cutlass.Int16(0b11))


def pair_loader(tensor: cute.Tensor, rows: int) -> PairLoader:
    return PairLoader(*block_map(cpasync.CopyBulkTensorTileG2SMulticastOp(), rows_first(tensor), rows, ctas=2))


def windows(tensor: cute.Tensor, rows: int) -> cute.Tensor:
    """(batch, seq, head, dim) as (row, dim, end, head, batch), in which window `end` is the `rows` rows before `end`.

    A copy of the last n rows of a window runs over its edge, and TMA fills the rest with zeros. So a copy can stop at
    any row, and what follows a sequence, NaN perhaps, is never read.
    """
    (batch, seq, heads, dim), (batch_stride, row_stride, head_stride, _) = tensor.shape, tensor.stride
    layout = cute.make_layout(
        (rows, dim, seq + 1, heads, batch), stride=(row_stride, 1, row_stride, head_stride, batch_stride)
    )
    address = tensor.iterator.toint() - 2 * rows * cutlass.Int64(row_stride)
    return cute.make_tensor(cute.make_ptr(tensor.element_type, address, tensor.memspace, assumed_align=16), layout)


def rows_left(where: Span, skipped: Int32, most: int) -> Int32:
    return cutlass.max(cutlass.min(where.length - where.row - skipped, most), 0)


class SpanLoader(NamedTuple):
    atom: cute.CopyAtom
    windows: cute.Tensor

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, rows = tiles[None, None, channel.slot(use)], cute.size(tiles, mode=[0])
        count = rows_left(where, 0, rows)
        window = self.windows[None, None, where.start + where.row + count, where.head, where.batch]
        expect_tile(channel, use, tiles)
        for smem, gmem in block_pairs(self.atom, tile, window, (rows - count, column), rows):
            cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use))


def span_loader(tensor: cute.Tensor, rows: int) -> SpanLoader:
    return SpanLoader(*block_map(cpasync.CopyBulkTensorTileG2SOp(), windows(tensor, rows), rows))


class PageLoader(NamedTuple):
    """Gathers a tile in pieces, each within one page. A page number out of range is out of TMA's bounds: zeros."""

    atom: cute.CopyAtom
    windows: cute.Tensor
    table: cute.Tensor
    page_size: cute.FastDivmodDivisorV2

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, rows = tiles[None, None, channel.slot(use)], self.windows.shape[0]
        # Lane i looks up piece i, before the wait so that the lookup's latency hides in it.
        entry, offset = divmod(where.row + rows * cute.arch.lane_idx(), self.page_size)
        page = self.table[where.batch, cutlass.min(entry, self.table.shape[1] - 1)]
        expect_tile(channel, use, tiles)
        for piece in cutlass.range(cute.size(tile, mode=[0]) // rows, unroll=1):
            count = rows_left(where, rows * piece, rows)
            end = cute.arch.shuffle_sync(offset, piece) + count
            window = self.windows[None, None, end, where.head, cute.arch.shuffle_sync(page, piece)]
            for smem, gmem in block_pairs(self.atom, tile, window, (rows - count, column), rows, at=rows * piece):
                cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use))


def page_loader(tensor: cute.Tensor, rows: int, table: cute.Tensor) -> PageLoader:
    atom, view = block_map(cpasync.CopyBulkTensorTileG2SOp(), windows(tensor, rows), rows)
    return PageLoader(atom, view, table, cute.FastDivmodDivisorV2(tensor.shape[1]))


class GroupLoader(NamedTuple):
    """Gathers Q for decode, where a tile's rows are the heads of a group, 8 at a time, token after token."""

    atom: cute.CopyAtom
    tensor: cute.Tensor
    rows_per_token: cute.FastDivmodDivisorV2

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile = tiles[None, None, channel.slot(use)]
        expect_tile(channel, use, tiles)
        for row in cutlass.range(0, cute.size(tile, mode=[0]), 8, unroll=1):
            token, member = divmod(where.row + row, self.rows_per_token)
            heads = self.tensor[None, None, choose(token < where.length, where.start + token, -1), where.batch]
            for smem, gmem in block_pairs(self.atom, tile, heads, (where.head + member, column), 8, at=row):
                cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use))


def group_loader(tensor: cute.Tensor, rows_per_token: cute.FastDivmodDivisorV2) -> GroupLoader:
    heads_first = cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [2, 3, 1, 0]))
    return GroupLoader(*block_map(cpasync.CopyBulkTensorTileG2SOp(), heads_first, 8), rows_per_token)
