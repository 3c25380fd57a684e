"""Rotary embedding, on 8 columns of a row at a time. Columns past those that the tables cover stay as they are."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .order import choose
from .rows import aligned_piece


def wide_piece(row: cute.Tensor, start: Int32, length: int) -> cute.TensorSSA:
    return aligned_piece(row, start, length).load().to(Float32)


@cute.jit
def rotated_interleaved(row: cute.Tensor, column: Int32, cosines: cute.Tensor, sines: cute.Tensor) -> cute.TensorSSA:
    """Neighbouring columns make a pair."""
    values = aligned_piece(row, column, 8).load()
    if column < 2 * cute.size(cosines):
        own, turned = values.to(Float32), cute.make_rmem_tensor(8, Float32)
        cos, sin = wide_piece(cosines, column >> 1, 4), wide_piece(sines, column >> 1, 4)
        for i in cutlass.range_constexpr(4):
            turned[2 * i] = own[2 * i] * cos[i] - own[2 * i + 1] * sin[i]
            turned[2 * i + 1] = own[2 * i + 1] * cos[i] + own[2 * i] * sin[i]
        values = turned.load().to(row.element_type)
    return values


@cute.jit
def rotated_halves(row: cute.Tensor, column: Int32, cosines: cute.Tensor, sines: cute.Tensor) -> cute.TensorSSA:
    """A column of the first half makes a pair with the same of the second."""
    values, half = aligned_piece(row, column, 8).load(), Int32(cute.size(cosines))
    if column < 2 * half:
        is_first = column < half
        pair, sign = choose(is_first, column, column - half), Float32(choose(is_first, -1, 1))
        other = wide_piece(row, choose(is_first, column + half, pair), 8) * sign
        turned = values.to(Float32) * wide_piece(cosines, pair, 8) + other * wide_piece(sines, pair, 8)
        values = turned.to(row.element_type)
    return values
