"""Keys that each query names for itself. A KV tile is then a run of its indices, and the rows are gathered."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..common.channel import Channel
from ..common.gather import KeyGatherer, gather_tile, row_address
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

    def key(self, indices: cute.Tensor, row: Int32) -> Int32:
        """That of one of the tile's rows, or -1."""
        own, place = indices[(*self.query, None)], self.row + row
        key = own[clamp(place, 0, cute.size(own) - 1)]
        return choose(self.seen.has(key) & (place < cute.size(own)), key, -1)

    @cute.jit
    def tiles(self, indices: cute.Tensor, size: cutlass.Constexpr[int]) -> Int32:
        """How many there are up to the last key that counts: one at least. A whole warp calls it."""
        first, end = Int32(indices.shape[2]), Int32(0)
        while (first > 0) & (end == 0):
            first -= 128
            for i in cutlass.range_constexpr(4):
                row = cutlass.max(first + 32 * i + cute.arch.lane_idx(), 0)
                end = choose(self.key(indices, row) >= 0, row + 1, end)
            end = cute.arch.warp_redux_sync(end, "max")
        return cutlass.max(parts_of(end, size), 1)


class ChosenGatherer(NamedTuple):
    tensor: cute.Tensor
    indices: cute.Tensor

    def page_of(self, where: Choice, row: Int32) -> Int32:
        return where.key(self.indices, row)

    def address(self, where: Choice, row: Int32, key: Int32) -> Int64:
        return row_address(self.tensor, where.batch, where.start + key, where.head, key >= 0)

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Choice, column: Int32 = 0) -> None:
        gather_tile(self, channel, use, tiles, where, column)


class ChosenPageGatherer(NamedTuple):
    pages: KeyGatherer
    indices: cute.Tensor

    @property
    def tensor(self) -> cute.Tensor:
        return self.pages.tensor

    def page_of(self, where: Choice, row: Int32) -> tuple[Int32, Int32]:
        key = where.key(self.indices, row)
        entry, offset = divmod(cutlass.max(key, 0), self.pages.page_size)
        return choose(key >= 0, self.pages.table[where.batch, entry], -1), offset

    def address(self, where: Choice, row: Int32, place: tuple[Int32, Int32]) -> Int64:
        return row_address(self.tensor, *place, where.head, self.pages.has_page(place[0]))

    def load(self, channel: Channel, use: Uint32, tiles: cute.Tensor, where: Choice, column: Int32 = 0) -> None:
        gather_tile(self, channel, use, tiles, where, column)
