"""P again, from the products and the LSE."""

from functools import partial  # noqa: F401  (templates use it)
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.rows import aligned_piece
from ..common.scale import LN_2, LOG2_E, logit_of
from ..sm90.softmax import quad_lane, quad_reduce

TILE_Q = 0  # a module defines it itself
LARGE_LSE = 2048.0  # from here its last bit matters to P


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
        """Whether its logits must be `rounded_as_lse`, its first row, and its head."""
        return cute.make_tensor(cute.recast_ptr(self.words + 2 * TILE_Q, dtype=Int32), 3)


def by_column(values: cute.Tensor) -> cute.TensorSSA:
    """One value for each column of an accumulator, as a `row_of` it has them."""
    own = cute.make_rmem_tensor((2, cute.size(values) // 8), Float32)
    for group in range(own.shape[1]):
        own[None, group].store(aligned_piece(values, 8 * group + 2 * quad_lane(), 2).load())
    return own.load()


def rounded_as_lse(products: cute.TensorSSA, factor: Float32) -> cute.TensorSSA:
    """Logits in base 2, through the roundings that the LSE went through. A row's only weight is then exactly 1."""
    logits = cute.make_rmem_tensor(products.shape, Float32)
    for i in range(cute.size(logits)):
        logits[i] = logit_of(logit_of(logit_of(products[i], factor), LN_2), LOG2_E)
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


def widen(a: cute.Tensor) -> cute.Tensor:
    """An A operand as an accumulator again. It goes by whole words, or the compiler would keep each half apart."""
    kind = "bf16" if a.element_type is cutlass.BFloat16 else "f16"
    convert = f"cvt.f32.{kind} {{$w0}}, low; cvt.f32.{kind} {{$w1}}, high;"
    values, words = cute.make_rmem_tensor(cute.size(a), Float32), cute.recast_tensor(a, Int32)
    for i in range(cute.size(words)):
        values[2 * i], values[2 * i + 1] = cute.arch.inline_ptx(
            "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; " + convert + " }",
            write_only_types=[Float32, Float32],
            read_only_args=[words[i]],
        )
    return values
