"""FP8 tensors. The loaders move them as 16-bit ones of half the width, and a tile is then widened where it lies."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from .channel import Landing, warp_arrive
from .jobs import divide
from .tma import tile_layout


def as_pairs(tensor: cute.Tensor) -> cute.Tensor:
    """An FP8 tensor as the loaders see it."""
    return cute.recast_tensor(tensor, cutlass.Float16)


def front_half(tiles: cute.Tensor) -> cute.Tensor:
    """The part of each slot of a ring in which its tile lands as FP8."""
    rows, columns = cute.size(tiles, mode=[0]), cute.size(tiles, mode=[1])
    landed = tile_layout(rows, cute.round_up(columns // 2, 64)).outer
    return cute.make_tensor(tiles.iterator, cute.append(landed, cute.get(tiles.layout, mode=[2])))


def widen_slot(
    landed: Landing, use: Uint32, tiles: cute.Tensor, stored: type, warp: Int32, warps: int, ahead: int
) -> None:
    landed.wait_full(use)
    widen_tile(tiles[None, None, landed.slot(use)], stored, warp, warps, ahead)
    warp_arrive(landed.ring.full(use))


def pass_slot(landed: Landing, use: Uint32) -> None:
    """One whose tile is read as it has landed."""
    landed.wait_full(use)
    warp_arrive(landed.ring.full(use))


def widen_tile(tile: cute.Tensor, stored: type, warp: Int32, warps: int, ahead: int) -> None:
    """One warp's share, which is eight rows at a time. Every FP8 value is exact in either 16-bit type.

    A block of 64 columns comes from half of an earlier one, so they go from the last to the first. The reads run
    `ahead` of the writes. A quarter of a warp takes the same columns of eight rows, which the swizzle spreads over all
    banks.
    """
    rows, lane = cute.size(tile, mode=[0]), cute.arch.lane_idx()
    row, quarter = lane & 7, lane >> 3
    start = tile.iterator.toint() + 128 * (8 * warp + row)
    sources = [(start + 16 * (quarter ^ row)) ^ 64 * half for half in range(2)]
    targets = [(start + 16 * (2 * quarter ^ row)) ^ 16 * half for half in range(2)]
    blocks = range(cute.size(tile, mode=[1]) // 64)
    pieces = [(first, block) for first in range(0, rows, 8 * warps) for block in reversed(blocks)]
    read: list[cute.TensorSSA] = []
    for done, (first, block) in enumerate(pieces):
        for its_first, its_block in pieces[len(read) : done + ahead]:
            read.append(
                smem_vector(Uint32, sources[its_block % 2] + 128 * (rows * (its_block // 2) + its_first), 4).load()
            )
        cute.arch.sync_warp()
        for half in range(2):
            words = cute.make_rmem_tensor(4, Uint32)
            for i in range(2):
                words[2 * i], words[2 * i + 1] = widened(read[done][2 * half + i], stored, tile.element_type)
            smem_vector(Uint32, targets[half] + 128 * (rows * block + first), 4).store(words.load())
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()


def smem_vector(dtype: type, address: Int32, words: int) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=4 * words), words)


def load_matrices(address: Int32, count: int, transposed: bool) -> tuple[Uint32, ...]:
    """A word of each 8 keys by 16 columns: four columns of one key, or if `transposed`, two columns of two."""
    words = ", ".join(f"{{$w{i}}}" for i in range(count))
    ptx = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{words}}}, [{{$r0}}];"
    return cute.arch.inline_ptx(ptx, write_only_types=[Uint32] * count, read_only_args=[address])


def widened(word: Uint32, stored: type, dtype: type) -> tuple[Uint32, Uint32]:
    """Four FP8 values as two pairs. Hopper converts them only to fp16, from which bf16 is the top half of an fp32."""
    kind = "e4m3" if stored is cutlass.Float8E4M3FN else "e5m2"
    lines = ["{ .reg .b16 a, b; .reg .b32 x, y; mov.b32 {a, b}, {$r0};"]
    lines.append(f"cvt.rn.f16x2.{kind}x2 {{$w0}}, a; cvt.rn.f16x2.{kind}x2 {{$w1}}, b;")
    for pair in ("{$w0}", "{$w1}") if dtype is cutlass.BFloat16 else ():
        lines.append(f"mov.b32 {{a, b}}, {pair}; cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 {pair}, x, y, 0x7632;")
    ptx = " ".join([*lines, "}"])
    return cute.arch.inline_ptx(ptx, write_only_types=[Uint32, Uint32], read_only_args=[word], has_side_effects=False)


@cute.jit
def scale_at(scales: cute.Tensor, head: Int32) -> Float32:
    """There is one for each head or one for all. A null address stands for 1."""
    scale = Float32(1.0)
    if scales.iterator.toint() != 0:
        scale = scales[cutlass.min(head, scales.shape[0] - 1)]
    return scale


def scale_for_query(scales: cute.Tensor, head: Int32, heads: Int32) -> Float32:
    """That of the KV head which one of the query `heads` attends."""
    return scale_at(scales, divide(head * scales.shape[0], heads)[0])
