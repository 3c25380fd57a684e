"""Shapes and strides apart from any memory, and the form in which a library's entry point (entry.c) takes them."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch

MOST_DIMS = 4
PACKED = struct.Struct("9q")  # the number of dimensions, four sizes and four strides


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride())

    @classmethod
    def contiguous(cls, *shape: int) -> Self:
        sizes = [size or 1 for size in shape]
        return cls(shape, tuple(math.prod(sizes[after:]) for after in range(1, len(shape) + 1)))

    @classmethod
    def ordered_as(cls, shape: Sequence[int], strides: Sequence[int]) -> Self:
        """Dense, and in the memory order of `strides` but for the last dimension, which stays innermost.

        The sizes may be symbols. Strides that repeat values tell no order.
        """
        order = list(range(len(shape) - 1))
        if all(strides[dim] != 0 or shape[dim] == 1 for dim in order):
            order.sort(key=lambda dim: -strides[dim])
        dense, span = [1] * len(shape), torch.sym_max(shape[-1], 1)
        for dim in reversed(order):
            dense[dim], span = span, span * torch.sym_max(shape[dim], 1)
        return cls(tuple(shape), tuple(dense))

    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for those that are never stepped along."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    def batched(self) -> "Layout":
        """With a leading dimension of 1."""
        return Layout((1, *self.shape), (0, *self.strides))

    def heads_first(self) -> "Layout":
        """(batch, seq, heads, dim) as (batch, heads, seq, dim)."""
        return Layout(*((batch, heads, seq, dim) for batch, seq, heads, dim in self))


def fields_of(layout: Layout) -> tuple[int, ...]:
    """Those of `PACKED`."""
    shape, strides = layout
    padding = (0,) * (MOST_DIMS - len(shape))
    return len(shape), *shape, *padding, *strides, *padding


def pack(layouts: Iterable[Layout]) -> bytes:
    return b"".join([PACKED.pack(*fields_of(layout)) for layout in layouts])
