"""Loads by `cp.async`, in which each row of a tile has an address of its own.

They serve where TMA's boxes do not fit: small pages, grouped heads packed into one tile, and the ends of sequences.
Whoever reads such a tile with an MMA needs a proxy fence after its wait. `load` is as in loaders.py.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32
from cutlass.cute.nvgpu import cpasync

from .channel import Channel, warp_arrive
from .loaders import Box, Span, TileLoader, block_map, block_pairs, lane_box, tile_loader
from .order import choose
from .tma import expect_tile, rows_first


def row_address(tensor: cute.Tensor, batch: Int32, row: Int32, head: Int32, wanted: Boolean) -> Int64:
    """Negative for a row of zeros."""
    return Int64(cutlass.select_(wanted, tensor[batch, row, head, None].iterator.toint(), Int64(-1)))


@cute.jit
def gather_tile(source: Any, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32) -> None:
    """In rounds, from the last rows up. Each lane finds a row, and what it must look up for that a round ahead."""
    tile, lane = tiles[None, None, channel.slot(use)], cute.arch.lane_idx()
    rows, columns = cute.size(tile, mode=[0]), cute.size(tile, mode=[1])
    round_rows = 16 if cutlass.const_expr(rows % 32) else 32
    page = source.page_of(where, rows - round_rows + lane)
    channel.wait_empty(use)
    for done in cutlass.range(round_rows, rows + 1, round_rows, unroll=1):
        first = rows - done
        found, page = source.address(where, first + lane, page), source.page_of(where, first - round_rows + lane)
        target = tile.iterator.toint() + 128 * first
        if cute.arch.vote_any_sync(found >= 0):
            # Eight lanes copy a row, 16 bytes each of every block.
            own_column = column + 8 * (lane & 7)
            for eight in cutlass.range(0, round_rows, 8, unroll=2 if columns <= 128 else 1):
                halves = [half + (lane >> 3) for half in (0, 4)]
                starts = [cute.arch.shuffle_sync(found, eight + row) for row in halves]
                for half in cutlass.range_constexpr(2):
                    row, start = halves[half], starts[half]
                    swizzled = target + 128 * (eight + row) + 16 * ((lane & 7) ^ row)
                    for block in cutlass.range_constexpr(0, columns, 64):
                        blank = (start < 0) | (own_column + block >= source.tensor.shape[3])
                        copy_16_bytes(swizzled + 2 * rows * block, start + Int64(2 * own_column) + 2 * block, blank)
        else:
            for block in cutlass.range_constexpr(0, columns, 64):
                for four in cutlass.range_constexpr(0, round_rows, 4):
                    clear_16_bytes(target + 16 * lane + 2 * rows * block + 128 * four)
    cute.arch.inline_ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", read_only_args=[channel.full(use).toint()])
    cute.arch.sync_warp()
    warp_arrive(channel.full(use))


def copy_16_bytes(target: Int32, source: Int64, blank: Boolean) -> None:
    """If `blank`, it writes zeros and reads nothing. A constant in the predicate's place would be taken for a size."""
    ptx = "{ .reg .pred blank; mov.pred blank, {$r2}; cp.async.cg.shared.global [{$r0}], [{$r1}], 16, blank; }"
    cute.arch.inline_ptx(ptx, read_only_args=[Int32(target), source, Boolean(blank)])


def clear_16_bytes(target: Int32) -> None:
    cute.arch.inline_ptx("st.shared.v2.b64 [{$r0}], {{$r1}, {$r1}};", read_only_args=[Int32(target), Int64(0)])


class HeadGatherer(NamedTuple):
    """Q, where a tile's rows are the heads of a group, token after token."""

    tensor: cute.Tensor
    group: cute.FastDivmodDivisorV2

    def page_of(self, where: Span, row: Int32) -> Int32:
        return where.batch

    def address(self, where: Span, row: Int32, page: Int32) -> Int64:
        token, member = divmod(where.row + row, self.group)
        return row_address(self.tensor, page, where.start + token, where.head + member, token < where.length)

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        gather_tile(self, channel, use, tiles, where, column)


class RaggedLoader(NamedTuple):
    """TMA for a tile that lies within its sequence. What is around a sequence, NaN perhaps, is never read."""

    tensor: cute.Tensor
    whole: TileLoader

    @property
    def atom(self) -> cute.CopyAtom:
        return self.whole.atom

    def page_of(self, where: Span, row: Int32) -> Int32:
        return where.batch

    def address(self, where: Span, row: Int32, page: Int32) -> Int64:
        return row_address(self.tensor, page, where.start + where.row + row, where.head, where.wanted(0).has(row))

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        if where.wanted(0).cover(cute.size(tiles, mode=[0])):
            self.whole.load(channel, use, tiles, Box(where.start + where.row, where.head, where.batch), column)
        else:
            gather_tile(self, channel, use, tiles, where, column)


def ragged_loader(tensor: cute.Tensor, rows: int) -> RaggedLoader:
    return RaggedLoader(tensor, tile_loader(tensor, rows))


class KeyGatherer(NamedTuple):
    """K or V from pages of any size. A wrong page number gives zeros."""

    tensor: cute.Tensor
    table: cute.Tensor
    page_size: cute.FastDivmodDivisorV2

    def page_of(self, where: Span, row: Int32) -> Int32:
        entry, _ = divmod(cutlass.max(where.row + row, 0), self.page_size)
        return self.table[where.batch, cutlass.min(entry, self.table.shape[1] - 1)]

    def has_page(self, page: Int32) -> Boolean:
        """In two parts, since the DSL compares with an extent as signed, even through Uint32."""
        return (page >= 0) & (page < self.tensor.shape[0])

    def address(self, where: Span, row: Int32, page: Int32) -> Int64:
        _, offset = divmod(where.row + row, self.page_size)
        return row_address(self.tensor, page, offset, where.head, where.wanted(0).has(row) & self.has_page(page))

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        gather_tile(self, channel, use, tiles, where, column)


def key_gatherer(tensor: cute.Tensor, table: cute.Tensor) -> KeyGatherer:
    return KeyGatherer(tensor, table, cute.FastDivmodDivisorV2(tensor.shape[1]))


class CacheLoader(NamedTuple):
    """TMA for a tile that lies within its sequence, in pieces that each lie within a page. Page -1 reads as zeros."""

    atom: cute.CopyAtom
    pages: cute.Tensor
    piece: cute.Layout  # its rows, which as a layout stay static on their way into the kernel
    keys: KeyGatherer

    @cute.jit
    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Span, column: Int32 = 0) -> None:
        tile, rows = tiles[None, None, channel.slot(use)], cute.size(self.piece)
        pieces = cute.size(tile, mode=[0]) // rows
        if where.wanted(0).cover(pieces * rows):
            # Lane i looks up piece i, before the wait so that the lookup's latency hides in it.
            own = rows * (cute.arch.lane_idx() & 15)
            page, (_, offset) = self.keys.page_of(where, own), divmod(where.row + own, self.keys.page_size)
            expect_tile(channel, use, tiles)
            page = choose(self.keys.has_page(page), page, -1)
            for piece in cutlass.range(pieces, unroll=pieces if cute.size(tile, mode=[1]) <= 128 else 1):
                source = lane_box(offset, where.head, page, piece)
                plane = self.pages[None, None, source.head, source.batch]
                for smem, gmem in block_pairs(self.atom, tile, plane, (source.row, column), rows, rows * piece):
                    cute.copy(self.atom, gmem, smem, tma_bar_ptr=channel.full(use))
        else:
            self.keys.load(channel, use, tiles, where, column)


def cache_loader(tensor: cute.Tensor, rows: int, table: cute.Tensor) -> CacheLoader:
    atom, pages = block_map(cpasync.CopyBulkTensorTileG2SOp(), rows_first(tensor), rows)
    return CacheLoader(atom, pages, cute.make_layout(rows), key_gatherer(tensor, table))
