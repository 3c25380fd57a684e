"""What a pattern does to the scores of a tile that is only partly seen, or that has a bias."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.rows import aligned_piece
from ..common.scale import LOG2_E
from ..sm90.softmax import quad_lane, row_of
from .lists import from_lane
from .summaries import shared_at


class Origin(NamedTuple):
    """The query of a row. Its token is counted from the start of its sequence."""

    batch: Int32
    head: Int32
    token: Int32


class Lines(NamedTuple):
    """A thread's scores. Element i of each line is in the tile's column `columns[i] + shift`."""

    lines: list[cute.Tensor]
    columns: list[int]
    shift: Int32


def quad_lines(scores: cute.Tensor) -> Lines:
    """Of a wgmma accumulator."""
    columns = [i // 2 * 8 + i % 2 for i in range(cute.size(scores) // 2)]
    return Lines([row_of(scores, 0), row_of(scores, 1)], columns, 2 * quad_lane())


def whole_line(scores: cute.Tensor) -> Lines:
    return Lines([scores], list(range(cute.size(scores))), Int32(0))


def lane_columns(first: Int32, count: int) -> list[Int32]:
    """A warp looks up what it needs of each column once, with a lane for every 32nd."""
    return [first + column + cute.arch.lane_idx() for column in range(0, count, 32)]


def blank(side: type) -> tuple:
    """A Query or a Key that nobody will look at."""
    return side(*[Int32(0)] * len(side._fields))  # type: ignore[attr-defined]


def keep_if(scores: Lines, own: list, columns: list[tuple], holds: Callable[..., Boolean]) -> None:
    """`own` is known of each line, and `columns` of the `lane_columns`."""
    for i, column in enumerate(scores.columns):
        other = from_lane(columns[column // 32], column % 32 + scores.shift)
        for line, mine in zip(scores.lines, own, strict=True):
            line[i] = Float32(cutlass.select_(holds(mine, other), line[i], -Float32.inf))


def keep_bits(scores: Lines, words: list[list[Int32]]) -> None:
    """Each line has a word for every 32 columns."""
    for line, own in zip(scores.lines, words, strict=True):
        for i, column in enumerate(scores.columns):
            bit = (own[column // 32] >> scores.shift) & Int32(cutlass.Uint32(1 << column % 32))
            line[i] = Float32(cutlass.select_(bit != 0, line[i], -Float32.inf))


def row_bits(mBits: cute.Tensor, origin: Origin, first_key: Int32, keys: int) -> list[Int32]:
    words = shared_at(mBits, origin.batch, origin.head, None, origin.token)
    return [shared_at(words, (first_key >> 5) + i) for i in range(keys // 32)]


class RowBits(NamedTuple):
    """32 keys of a boolean mask."""

    word: Int32


def has_bit(bit: Int32, row: RowBits) -> Boolean:
    return row.word & bit != 0


def add_bias(scores: Lines, bias: cute.Tensor, origins: list[Origin], first_key: Int32, factor: Float32) -> None:
    """Times `factor`, in base 2. It comes value by value, so it may have any type and alignment."""
    for line, origin in zip(scores.lines, origins, strict=True):
        row = shared_at(bias, *origin, None)
        for i, column in enumerate(scores.columns):
            line[i] += Float32(shared_at(row, first_key + scores.shift + column)) * LOG2_E * factor


@cute.jit
def store_line(line: cute.Tensor, row: cute.Tensor, first_key: Int32, exists: Boolean) -> None:
    """A row of a wgmma accumulator, as far as the tensor's goes."""
    room = Int32(cutlass.select_(exists, cute.size(row) - first_key - 2 * quad_lane(), 0))
    own = cute.domain_offset(first_key + 2 * quad_lane(), row)
    for i in cutlass.range_constexpr(cute.size(line)):
        if i // 2 * 8 + i % 2 < room:
            own[i // 2 * 8 + i % 2] = row.element_type(line[i])


@cute.jit
def clear_all(tensor: cute.Tensor) -> None:
    """The whole grid zeroes a contiguous tensor of any size, 16 bytes at a time."""
    piece, threads = 128 // tensor.element_type.width, cute.arch.block_dim()[0]
    size = Int64(tensor.shape[0] * tensor.shape[1]) * Int64(tensor.shape[2]) * Int64(tensor.shape[3])
    own = piece * (Int64(cute.arch.block_idx()[0]) * threads + cute.arch.thread_idx()[0])
    while own + piece <= size:
        aligned_piece(tensor, own, piece).fill(0)
        own += piece * Int64(cute.arch.grid_dim()[0]) * threads
    while own < size:
        aligned_piece(tensor, own, 1).fill(0)
        own += 1
