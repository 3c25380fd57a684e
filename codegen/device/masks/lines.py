"""A bias and its gradient, for a thread whose scores are a line of a tile: those of one query, or those of one key."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .summaries import shared_at


def add_along(scores: cute.Tensor, line: cute.Tensor, first: Int32, factor: float) -> None:
    for i in range(cute.size(scores)):
        scores[i] += Float32(shared_at(line, first + i)) * factor


@cute.jit
def store_along(values: cute.Tensor, line: cute.Tensor, first: Int32, end: Int32) -> None:
    for i in cutlass.range_constexpr(cute.size(values)):
        if first + i < end:
            line[first + i] = line.element_type(values[i])
