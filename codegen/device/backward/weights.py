"""P again, from the products and the LSE."""

from functools import partial  # noqa: F401  (templates use it)
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.rows import aligned_piece
from ..common.scale import logit_of
from ..sm90.softmax import quad_lane, quad_reduce
from ..sm90.wgmma import ptx_type

TILE_Q = 0  # a module defines it itself
LARGE_LSE = 2048.0  # from here its last bit matters to P
LSE_ERROR = 2.0**-21  # relative: on its way from the forward's maximum to here it is rounded four times


class RowFacts(NamedTuple):
    """What `prepare_rows` found of a Q tile, in global memory or in SMEM."""

    words: cute.Pointer

    def lse(self) -> cute.Tensor:
        """In base 2. It is +inf for a row that sees no key or does not exist, which makes its P 0."""
        return cute.make_tensor(self.words, TILE_Q)

    def delta(self) -> cute.Tensor:
        """rowsum(O dO), less the LSE's gradient."""
        return cute.make_tensor(self.words + TILE_Q, TILE_Q)

    def notes(self) -> cute.Tensor:
        """Whether its logits must be `snapped`, its first row, and its head."""
        return cute.make_tensor(cute.recast_ptr(self.words + 2 * TILE_Q, dtype=Int32), 3)


def word_of(row: Int32) -> Int32:
    """Where a row's LSE or delta is. Of every 16, the four that a thread takes `by_column` are side by side."""
    return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2


def by_column(values: cute.Tensor) -> cute.TensorSSA:
    """One value for each column of an accumulator, as a `row_of` it has them."""
    own = cute.make_rmem_tensor((4, cute.size(values) // 16), Float32)
    for group in range(own.shape[1]):
        own[None, group].store(aligned_piece(values, 16 * group + 4 * quad_lane(), 4).load())
    return cute.make_tensor(own.iterator, (2, cute.size(own) // 2)).load()


def snapped(logit: Float32, lse: Float32) -> Float32:
    """A logit that only rounding tells from the LSE becomes it. A row's only weight is then exactly 1, none more."""
    return Float32(cutlass.select_(logit > lse - LSE_ERROR * cute.math.absf(lse), lse, logit))


def snapped_logits(products: cute.TensorSSA, factor: Float32, lse: cute.TensorSSA) -> cute.TensorSSA:
    logits = cute.make_rmem_tensor(products.shape, Float32)
    for i in range(cute.size(logits)):
        logits[i] = snapped(logit_of(products[i], factor), lse[i])
    return logits.load()


@cute.jit
def quad_dot(left: cute.Tensor, right: cute.Tensor) -> Float32:
    """The dot product of two 16-bit rows, by four threads."""
    total = Float32(0.0)
    for first in cutlass.range_constexpr(0, cute.size(left), 32):
        column = first + 8 * quad_lane()
        x, y = (aligned_piece(row, cutlass.min(column, cute.size(left) - 8), 8).load() for row in (left, right))
        part = (x.to(Float32) * y.to(Float32)).reduce(cute.ReductionOp.ADD, 0.0, 0)
        total += Float32(cutlass.select_(column < cute.size(left), part, 0.0))
    return quad_reduce(total, Float32.__add__)


def any_in_cta(condition: Boolean) -> Boolean:
    vote = "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; bar.red.or.pred p, 0, p; selp.b32 {$w0}, 1, 0, p; }"
    return cute.arch.inline_ptx(vote, write_only_types=[Int32], read_only_args=[Int32(condition)]) != 0


def pack_pairs(values: cute.Tensor, dtype: type) -> cute.Tensor:
    """`narrow`, into whole words. The compiler cannot see into them, and so keeps no register for each half."""
    convert = f"cvt.rn.{ptx_type(dtype)}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    words = cute.make_rmem_tensor((4, cute.size(values) // 8), Int32)
    for i in range(cute.size(words)):
        pair = [values[2 * i], values[2 * i + 1]]
        words[i] = cute.arch.inline_ptx(convert, write_only_types=[Int32], read_only_args=pair, has_side_effects=False)
    return words


def unpack_pairs(words: cute.Tensor, dtype: type) -> cute.Tensor:
    values = cute.make_rmem_tensor(2 * cute.size(words), Float32)
    if dtype is cutlass.BFloat16:
        bits = cute.recast_tensor(values, Int32)
        for i in range(cute.size(words)):
            bits[2 * i], bits[2 * i + 1] = words[i] << 16, words[i] & -65536
    else:
        values.store(cute.recast_tensor(words, dtype).load().reshape(values.shape).to(Float32))
    return values
