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
from .tma import block_layout, expect_tile, rows_first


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
    return cpasync.make_tiled_tma_atom(operation, tensor, block_layout(rows), (rows, 64), ctas)


def block_pairs(
    atom: cute.CopyAtom, tile: cute.Tensor, plane: cute.Tensor, corner: tuple, rows: int, at: Int32 = 0, ctas: int = 1
) -> list[tuple[cute.Tensor, cute.Tensor]]:
    """The SMEM and global side of each copy between `plane` from `corner` and `rows` rows of `tile` from row `at`."""
    rank = cute.arch.block_idx_in_cluster() if ctas > 1 else 0
    pairs = []
    for column in range(0, cute.size(tile, mode=[1]), 64):
        offset = cute.assume(Int32(tile.layout((0, column)) + 64 * at), 64 * min(rows, 8))
        smem = cute.make_tensor(tile.iterator + offset, block_layout(rows).outer)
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
    """(batch, seq, head, dim) as (row, dim, start, head, batch): a window of `rows` rows from every start."""
    (batch, seq, heads, dim), (batch_stride, row_stride, head_stride, _) = tensor.shape, tensor.stride
    strides = row_stride, 1, row_stride, head_stride, batch_stride
    return cute.make_tensor(tensor.iterator, cute.make_layout((rows, dim, seq, heads, batch), stride=strides))


class ClippedCopy(NamedTuple):
    """Copies some rows and fills up with zeros, so that what follows a sequence, NaN perhaps, is never read.

    It takes the tail of the window that ends with those rows, and TMA fills what lies past the window. Where that
    window would start before the tensor, it goes row by row.
    """

    atom: cute.CopyAtom
    windows: cute.Tensor
    row_atom: cute.CopyAtom
    rows: cute.Tensor

    def window(
        self, tile: cute.Tensor, at: Int32, source: Box, zeros: Int32, column: Int32, full: cute.Pointer
    ) -> None:
        window = self.windows[None, None, source.row - zeros, source.head, source.batch]
        for smem, gmem in block_pairs(self.atom, tile, window, (zeros, column), self.windows.shape[0], at):
            cute.copy(self.atom, gmem, smem, tma_bar_ptr=full)

    @cute.jit
    def start(self, tile: cute.Tensor, at: Int32, source: Box, count: Int32, column: Int32, full: cute.Pointer) -> None:
        """From row `at` of `tile` on: `count` rows from `source`, or a window's worth if that is fewer, then zeros."""
        size = self.windows.shape[0]
        zeros = size - cutlass.max(cutlass.min(count, size), 0)
        if (source.row >= zeros) | (zeros == size):
            self.window(tile, at, source, zeros, column, full)
        else:
            plane = self.rows[None, None, source.head, source.batch]
            for row in cutlass.range(size, unroll=1):
                corner = choose(row < count, source.row + row, -1), column
                for smem, gmem in block_pairs(self.row_atom, tile, plane, corner, 1, at + row):
                    cute.copy(self.row_atom, gmem, smem, tma_bar_ptr=full)


def clipped_copy(tensor: cute.Tensor, rows: int) -> ClippedCopy:
    operation = cpasync.CopyBulkTensorTileG2SOp()
    return ClippedCopy(*block_map(operation, windows(tensor, rows), rows), *block_map(operation, rows_first(tensor), 1))


class SpanLoader(NamedTuple):
    copy: ClippedCopy

    @property
    def atom(self) -> cute.CopyAtom:
        return self.copy.atom

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, source = tiles[None, None, channel.slot(use)], Box(where.start + where.row, where.head, where.batch)
        expect_tile(channel, use, tiles)
        self.copy.start(tile, 0, source, where.length - where.row, column, channel.full(use))


def span_loader(tensor: cute.Tensor, rows: int) -> SpanLoader:
    return SpanLoader(clipped_copy(tensor, rows))


class PageLoader(NamedTuple):
    """Gathers a tile in pieces, each within one page. A wrong page number becomes -1, which TMA reads as zeros."""

    copy: ClippedCopy
    table: cute.Tensor
    page_size: cute.FastDivmodDivisorV2

    @property
    def atom(self) -> cute.CopyAtom:
        return self.copy.atom

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, rows = tiles[None, None, channel.slot(use)], self.copy.windows.shape[0]
        # Lane i looks up piece i, before the wait so that the lookup's latency hides in it.
        entry, offset = divmod(where.row + rows * cute.arch.lane_idx(), self.page_size)
        page = self.table[where.batch, cutlass.min(entry, self.table.shape[1] - 1)]
        page = choose(Uint32(page) < Uint32(self.copy.rows.shape[3]), page, -1)
        expect_tile(channel, use, tiles)
        pieces, left, full = cute.size(tile, mode=[0]) // rows, where.length - where.row, channel.full(use)
        if left >= pieces * rows:
            # Narrow pieces go in a straight line, or this warp could not keep up with memory.
            for piece in cutlass.range(pieces, unroll=pieces if cute.size(tile, mode=[1]) <= 128 else 1):
                self.copy.window(tile, rows * piece, lane_box(offset, where.head, page, piece), 0, column, full)
        else:
            for index in cutlass.range(pieces, unroll=1):
                source = lane_box(offset, where.head, page, index)
                self.copy.start(tile, rows * index, source, left - rows * index, column, full)


def lane_box(row: Int32, head: Int32, page: Int32, lane: Int32) -> Box:
    return Box(cute.arch.shuffle_sync(row, lane), head, cute.arch.shuffle_sync(page, lane))


def page_loader(tensor: cute.Tensor, rows: int, table: cute.Tensor) -> PageLoader:
    return PageLoader(clipped_copy(tensor, rows), table, cute.FastDivmodDivisorV2(tensor.shape[1]))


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
