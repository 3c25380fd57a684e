"""The order of Q tiles under a pattern."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..common.jobs import interleave, parts_of
from ..common.order import choose
from ..common.scans import count_in, cta_threads, empty_buckets, sum_before
from .lists import list_at


@cute.jit
def rank_by_length(lists: cute.Tensor, first: Int32, count: Int32, ranks: cute.Pointer) -> None:
    """A CTA sorts `count` lists, the longest first."""
    thread, buckets = cute.arch.thread_idx()[0], empty_buckets()
    for tile in cutlass.range(thread, count, cta_threads(), unroll=1):
        count_in(buckets, list_at(lists, first + tile)[0])
    sum_before(buckets)
    cute.arch.sync_threads()
    for tile in cutlass.range(thread, count, cta_threads(), unroll=1):
        cute.make_tensor(ranks, count)[count_in(buckets, list_at(lists, first + tile)[0])] = tile


class RankedOrder(NamedTuple):
    """Tiles whose cost only their lists tell. Most go in turn, so that neighbours share their K and V in L2.

    Heads that share a bias go `abreast`, to share that too. The tiles of the last few heads go by rank, the longest
    first, to level the end.
    """

    workers: Int32
    jobs: Int32
    plain_heads: Int32
    q_tiles: Int32
    abreast: Int32
    last_heads: cute.FastDivmodDivisorV2
    per_round: cute.FastDivmodDivisorV2

    def start(self, worker: Int32) -> Int32:
        return worker

    def has(self, cursor: Int32) -> Boolean:
        return cursor < self.jobs

    def after(self, cursor: Int32) -> Int32:
        """Back and forth."""
        return 2 * (divmod(cursor, self.per_round)[0] + 1) * self.workers - 1 - cursor

    def tiles_from(self, cursor: Int32) -> Int32:
        return Int32(1)

    def locate(self, cursor: Int32) -> tuple[Int32, Int32]:
        """The head, counted through the batch, and the Q tile in it. For one of the last heads, that is a rank."""
        past = cursor - self.plain_heads * self.q_tiles
        head, back = interleave(cursor, cutlass.max(self.plain_heads, 1), self.q_tiles, self.abreast)
        rank, last_head = divmod(cutlass.max(past, 0), self.last_heads)
        return choose(past < 0, head, self.plain_heads + last_head), choose(past < 0, self.q_tiles - 1 - back, rank)


def ranked_order(q_tiles: Int32, heads: Int32, max_workers: Int32, abreast: Int32 = 1) -> RankedOrder:
    last_heads, jobs = cutlass.min(heads, parts_of(3 * max_workers, q_tiles)), q_tiles * heads
    workers = cutlass.min(jobs, max_workers)
    divisors = map(cute.FastDivmodDivisorV2, (last_heads, workers))
    return RankedOrder(workers, jobs, heads - last_heads, q_tiles, Int32(abreast), *divisors)
