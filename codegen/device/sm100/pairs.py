"""Two CTAs on one MMA (cta_group::2). The leader, of rank 0, issues it for both."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import tcgen05

from ..common.channel import Channel


def pair_rank() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster())


def sync_pair() -> None:
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def commit_to_pair(barrier: cute.Pointer, ranks: int = 0b11) -> None:
    """One arrival in each CTA that has a bit in `ranks`, once every MMA issued so far has finished."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier, cutlass.Int16(ranks), tcgen05.CtaGroup.TWO)


def arrive_at_leader(barrier: cute.Pointer) -> None:
    cute.arch.mbarrier_arrive(barrier, 0)


@cute.jit
def tell_leader(channel: Channel, first: Uint32, end: Uint32, gathered: cutlass.Constexpr[bool] = False) -> Uint32:
    """That this CTA's share of each use has come, by TMA or, if it may be `gathered`, by cp.async. Returns `end`."""
    for use in cutlass.range(Int32(first), Int32(end), unroll=1):
        channel.wait_full(use)
        if cutlass.const_expr(gathered):
            cute.arch.fence_view_async_shared()
        with cute.arch.elect_one():
            arrive_at_leader(channel.full(use))
    return Uint32(end)
