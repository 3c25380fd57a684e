"""Rows of the output."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from .order import choose
from .scale import LOG2_E, NO_MAXIMUM, exp2, logit_of


class Place(NamedTuple):
    """Where a row of a tile belongs in the output, if anywhere."""

    exists: Boolean
    batch: Int32
    token: Int32
    head: Int32


def aligned_piece(row: cute.Tensor, start: Int32, length: int) -> cute.Tensor:
    """`length` elements that move as one vector."""
    address, align = (row.iterator + start).toint(), length * row.element_type.width // 8
    return cute.make_tensor(cute.make_ptr(row.element_type, address, row.memspace, assumed_align=align), length)


def to_output(values: cute.TensorSSA, dtype: type) -> cute.TensorSSA:
    return values.to(dtype)


def halves_in_range(values: cute.TensorSSA) -> cute.TensorSSA:
    """To fp16. P is rounded and its sum is not, so a mean of finite values can pass the largest: it stops there.

    Saturating would hide an infinity, which rounding towards zero keeps. Of the two, the one farther from 0 is right.
    """
    floats, halves = (cute.make_rmem_tensor(values.shape, dtype) for dtype in (Float32, cutlass.Float16))
    floats.store(values)
    pairs = cute.recast_tensor(halves, Uint32)
    for i in range(cute.size(pairs)):
        nearest, inward = (
            cute.arch.inline_ptx(
                f"cvt.{rounding}.f16x2.f32 {{$w0}}, {{$r1}}, {{$r0}};",
                write_only_types=[Uint32],
                read_only_args=[floats[2 * i], floats[2 * i + 1]],
                has_side_effects=False,
            )
            for rounding in ("rn.satfinite", "rz")
        )
        farther = "max.u16x2 {$w0}, {$r0}, {$r1};"
        pairs[i] = cute.arch.inline_ptx(
            farther, write_only_types=[Uint32], read_only_args=[nearest, inward], has_side_effects=False
        )
    return halves.load()


def add_sink(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32, Float32]:
    """A row's maximum and sum with one more logit, and the factor that brings its O to the new maximum."""
    logit = logit_of(sink, LOG2_E)
    maximum = cute.arch.fmax(row_max, logit)
    shrink = exp2(row_max - maximum)
    return maximum, row_sum * shrink + exp2(logit - maximum), shrink


def row_at(tensor: cute.Tensor, place: Place) -> cute.Tensor:
    return tensor[place.batch, place.token, place.head, None]


class Splits(NamedTuple):
    """What each split has summed. Split i of batch b is at i * batches + b."""

    mO: cute.Tensor
    mMax: cute.Tensor
    mSum: cute.Tensor


def unpack_splits(splits: cute.Tensor, head_dim: int) -> Splits:
    """Each row holds O, then its maximum and its sum, so that a call has one tensor to allocate."""
    outs = cute.make_tensor(splits.iterator, cute.make_layout((*splits.shape[:3], head_dim), stride=splits.stride))
    return Splits(outs, splits[None, None, None, head_dim], splits[None, None, None, head_dim + 1])


def unpack_partials(partials: cute.Tensor, head_dim: int, end: Int32) -> Splits:
    """The rows up to `end` of a planned kernel's. A place names its row as its batch, whatever its token and head."""
    layout = cute.make_layout((end, 1, 1, head_dim + 8), stride=(partials.stride[0], 0, 0, 1))
    return unpack_splits(cute.make_tensor(partials.iterator, layout), head_dim)


@cute.jit
def merge_splits(
    outs: cute.Tensor, maxima: cute.Tensor, sums: cute.Tensor, place: Place, batches: Int32, column: Int32
) -> tuple[cute.TensorSSA, Float32, Float32]:
    """Four columns of a row, its maximum and its sum, over all splits."""
    out, row_max, row_sum = cute.full(4, 0.0, Float32), Float32(NO_MAXIMUM), Float32(0.0)
    for first in cutlass.range(place.batch, outs.shape[0], 8 * batches, unroll=1):
        # Eight at a time, so that their loads are in flight together. Those past the last weigh nothing.
        for i in cutlass.range_constexpr(8):
            exists = first + i * batches < outs.shape[0]
            index = choose(exists, first + i * batches, first)
            part = aligned_piece(outs[index, place.token, place.head, None], column, 4).load()
            part_max, part_sum = maxima[index, place.token, place.head], sums[index, place.token, place.head]
            maximum = cute.arch.fmax(row_max, part_max)
            shrink, weight = exp2(row_max - maximum), exp2(part_max - maximum) * Float32(exists)
            out, row_max, row_sum = out * shrink + part * weight, maximum, row_sum * shrink + part_sum * weight
    return out, row_max, row_sum
