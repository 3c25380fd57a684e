"""Masks that show a row one band of keys around its diagonal.

Forward walks from the Q side: `kv_steps`, then `cuts` or `whole_from` to spare most steps the mask, then `apply`.
Backward walks both ways, with `q_span` and `kv_span`, which agree on the pairs of tiles that have a visible score. It
hides keys with `cuts`, then `apply` or `apply_to_key`, and takes a row for a token.
`scores` is a thread's share of a line of a tile, with `keep_before` and `keep_between`, as each architecture has one.
"""

from typing import Any, NamedTuple, Protocol

import cutlass
from cutlass import Boolean, Int32, Uint32

from ..common.order import choose, clamp

# A module defines these four itself, so they are never copied.
TILE_KV = 0
WINDOW_LEFT = 0
WINDOW_RIGHT = 0


class Sequence(Protocol):
    seqlen_q: Int32
    seqlen_k: Int32

    def diagonal(self, row: Int32) -> Int32: ...


def tiles_between(start: Int32, end: Int32, size: int) -> tuple[Int32, Int32]:
    first = Int32(Uint32(start) // size)
    return first, choose(start < end, Int32(Uint32(end + size - 1) // size) - first, 0)


class FullMask(NamedTuple):
    """A row sees every key of its sequence."""

    seq: Sequence

    def keys_end(self, row: Int32) -> Int32:
        return self.seq.seqlen_k

    def last_kv(self, row: Int32) -> Int32:
        """The last KV tile that `row` sees, or the first if it sees none."""
        return Int32(Uint32(cutlass.max(self.keys_end(row) - 1, 0)) // TILE_KV)

    def kv_steps(self, first_row: Int32, last_kv: Int32) -> Int32:
        return last_kv + 1

    def cuts(self, first_row: Int32, rows: int, first_key: Int32) -> Boolean:
        return first_key + TILE_KV > self.keys_end(first_row)

    def whole_from(self, first_row: Int32, last_kv: Int32, steps: Int32) -> Int32:
        """The step from which nothing is hidden: any but the first."""
        return 1

    def apply(self, scores: Any, row: Int32, first_key: Int32) -> None:
        scores.keep_before(self.keys_end(row) - first_key)

    def rows_start(self, key: Int32) -> Int32:
        return Int32(0)

    def rows_end(self, key: Int32) -> Int32:
        return self.seq.seqlen_q

    def first_seen(self, row: Int32) -> Int32:
        return Int32(0)

    def q_span(self, k_tile: Int32, keys: int, rows: int) -> tuple[Int32, Int32]:
        """The first tile of `rows` that sees any key of this tile of `keys`, and how many do: perhaps none."""
        first, last = k_tile * keys, cutlass.min((k_tile + 1) * keys, self.seq.seqlen_k) - 1
        return tiles_between(self.rows_start(first), choose(first <= last, self.rows_end(last), 0), rows)

    def kv_span(self, q_tile: Int32, rows: int, keys: int) -> tuple[Int32, Int32]:
        """The first tile of `keys` that any row of this tile of `rows` sees, and how many they see: perhaps none."""
        first, last = q_tile * rows, cutlass.min((q_tile + 1) * rows, self.seq.seqlen_q) - 1
        return tiles_between(self.first_seen(first), choose(first <= last, self.keys_end(last), 0), keys)

    def apply_to_key(self, scores: Any, key: Int32, first_row: Int32) -> None:
        end = choose(key < self.seq.seqlen_k, self.rows_end(key), 0)
        scores.keep_between(self.rows_start(key) - first_row, end - first_row)


class RightEdge:
    seq: Sequence

    def keys_end(self, row: Int32) -> Int32:
        return cutlass.min(self.seq.diagonal(row) + WINDOW_RIGHT + 1, self.seq.seqlen_k)

    def whole_from(self, first_row: Int32, last_kv: Int32, steps: Int32) -> Int32:
        """The step from which the diagonal hides nothing: 1 at least."""
        whole_tiles = Int32(Uint32(cutlass.max(self.keys_end(first_row), 0)) // TILE_KV)
        return clamp(last_kv + 1 - whole_tiles, 1, steps)

    def rows_start(self, key: Int32) -> Int32:
        return cutlass.max(key - WINDOW_RIGHT - self.seq.diagonal(0), 0)

    def seen_from_top_left(self) -> tuple[Int32, Int32]:
        """The start and end of the keys that any row sees. The others, NaN perhaps, are never loaded."""
        return Int32(0), cutlass.min(self.seq.seqlen_q + WINDOW_RIGHT, self.seq.seqlen_k)


class CausalMask(RightEdge, FullMask):
    """A row sees no key more than WINDOW_RIGHT past its diagonal."""


class LeftMask(FullMask):
    """A row sees no key more than WINDOW_LEFT before its diagonal."""

    def keys_start(self, row: Int32) -> Int32:
        return cutlass.max(self.seq.diagonal(row) - WINDOW_LEFT, 0)

    def first_seen(self, row: Int32) -> Int32:
        return self.keys_start(row)

    def kv_steps(self, first_row: Int32, last_kv: Int32) -> Int32:
        return cutlass.max(last_kv - Int32(Uint32(self.keys_start(first_row)) // TILE_KV), 0) + 1

    def cuts(self, first_row: Int32, rows: int, first_key: Int32) -> Boolean:
        return (first_key + TILE_KV > self.keys_end(first_row)) | (first_key < self.keys_start(first_row + rows - 1))

    def whole_until(self, last_row: Int32, last_kv: Int32) -> Int32:
        """The step from which the window's left edge hides keys."""
        return last_kv + 1 - Int32(Uint32(self.keys_start(last_row) + TILE_KV - 1) // TILE_KV)

    def apply(self, scores: Any, row: Int32, first_key: Int32) -> None:
        scores.keep_between(end=self.keys_end(row) - first_key, start=self.keys_start(row) - first_key)

    def rows_end(self, key: Int32) -> Int32:
        return clamp(key + WINDOW_LEFT - self.seq.diagonal(0) + 1, 0, self.seq.seqlen_q)

    def seen_from_bottom_right(self) -> tuple[Int32, Int32]:
        """The start and end of the keys that any row sees. The others, NaN perhaps, are never loaded."""
        return cutlass.max(self.seq.seqlen_k - self.seq.seqlen_q - WINDOW_LEFT, 0), self.seq.seqlen_k


class WindowMask(RightEdge, LeftMask):
    """A row sees from WINDOW_LEFT keys before its diagonal to WINDOW_RIGHT past it."""
