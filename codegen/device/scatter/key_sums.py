"""The fp32 sums of a key's gradient, to which every token that chose the key adds.

They lie as a quad holds them: of every 16 columns, the four values of one lane after another.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from ..common.rows import aligned_piece
from ..common.tma import columns_from
from ..sm90.softmax import row_of
from ..sm90.wgmma import accumulator, start_gemm_down


@cute.jit
def scatter_product(
    weights: cute.Tensor, operand: cute.Tensor, sums: list[Int64], columns: cutlass.Constexpr[int], team: Int32
) -> None:
    """Adds weights' operand. `sums` are the addresses for this thread's two keys, and negative for none.

    The two teams take blocks of 64 columns in turn, so one multiplies while the other adds. Neighbouring quads
    swap halves, so that an instruction adds whole lines of 128 bytes to four keys, which L2 takes a tenth faster.
    """
    lane = cute.arch.lane_idx()
    both = [[cute.arch.shuffle_sync(own, lane & ~4 | quad) for quad in (0, 4)] for own in sums]
    for block in cutlass.range(64 * team, columns, 128, unroll=1):
        product = accumulator(64)
        start_gemm_down(product, weights, columns_from(operand, block), 64, add=False)
        warpgroup.wait_group(0)
        for r in cutlass.range_constexpr(2):
            for half in cutlass.range_constexpr(2):
                column = block + 32 * half
                lines = swap_halves([row_of(product, r)[8 * half + i] for i in range(8)], lane & 4 != 0)
                for key, values in zip(both[r], lines, strict=True):
                    add_four(key + Int64(4 * column + 16 * (lane & 7)), values, (key >= 0) & (column < columns))


def swap_halves(own: list[Float32], is_odd: Boolean) -> tuple[list[Float32], list[Float32]]:
    """This lane's four values of the even quad's key, and those of the odd quad's."""

    def pick(if_odd: list[Float32], if_even: list[Float32]) -> list[Float32]:
        return [Float32(cutlass.select_(is_odd, *pair)) for pair in zip(if_odd, if_even, strict=True)]

    theirs = [cute.arch.shuffle_sync_bfly(value, 4) for value in pick(own[:4], own[4:])]
    return pick(theirs, own[:4]), pick(own[4:], theirs)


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
