"""Blackwell's MMAs (tcgen05.mma), which one warp issues and which sum in TMEM."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import tcgen05
from cutlass.experimental import primitives

DTYPE = cutlass.BFloat16  # a module defines it itself


class Umma(NamedTuple):
    """`rows` are each CTA's. With 64, the second half of the `columns` lies beside the first, in lanes 64 and up.

    In a pair each CTA holds its own rows of A, and half of B's columns.
    """

    rows: int
    columns: int
    ctas: int = 1


class Operand(NamedTuple):
    """A matrix descriptor or an address in TMEM, and how far it moves for 16 and for 64 of the inner dimension."""

    start: Int64 | Int32
    step: int
    block: int
    is_transposed: bool = False


def matrix_descriptor(tile: cute.Tensor, block_bytes: int) -> Int64:
    swizzle = primitives.Tcgen05SmemSwizzle.SWIZZLE_128B
    return Int64(primitives.Tcgen05SmemDesc.build(Int32(tile.iterator.toint()), block_bytes, 1024, layout=swizzle))


def across(tile: cute.Tensor) -> Operand:
    """A tile in SMEM that is summed over its columns (K-major)."""
    return Operand(matrix_descriptor(tile, 16), 2, 8 * cute.size(tile, mode=[0]))


def down(tile: cute.Tensor) -> Operand:
    """A tile in SMEM that is summed over its rows (MN-major)."""
    return Operand(matrix_descriptor(tile, 128 * cute.size(tile, mode=[0])), 128, 512, is_transposed=True)


def in_tmem(start: cute.Pointer) -> Operand:
    """An A of 16-bit values, two to a column."""
    return Operand(Int32(start.toint()), 8, 32)


def further(operand: Operand, depth: Int32) -> Operand:
    """From a multiple of 16 of the inner dimension on. `across` a tile, it must be one of 64."""
    return operand._replace(start=operand.start + depth // 16 * (operand.block // 4))


@cute.jit
def issue_gemm(umma: Constexpr, c: cute.Pointer, a: Constexpr, b: Constexpr, depth: Constexpr, add: Boolean) -> None:
    """Issues c = a b, or c += a b. Unrolled further, its descriptors would not fit in the uniform registers."""
    for done in cutlass.range(0, depth - 63, 64, unroll=1):
        issue_mmas(umma, c, further(a, done), further(b, done), 4, add | (done > 0))
    if cutlass.const_expr(depth % 64):
        issue_mmas(umma, c, further(a, depth & -64), further(b, depth & -64), depth % 64 // 16, add | (depth > 64))


def issue_mmas(umma: Umma, c: cute.Pointer, a: Operand, b: Operand, count: int, add: Boolean) -> None:
    """One CTA has 64 rows at the full rate only in the weight-stationary form."""
    types = {"a_dtype": DTYPE, "b_dtype": DTYPE, "c_dtype": Float32}
    sides = {"a_major": int(a.is_transposed), "b_major": int(b.is_transposed)}
    shape = primitives.Tcgen05InstrDesc.build(m_dim=umma.rows * umma.ctas, n_dim=umma.columns, **types, **sides)
    kind, target = primitives.Tcgen05MMAKind.F16, primitives.make_tmem_ptr(Int32(c.toint()), Float32)
    with cute.arch.elect_one():
        for i in range(count):
            left = a.start + i * a.step
            left = primitives.make_tmem_ptr(left, Int32) if isinstance(left, Int32) else left
            operands = target, left, b.start + i * b.step, shape, True if i else add
            if umma.rows * umma.ctas == 64:
                primitives.tcgen05_mma_ws(kind, *operands)
            else:
                primitives.tcgen05_mma(kind, primitives.CTAGroup(f"cta_{umma.ctas}"), *operands)


def copy_to_tmem(tile: cute.Tensor, start: cute.Pointer, depth: int) -> None:
    """128 rows, as an A. MMAs that are issued later wait for it."""
    source, shape = across(tile), primitives.Tcgen05CpShape.SHAPE_128X256B
    with cute.arch.elect_one():
        for i in range(depth // 16):
            target = primitives.make_tmem_ptr(Int32(start.toint()) + 8 * i, Int32)
            primitives.tcgen05_cp(shape, target, source.start + (i // 4 * source.block + i % 4 * source.step))


def commit(barrier: cute.Pointer) -> None:
    """One arrival, once every MMA issued so far has finished."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier)
