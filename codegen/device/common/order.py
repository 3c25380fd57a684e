"""The order in which persistent workers (CTAs, or clusters of them) take Q tiles.

A worker's place in an order is a cursor: `start`, then `after` for as long as `has`. That shares nothing at run time,
and needs no workspace. A worker that draws its jobs takes instead the `tiles_from` the `start` of each.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32


class EvenOrder(NamedTuple):
    """Tiles of equal cost, dealt out in turn. Workers that run together share a head, and so its K and V in L2."""

    workers: Int32
    jobs: Int32
    q_tiles: cute.FastDivmodDivisorV2

    def start(self, worker: Int32) -> Int32:
        return worker

    def has(self, cursor: Int32) -> Boolean:
        return cursor < self.jobs

    def after(self, cursor: Int32) -> Int32:
        return cursor + self.workers

    def tiles_from(self, cursor: Int32) -> Int32:
        return Int32(1)

    def locate(self, cursor: Int32) -> tuple[Int32, Int32]:
        """The head, counted through the batch, and the Q tile in it."""
        return divmod(cursor, self.q_tiles)


def even_order(q_tiles: Int32, heads: Int32, max_workers: Int32) -> EvenOrder:
    tiles = q_tiles * heads
    return EvenOrder(cutlass.min(tiles, max_workers), tiles, cute.FastDivmodDivisorV2(q_tiles))


class FoldedOrder(NamedTuple):
    """Tiles whose cost rises along a head, as under a causal mask.

    Most heads are folded: a long tile and a short one make one job, so that all jobs cost the same and a head is done
    with while it is in L2. The tiles of the last few heads are jobs of their own, longest first, and fill the gaps that
    whole jobs would leave. Jobs are dealt back and forth. A cursor is twice its job, plus one for a job's second tile.
    """

    workers: Int32
    jobs: Int32
    folded_jobs: Int32
    folded_heads: Int32
    q_tiles: Int32
    per_round: cute.FastDivmodDivisorV2
    per_head: cute.FastDivmodDivisorV2
    last_heads: cute.FastDivmodDivisorV2

    def start(self, worker: Int32) -> Int32:
        return 2 * worker

    def has(self, cursor: Int32) -> Boolean:
        return (cursor >> 1) < self.jobs

    def after(self, cursor: Int32) -> Int32:
        job = cursor >> 1
        turns, _ = divmod(job, self.per_round)
        next_job = 2 * (turns + 1) * self.workers - 1 - job
        return choose(self.tiles_from(cursor) > 1, cursor + 1, 2 * next_job)

    def tiles_from(self, cursor: Int32) -> Int32:
        """What is left of its job."""
        _, short_tile = self.locate(cursor | 1)
        return 1 + Int32(((cursor & 1) == 0) & ((cursor >> 1) < self.folded_jobs) & (short_tile >= 0))

    def locate(self, cursor: Int32) -> tuple[Int32, Int32]:
        """The head, counted through the batch, and the Q tile in it. Of an odd number, the longest has no partner."""
        job = cursor >> 1
        folded = job < self.folded_jobs
        head, rank = divmod(job, self.per_head)
        last_rank, last_head = divmod(cutlass.max(job - self.folded_jobs, 0), self.last_heads)
        long_tile = self.q_tiles - 1 - choose(folded, rank, last_rank)
        q_tile = choose((cursor & 1) == 0, long_tile, rank - (self.q_tiles & 1))
        return choose(folded, head, self.folded_heads + last_head), q_tile


def folded_order(q_tiles: Int32, heads: Int32, max_workers: Int32) -> FoldedOrder:
    # Two rounds of single tiles. cute.ceil_div crashes the DSL on this when the shapes are static.
    last_heads = cutlass.min(heads, cute.math.floordiv(Int32(2 * max_workers + q_tiles - 1), Int32(q_tiles)))
    per_head = (q_tiles + 1) >> 1
    folded_jobs = (heads - last_heads) * per_head
    jobs = folded_jobs + last_heads * q_tiles
    workers = cutlass.min(jobs, max_workers)
    divisors = map(cute.FastDivmodDivisorV2, (workers, per_head, last_heads))
    return FoldedOrder(workers, jobs, folded_jobs, heads - last_heads, q_tiles, *divisors)


def choose(condition: Boolean, if_true: Int32, if_false: Int32) -> Int32:
    return Int32(cutlass.select_(condition, if_true, if_false))


def clamp(value: Int32, low: Int32, high: Int32) -> Int32:
    return cutlass.min(cutlass.max(value, low), high)
