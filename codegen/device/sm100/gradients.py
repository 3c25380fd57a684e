"""Gradients on their way out of TMEM, with a row for each thread.

Sums in fp32 that pass from job to job lie as a warp holds them: for every 4 columns, those of one lane after another.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..backward.weights import word_of
from ..common.order import choose
from ..common.rows import Place, aligned_piece, row_at
from .output import store_within_row
from .softmax import scaled, span
from .tensor_memory import load_columns, wait_tmem_loads


class Gradient(NamedTuple):
    plain: cute.Tensor  # with no tensor map, as threads write it


def store_row_of(gradient: Gradient, place: Place, first: Int32, values: cute.Tensor, factor: Float32) -> None:
    """From column `first` on, as far as the head goes, if the row exists."""
    row = row_at(gradient.plain, place)
    store_within_row(scaled(values, factor, row.element_type), row, first, choose(place.exists, cute.size(row), 0))


def own_sums(sums: cute.Pointer, column: Int32) -> cute.Tensor:
    return aligned_piece(cute.make_tensor(sums, 1), 32 * column + 4 * cute.arch.lane_idx(), 4)


def leave_row(values: cute.Tensor, sums: cute.Pointer, first: Int32 = 0) -> None:
    for i in range(0, cute.size(values), 4):
        own_sums(sums, first + i).store(span(values, i, 4).load())


def take_row(values: cute.Tensor, sums: cute.Pointer, first: Int32 = 0) -> None:
    for i in range(0, cute.size(values), 4):
        span(values, i, 4).store(span(values, i, 4).load() + own_sums(sums, first + i).load())


def add_row(values: cute.Tensor, sums: cute.Pointer) -> None:
    """Atomically, in L2."""
    add = "red.relaxed.gpu.global.add.v4.f32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
    for i in range(0, cute.size(values), 4):
        cute.arch.inline_ptx(
            add, read_only_args=[own_sums(sums, i).iterator.toint(), *(values[i + j] for j in range(4))]
        )


class Carry(NamedTuple):
    """Sums that a job takes over from an earlier one, and that it leaves for a later one in place of a result."""

    takes: Boolean
    source: cute.Pointer
    leaves: Boolean
    target: cute.Pointer


def no_carry() -> Carry:
    nowhere = cute.make_ptr(Float32, 0, cutlass.AddressSpace.gmem, assumed_align=16)
    return Carry(Boolean(False), nowhere, Boolean(False), nowhere)


@cute.jit
def finish_rows(
    start: cute.Pointer,
    columns: Int32,
    is_empty: Boolean,
    carry: Carry,
    gradient: Gradient,
    place: Place,
    first: Int32,
    factor: Float32,
) -> None:
    """Takes an accumulator out of TMEM. If it `is_empty`, no MMA has written it, and it counts as zeros."""
    for column in cutlass.range(0, columns, 32, unroll=1):
        values = load_columns(start + column, 32)
        wait_tmem_loads()
        if is_empty:
            values.fill(0.0)
        if carry.takes:
            take_row(values, carry.source, column)
        if carry.leaves:
            leave_row(values, carry.target, column)
        else:
            store_row_of(gradient, place, first + column, values, factor)


def by_row(facts: cute.Tensor, first: Int32, count: int) -> cute.TensorSSA:
    """The LSEs or the deltas of `count` rows, from a multiple of 16 on."""
    words, values = (cute.make_rmem_tensor(count, Float32) for _ in range(2))
    for i in range(0, count, 4):
        span(words, i, 4).store(aligned_piece(facts, first + i, 4).load())
    for row in range(count):
        values[row] = words[word_of(row)]
    return values.load()


def add_column(values: cute.Tensor, sums: Int64, column: Int32, exists: Boolean) -> None:
    """Adds `values[i]` to the sums at the address that lane i has, unless that is negative. A warp fills a line."""
    add = "{ .reg .pred wanted; mov.pred wanted, {$r0}; @wanted red.relaxed.gpu.global.add.f32 [{$r1}], {$r2}; }"
    for i in range(cute.size(values)):
        row = cute.arch.shuffle_sync(sums, i)
        cute.arch.inline_ptx(add, read_only_args=[exists & (row >= 0), row + Int64(4 * column), values[i]])


@cute.jit
def round_row(sums: cute.Pointer, factor: Float32, gradient: cute.Tensor) -> None:
    """A warp writes one key's gradient, from sums that lie in the order of their columns."""
    for column in cutlass.range(4 * cute.arch.lane_idx(), cute.size(gradient), 128):
        values = aligned_piece(cute.make_tensor(sums, 1), column, 4).load()
        aligned_piece(gradient, column, 4).store((values * factor).to(gradient.element_type))
