"""Hiding some of the scores that a thread holds."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, Uint64

from .order import clamp


def bits_below(n: Int32) -> Uint32:
    return Uint32((Uint64(1) << Uint64(clamp(n, 0, 32))) - 1)


def keep_elements(scores: cute.Tensor, start: Int32, end: Int32) -> None:
    """The others become -inf. One instruction can turn a word's bits into several predicates."""
    for first in range(0, cute.size(scores), 32):
        visible = bits_below(end - first) & ~bits_below(start - first)
        for i in range(first, min(first + 32, cute.size(scores))):
            scores[i] = Float32(cutlass.select_((visible & (1 << i % 32)) != 0, scores[i], -Float32.inf))
