"""Producer and consumer rings on mbarriers."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Uint32


class Channel(NamedTuple):
    """A ring of slots, each with a barrier that says full and one that says empty. Each end counts its uses from 0."""

    barriers: cute.Tensor  # (stage, full or empty)

    def init(self, full_arrivals: int, empty_arrivals: int) -> None:
        for stage in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self.full(stage), full_arrivals)
            cute.arch.mbarrier_init(self.empty(stage), empty_arrivals)

    def slot(self, use: Uint32) -> Uint32:
        return Uint32(use) % self.barriers.shape[0]

    def phase(self, use: Uint32) -> Uint32:
        return (Uint32(use) // self.barriers.shape[0]) & 1

    def full(self, use: Uint32) -> cute.Pointer:
        return self.barriers[self.slot(use), None].iterator

    def empty(self, use: Uint32) -> cute.Pointer:
        return self.full(use) + self.barriers.shape[0]

    def wait_full(self, use: Uint32) -> None:
        cute.arch.mbarrier_wait(self.full(use), self.phase(use))

    def wait_empty(self, use: Uint32) -> None:
        cute.arch.mbarrier_wait(self.empty(use), self.phase(use) ^ 1)


class Landing(Channel):
    """Stands before a ring of tiles that must be widened. Its slots are that ring's, and are empty when those are."""

    ring: Channel

    def init(self, full_arrivals: int) -> None:  # type: ignore[override]
        for stage in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self.full(stage), full_arrivals)

    def empty(self, use: Uint32) -> cute.Pointer:
        return self.ring.empty(use)


def landing_at(offset: int, ring: Channel) -> Landing:
    return Landing(channel_at(offset, ring.barriers.shape[0]).barriers, ring)  # type: ignore[call-arg]


def channel_at(offset: int, stages: int) -> Channel:
    barriers = cute.recast_ptr(smem_at(offset), dtype=cutlass.Int64)
    return Channel(cute.make_tensor(barriers, cute.make_layout((stages, 2))))


def smem_at(offset: int) -> cute.Pointer:
    return cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024) + offset


def warp_arrive(barrier: cute.Pointer) -> None:
    """One arrival for the whole warp."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


@cute.jit
def warp_arrive_in_cluster(barrier: cute.Pointer, ctas: cutlass.Constexpr[int]) -> None:
    """One arrival for the whole warp at this barrier of every CTA in the cluster."""
    lane = cute.arch.lane_idx()
    if lane < ctas:
        cute.arch.mbarrier_arrive(barrier, lane)
