"""How eight warps that attend the same rows pass each other what they have summed."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.channel import smem_at
from ..common.fp8 import smem_vector
from ..common.scale import exp2


class Trays(NamedTuple):
    """Each warp has eight places in SMEM, of four floats a lane. All sums are taken in a fixed order."""

    start: Int32
    statistics: cute.Tensor  # (maximum or sum, row, warp)

    def place(self, warp: Int32, index: Int32, lane: Int32) -> cute.Tensor:
        return smem_vector(Float32, self.start + 16 * (32 * (8 * warp + index) + lane), 4)

    def add_parts(self, scores: cute.Tensor, warp: Int32, parts: int, turn: Int32) -> None:
        """Gives each warp of a team the sum of their scores. Steps take turns at the halves of a tray."""
        lane, first = cute.arch.lane_idx(), warp - warp % parts
        fours = [cute.local_tile(scores, (4,), (i,)) for i in range(cute.size(scores) // 4)]
        for i, four in enumerate(fours):
            self.place(warp, 4 * turn + i, lane).store(four.load())
        cute.arch.barrier(barrier_id=2 + warp // parts, number_of_threads=32 * parts)
        for i, four in enumerate(fours):
            shares = [self.place(first + part, 4 * turn + i, lane).load() for part in range(parts)]
            four.store(sum(shares[1:], shares[0]))

    def lay_out(self, warp: Int32, out: cute.Tensor, maximum: Float32, total: Float32) -> None:
        """One of each thread's rows. Its even and odd columns of a piece make four adjacent ones."""
        lane = cute.arch.lane_idx()
        for piece in range(cute.size(out) // 4):
            four = cute.make_rmem_tensor(4, Float32)
            for i in range(4):
                four[i] = out[i // 2, 2 * piece + i % 2]
            self.place(warp, piece, lane).store(four.load())
        self.statistics[0, lane >> 2, warp], self.statistics[1, lane >> 2, warp] = maximum, total

    def weigh_teams(self, row: Int32, parts: int) -> tuple[list[Float32], Float32, Float32]:
        """The factor for each team's O, and the row's maximum and sum."""
        maxima, sums = ([self.statistics[i, row, warp] for warp in range(0, 8, parts)] for i in range(2))
        maximum = maxima[0]
        for each in maxima[1:]:
            maximum = cute.arch.fmax(maximum, each)
        weights = [exp2(each - maximum) for each in maxima]
        return weights, maximum, sum(weight * each for weight, each in zip(weights, sums, strict=True))

    def add_teams(self, row: Int32, part: int, parts: int, weights: list[Float32]) -> cute.TensorSSA:
        """Each quad takes one piece of the row."""
        piece, holder = cute.arch.lane_idx() >> 2, 4 * row + (cute.arch.lane_idx() & 3)
        shares = [self.place(parts * team + part, piece, holder).load() * each for team, each in enumerate(weights)]
        return sum(shares[1:], shares[0])


def trays_at(offset: int, statistics: int) -> Trays:
    floats = cute.recast_ptr(smem_at(statistics), dtype=Float32)
    return Trays(smem_at(offset).toint(), cute.make_tensor(floats, (2, 8, 8)))


def sync_attending() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=256)
