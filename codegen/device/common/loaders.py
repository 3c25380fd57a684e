"""TMA loads of Q, K and V, one kind for each way in which a sequence can lie in memory.

All have `load(channel, use, tiles, where, column)`: the tile at `where` goes into the channel's slot as soon as that
is empty. A whole warp calls it. What lies past the end of the sequence or of the head arrives as zeros.
"""

from typing import NamedTuple, Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32
from cutlass.cute.nvgpu import cpasync

from .channel import Channel
from .order import choose
from .tma import block_layout, expect_tile, rows_first


class Box(NamedTuple):
    """Where a tile starts, in a tensor whose sequences fill it."""

    row: Int32
    head: Int32
    batch: Int32

    def among(self, first: Int32, end: Int32) -> Self:
        """The same place, in the tensor that `rows_between` cuts out."""
        return self._replace(row=self.row - first)


def rows_between(tensor: cute.Tensor, first: Int32, end: Int32) -> cute.Tensor:
    batches, _, heads, columns = tensor.shape
    layout = cute.make_layout((batches, end - first, heads, columns), stride=tensor.stride)
    return cute.make_tensor(cute.domain_offset((0, first, 0, 0), tensor).iterator, layout)


class Rows(NamedTuple):
    start: Int32
    end: Int32

    def has(self, row: Int32) -> Boolean:
        return (self.start <= row) & (row < self.end)

    def cover(self, count: int) -> Boolean:
        return (self.start <= 0) & (self.end >= count)

    def cut(self, first: Int32, count: int) -> Boolean:
        """Whether they start or end among the `count` rows from `first`."""
        return (Uint32(self.start - first - 1) < count - 1) | (Uint32(self.end - first - 1) < count - 1)


class Span(NamedTuple):
    """Where a tile starts, in a sequence of `length` rows that begins at the tensor's row `start`."""

    row: Int32
    head: Int32
    batch: Int32
    length: Int32
    start: Int32 = 0
    skip: Int32 = 0  # rows at the top of the tile that are not wanted

    def among(self, first: Int32, end: Int32) -> Self:
        return self._replace(length=end, skip=first - self.row)

    def wanted(self, at: Int32) -> Rows:
        """The rows to load, counted from the tile's row `at`."""
        return Rows(Int32(self.skip) - at, self.length - self.row - at)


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


class RowMap(NamedTuple):
    """A tensor map with the height of its box."""

    atom: cute.CopyAtom
    tensor: cute.Tensor
    rows: cute.Layout  # as a layout it stays static on its way into the kernel

    def copy(
        self, tile: cute.Tensor, at: Int32, source: Box, column: Int32, wanted: Boolean, barrier: cute.Pointer
    ) -> None:
        """Fills the tile from row `at`. If the source is not wanted, a row before the tensor gives zeros."""
        plane, rows = self.tensor[None, None, source.head, source.batch], cute.size(self.rows)
        for smem, gmem in block_pairs(self.atom, tile, plane, (choose(wanted, source.row, -rows), column), rows, at):
            cute.copy(self.atom, gmem, smem, tma_bar_ptr=barrier)


class RowMaps(NamedTuple):
    """Copies that start and stop at any row, so that what lies around a sequence, NaN perhaps, is never read.

    A map of overlapping windows would do that in one copy, but it must reach outside the tensor, and there TMA's own
    accesses fault even for rows that it fills with zeros.
    """

    whole: RowMap
    eight: RowMap
    one: RowMap

    @cute.jit
    def copy(
        self, tile: cute.Tensor, at: Int32, source: Box, column: Int32, wanted: Rows, barrier: cute.Pointer
    ) -> None:
        """The `wanted` rows from `source`, and zeros for the others, into the tile from row `at`."""
        rows = cute.size(self.whole.rows)
        if not wanted.cut(0, rows):
            self.whole.copy(tile, at, source, column, wanted.has(0), barrier)
        else:
            for first in cutlass.range(0, rows, 8, unroll=1):
                if not wanted.cut(first, 8):
                    below = Box(source.row + first, source.head, source.batch)
                    self.eight.copy(tile, at + first, below, column, wanted.has(first), barrier)
                else:
                    for row in cutlass.range(first, first + 8, unroll=1):
                        single = Box(source.row + row, source.head, source.batch)
                        self.one.copy(tile, at + row, single, column, wanted.has(row), barrier)


def row_maps(tensor: cute.Tensor, rows: int) -> RowMaps:
    operation, view = cpasync.CopyBulkTensorTileG2SOp(), rows_first(tensor)
    return RowMaps(*(RowMap(*block_map(operation, view, box), cute.make_layout(box)) for box in (rows, 8, 1)))  # type: ignore[call-arg]


class SpanLoader(NamedTuple):
    maps: RowMaps

    @property
    def atom(self) -> cute.CopyAtom:
        return self.maps.whole.atom

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, source = tiles[None, None, channel.slot(use)], Box(where.start + where.row, where.head, where.batch)
        expect_tile(channel, use, tiles)
        self.maps.copy(tile, 0, source, column, where.wanted(0), channel.full(use))


def span_loader(tensor: cute.Tensor, rows: int) -> SpanLoader:
    return SpanLoader(row_maps(tensor, rows))


class PageLoader(NamedTuple):
    """Gathers a tile in pieces, each within one page. TMA reads a negative page as zeros; one too high gets -1."""

    maps: RowMaps
    table: cute.Tensor
    page_size: cute.FastDivmodDivisorV2

    @property
    def atom(self) -> cute.CopyAtom:
        return self.maps.whole.atom

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, rows = tiles[None, None, channel.slot(use)], cute.size(self.maps.whole.rows)
        # Lane i looks up piece i, before the wait so that the lookup's latency hides in it.
        entry, offset = divmod(where.row + rows * cute.arch.lane_idx(), self.page_size)
        page = self.table[where.batch, cutlass.min(entry, self.table.shape[1] - 1)]
        page = choose(page < self.maps.whole.tensor.shape[3], page, -1)
        expect_tile(channel, use, tiles)
        pieces, full = cute.size(tile, mode=[0]) // rows, channel.full(use)
        if where.wanted(0).has(0) & where.wanted(0).has(pieces * rows - 1):
            # Narrow pieces go in a straight line, or this warp could not keep up with memory.
            for piece in cutlass.range(pieces, unroll=pieces if cute.size(tile, mode=[1]) <= 128 else 1):
                source = lane_box(offset, where.head, page, piece)
                self.maps.whole.copy(tile, rows * piece, source, column, Boolean(True), full)
        else:
            for index in cutlass.range(pieces, unroll=1):
                source = lane_box(offset, where.head, page, index)
                self.maps.copy(tile, rows * index, source, column, where.wanted(rows * index), full)


def lane_box(row: Int32, head: Int32, page: Int32, lane: Int32) -> Box:
    return Box(cute.arch.shuffle_sync(row, lane), head, cute.arch.shuffle_sync(page, lane))


def page_loader(tensor: cute.Tensor, rows: int, table: cute.Tensor) -> PageLoader:
    return PageLoader(row_maps(tensor, rows), table, cute.FastDivmodDivisorV2(tensor.shape[1]))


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
    return GroupLoader(*block_map(cpasync.CopyBulkTensorTileG2SOp(), heads_first, 8), rows_per_token)  # type: ignore[call-arg]
