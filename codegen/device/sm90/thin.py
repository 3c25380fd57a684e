"""Products of 16 rows with FP8 tiles, by one warp's MMAs. Their operands are registers, where FP8 is widened."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.channel import Channel, warp_arrive
from ..common.fp8 import load_matrices, smem_vector, widened
from .softmax import quad_lane
from .wgmma import ptx_type

# A module defines these two itself, so they are never copied.
PARTS = 1
STORED_DTYPE = cutlass.Float8E4M3FN


def warp_row(r: int) -> Int32:
    """One of this thread's two rows among its warp's 16."""
    return (cute.arch.lane_idx() >> 2) + 8 * r


class Share(NamedTuple):
    """A warp's keys of each tile, and its pieces of 16 columns, which are dealt in turn to the parts."""

    first_key: Int32
    part: Int32

    def column(self, piece: int) -> Int32:
        return 16 * (PARTS * piece + self.part)

    def read_q(self, tile: cute.Tensor, q: cute.Tensor) -> None:
        """A thread has four adjacent columns of each piece, as it will of K. Their order does not change a product."""
        words = cute.recast_tensor(q, Uint32)
        for piece in range(q.shape[1]):
            for r in range(2):
                four = smem_vector(Uint32, byte_at(tile, warp_row(r), 2 * self.column(piece) + 8 * quad_lane()), 2)
                words[r, piece], words[2 + r, piece] = four[0], four[1]

    def widen_q(self, tile: cute.Tensor, q: cute.Tensor) -> None:
        """A thread has four adjacent columns of each piece, as it will of K."""
        words = cute.recast_tensor(q, Uint32)
        for piece in range(q.shape[1]):
            for r in range(2):
                four = smem_vector(Uint32, byte_at(tile, warp_row(r), self.column(piece) + 4 * quad_lane()), 1)
                words[r, piece], words[2 + r, piece] = widened(four[0], STORED_DTYPE, q.element_type)

    def matrices(self, tile: cute.Tensor, piece: int, count: int, transposed: bool) -> tuple[Uint32, ...]:
        key = self.first_key + (cute.arch.lane_idx() & (8 * count - 1))
        return load_matrices(byte_at(tile, key, self.column(piece)), count, transposed)

    def multiply_k(self, s: cute.Tensor, q: cute.Tensor, tile: cute.Tensor) -> None:
        """s = q k', over this part's columns."""
        s.fill(0.0)
        for piece in range(q.shape[1]):
            for i, word in enumerate(self.matrices(tile, piece, cute.size(s) // 4, transposed=False)):
                warp_mma(s, i, q[None, piece], widened(word, STORED_DTYPE, q.element_type))

    def multiply_v(self, o: cute.Tensor, p: cute.Tensor, tile: cute.Tensor) -> None:
        """o += p v. A piece's even columns make one MMA, and its odd ones the next."""
        for piece in range(cute.size(o) // 8):
            words = self.matrices(tile, piece, 2 * p.shape[1], transposed=True)
            pairs = [widened(Uint32(cute.arch.prmt(word, 0, 0x3120)), STORED_DTYPE, p.element_type) for word in words]
            for step in range(p.shape[1]):
                for odd in range(2):
                    warp_mma(o, 2 * piece + odd, p[None, step], (pairs[2 * step][odd], pairs[2 * step + 1][odd]))


def done_reading(channel: Channel, use: Uint32) -> None:
    """Without the fence the arrival can pass this warp's reads, and TMA then overwrites what they have yet to read."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
    warp_arrive(channel.empty(use))


def byte_at(tile: cute.Tensor, row: Int32, byte: Int32) -> Int32:
    """Its address, under the swizzle."""
    return tile.iterator.toint() + 128 * (cute.size(tile, mode=[0]) * (byte >> 7) + row) + (byte & 127 ^ 16 * (row & 7))


def warp_mma(c: cute.Tensor, block: int, a: cute.Tensor, b: tuple[Uint32, Uint32]) -> None:
    """Adds a product of 16 by 16 by 8 to one `block` of 8 columns of an accumulator."""
    kind, a_words = ptx_type(a.element_type), cute.recast_tensor(a, Uint32)
    operands = (
        "{{$w0}, {$w1}, {$w2}, {$w3}}, {{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, {{$r6}, {$r7}, {$r8}, {$r9}}"
    )
    sums = cute.arch.inline_ptx(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};",
        write_only_types=[Float32] * 4,
        read_only_args=[*(a_words[i] for i in range(4)), *b, *(c[4 * block + i] for i in range(4))],
    )
    for i in range(4):
        c[4 * block + i] = sums[i]
