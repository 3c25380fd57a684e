"""P V on the FP8 tensor cores, which read V only with its keys along the rows, and which truncate their sums."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import warpgroup

from ..common.channel import Landing, warp_arrive
from ..common.fp8 import load_matrices
from ..common.scale import exp2
from ..common.tma import rows_from
from .fp8_gemm import column_parts, start_fp8_gemm
from .softmax import row_of
from .wgmma import accumulator, pin

P_EXPONENT = 8.0  # P is 2 to this power at a row's maximum, which uses most of e4m3's range
SQUARE_BYTES = 128 * 128  # of 128 keys by 128 columns


def weigh_in_fp8(scores: cute.Tensor, scale: Float32, offsets: list[Float32], p: cute.Tensor) -> list[Float32]:
    """Writes P and returns this thread's sums of it. A word has the thread's four keys among 16, in two pairs."""
    for r in range(2):
        row_of(scores, r).store(exp2(row_of(scores, r).load() * scale - (offsets[r] - P_EXPONENT)))
    pair = "cvt.rn.satfinite.e4m3x2.f32"
    ptx = f"{{ .reg .b16 a, b; {pair} a, {{$r1}}, {{$r0}}; {pair} b, {{$r3}}, {{$r2}}; mov.b32 {{$w0}}, {{a, b}}; }}"
    for i in range(cute.size(p)):
        four = [scores[8 * (i // 2) + 2 * (i % 2) + j] for j in (0, 1, 4, 5)]
        p[i] = cute.arch.inline_ptx(ptx, write_only_types=[Uint32], read_only_args=four, has_side_effects=False)
    return [row_of(scores, r).load().reduce(cute.ReductionOp.ADD, -0.0, 0) for r in range(2)]


def add_pv(o: cute.Tensor, shrink: list[Float32], p: cute.Tensor, v: cute.Tensor) -> None:
    """o = shrink o + p v, added in fp32. Two products of 64 columns take turns: one is added while the other runs."""
    parts, products = column_parts(o, 64), [accumulator(64), accumulator(64)]

    def start(i: int, add: Boolean) -> None:
        start_fp8_gemm(products[i % 2], p, rows_from(v, parts[i][0]), 64, add)

    start(0, Boolean(False))
    start(1, Boolean(False))
    for i, (_, part) in enumerate(parts):
        warpgroup.wait_group(int(i + 1 < len(parts)))
        product = cute.make_tensor(products[i % 2].iterator, part.shape)
        for r in range(2):
            row_of(part, r).store(row_of(part, r).load() * shrink[r] + row_of(product, r).load())
        pin(part)
        if i + 2 < len(parts):
            start(i + 2, never())


def never() -> Boolean:
    """False, unknown to ptxas. It would give a product that adds to nothing new registers, of which there are none."""
    return cute.arch.grid_dim()[1] > 1


@cute.jit
def transpose_slot(landed: Landing, use: Uint32, tiles: cute.Tensor, warp: Int32) -> None:
    """Four warps turn each square of a V tile where it lies, and leave its keys in the order of P's words.

    A square is 8 x 8 blocks of 16 keys by 16 columns. Half of a warp takes block (i, i ^ d), and the other its mirror
    image. The two columns of a pair go to alternating matrices, so that a store meets every bank once.
    """
    tile, lane = tiles[None, None, landed.slot(use)], cute.arch.lane_idx()
    half, row = lane >> 4, 2 * (lane & 7) + ((lane >> 3 ^ lane >> 2) & 1)
    squares = [tile.iterator.toint() + first for first in range(0, 2 * cute.size(tile), SQUARE_BYTES)]
    orders = [order ^ 0x1111 * half for order in (0x6420, 0x7531)]
    landed.wait_full(use)
    for d in cutlass.range(8, unroll=1):
        apart = cutlass.max(d, 1)  # the diagonal's blocks go in pairs too
        i = (warp + (warp & -(apart & -apart))) ^ half * apart
        source = 2048 * i + 128 * (lane & 15) + 16 * ((i ^ d ^ lane) & 7)
        target = 2048 * (i ^ d) + 128 * row + 16 * ((i ^ row) & 7)
        move_blocks(squares, source, target, orders)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
    warp_arrive(landed.ring.full(use))


def move_blocks(squares: list[Int32], source: Int32, target: Int32, orders: list[Int32]) -> None:
    ptx = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
    for start, words in [(start, load_matrices(start + source, 4, transposed=True)) for start in squares]:
        moved = [Uint32(cute.arch.prmt(words[i], words[i + 1], order)) for i in (0, 2) for order in orders]
        cute.arch.inline_ptx(ptx, read_only_args=[start + target, *moved])
