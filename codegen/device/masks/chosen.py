"""Keys that each query names for itself. A KV tile is then a run of its indices, and the rows are gathered."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..common.channel import Channel, warp_arrive
from ..common.gather import KeyGatherer, copy_16_bytes, gather_tile, row_address
from ..common.jobs import parts_of
from ..common.loaders import Rows
from ..common.order import choose, clamp


class Choice(NamedTuple):
    """Where a tile starts in a query's indices, and where the keys that they name are."""

    row: Int32
    head: Int32
    batch: Int32
    start: Int32  # the tensor's row of key 0
    query: tuple[Int32, Int32]
    seen: Rows  # the keys that count

    def index(self, indices: cute.Tensor, row: Int32) -> Int32:  # type: ignore[override]
        """That of one of the tile's rows, as it stands. Nothing waits for it until it is used."""
        own = indices[(*self.query, None)]
        return own[clamp(self.row + row, 0, cute.size(own) - 1)]

    def counts(self, indices: cute.Tensor, row: Int32, key: Int32) -> Boolean:
        return self.seen.has(key) & (self.row + row < indices.shape[2])

    def has(self, indices: cute.Tensor, row: Int32) -> Boolean:
        return self.counts(indices, row, self.index(indices, row))

    @cute.jit
    def tiles(self, indices: cute.Tensor, size: cutlass.Constexpr[int]) -> Int32:
        """How many there are up to the last key that counts: one at least. A whole warp calls it."""
        first, end = Int32(indices.shape[2]), Int32(0)
        while (first > 0) & (end == 0):
            first -= 128
            for i in cutlass.range_constexpr(4):
                row = cutlass.max(first + 32 * i + cute.arch.lane_idx(), 0)
                end = choose(self.has(indices, row), row + 1, end)
            end = cute.arch.warp_redux_sync(end, "max")
        return cutlass.max(parts_of(end, size), 1)


class ChosenGatherer(NamedTuple):
    tensor: cute.Tensor
    indices: cute.Tensor

    def page_of(self, where: Choice, row: Int32) -> Int32:
        return where.index(self.indices, row)

    def address(self, where: Choice, row: Int32, key: Int32) -> Int64:
        counts = where.counts(self.indices, row, key)
        return row_address(self.tensor, where.batch, where.start + key, where.head, counts)

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Choice, column: Int32 = 0) -> None:
        gather_tile(self, channel, use, tiles, where, column)


class ChosenPageGatherer(ChosenGatherer):
    pages: KeyGatherer

    def address(self, where: Choice, row: Int32, key: Int32) -> Int64:
        counts = where.counts(self.indices, row, key)
        entry, offset = divmod(choose(counts, key, 0), self.pages.page_size)
        page = self.pages.table[where.batch, entry]
        return row_address(self.tensor, page, offset, where.head, counts & self.pages.has_page(page))


def gather_rows(channel: Channel, use: Uint32, tiles: cute.Tensor, first: Int32, address: Int64, columns: int) -> None:
    """A warp's share of a tile: the 32 rows from `first`, of which each lane has found one. Eight lanes copy a row.

    Shuffles are slow while the GEMMs read SMEM, so they all come before the wait, and the copies go in one burst.
    """
    tile, lane = tiles[None, None, channel.slot(use)], cute.arch.lane_idx()
    rows = [4 * i + (lane >> 3) for i in range(8)]
    starts = [cute.arch.shuffle_sync(address, row) for row in rows]
    channel.wait_empty(use)
    for row, start in zip(rows, starts, strict=True):
        target = tile.iterator.toint() + 128 * (first + row) + 16 * ((lane ^ row) & 7)
        for block in range(0, cute.size(tile, mode=[1]), 64):
            blank = (start < 0) | (block + 8 * (lane & 7) >= columns)
            source = start + Int64(16 * (lane & 7)) + 2 * block
            copy_16_bytes(target + 2 * cute.size(tile, mode=[0]) * block, source, blank)
    cute.arch.inline_ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", read_only_args=[channel.full(use).toint()])
    cute.arch.sync_warp()
    warp_arrive(channel.full(use))
