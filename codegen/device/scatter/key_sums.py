"""The fp32 sums of a key's gradient, to which every token that chose the key adds.

They lie as a quad holds them: of every 16 columns, the four values of one lane after another.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from ..common.rows import aligned_piece
from ..common.tma import columns_from
from ..sm90.softmax import quad_lane, row_of
from ..sm90.wgmma import accumulator, start_gemm_down


@cute.jit
def scatter_product(
    weights: cute.Tensor, operand: cute.Tensor, sums: list[Int64], columns: cutlass.Constexpr[int], team: Int32
) -> None:
    """Adds weights' operand. `sums` are the addresses for this thread's two keys, and negative for none.

    The two teams take blocks of 64 columns in turn, so one multiplies while the other adds.
    """
    for block in cutlass.range(64 * team, columns, 128, unroll=1):
        product = accumulator(64)
        start_gemm_down(product, weights, columns_from(operand, block), 64, add=False)
        warpgroup.wait_group(0)
        for r in cutlass.range_constexpr(2):
            own = sums[r] + Int64(4 * block + 16 * quad_lane())
            for part in cutlass.range_constexpr(4):
                values = [row_of(product, r)[4 * part + i] for i in range(4)]
                add_four(own + 64 * part, values, (sums[r] >= 0) & (block + 16 * part < columns))


def add_four(address: Int64, values: list[Float32], wanted: Boolean) -> None:
    """The DSL's own `predicate` cannot take a condition that turns out constant."""
    add = "red.relaxed.gpu.global.add.v4.f32 [{$r1}], {{$r2}, {$r3}, {$r4}, {$r5}};"
    ptx = "{ .reg .pred wanted; mov.pred wanted, {$r0}; @wanted " + add + " }"
    cute.arch.inline_ptx(ptx, read_only_args=[Boolean(wanted), address, *values])


@cute.jit
def clear_sums(sums: cute.Pointer, columns: cutlass.Constexpr[int]) -> None:
    """A warp zeroes one key's."""
    for column in cutlass.range(4 * cute.arch.lane_idx(), columns, 128):
        aligned_piece(cute.make_tensor(sums, 1), column, 4).fill(0.0)


@cute.jit
def round_sums(sums: cute.Pointer, factor: Float32, gradient: cute.Tensor) -> None:
    """A warp writes one key's gradient."""
    for column in cutlass.range(8 * cute.arch.lane_idx(), cute.size(gradient), 256):
        values, first = cute.make_rmem_tensor((2, 4), Float32), (column & ~15) + ((column & 8) >> 2)
        for lane in cutlass.range_constexpr(4):
            values[None, lane].store(aligned_piece(cute.make_tensor(sums, 1), first + 4 * lane, 2).load())
        aligned_piece(gradient, column, 8).store((values.load().reshape(8) * factor).to(gradient.element_type))
