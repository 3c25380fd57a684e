"""Ragged batches: lengths that live on the GPU, and orders of tiles that follow them.

An order reads a table that a small kernel has written. It lists the sequences, those with most keys first: the jobs
that one head has in all earlier ones, then twice the sequence's number plus the parity of its Q tiles. A last row has
the total. Jobs are dealt back and forth, which with falling costs leaves the workers nearly level.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from .order import choose


def read_length(lengths: cute.Tensor, index: Int32, most: Int32) -> Int32:
    """A number from the caller, which may be wrong, as one that is safe to address by."""
    return cutlass.max(cutlass.min(lengths[index], most), 0)


def read_span(cu_seqlens: cute.Tensor, index: Int32, total: Int32) -> tuple[Int32, Int32]:
    """The start and length of a sequence."""
    start = read_length(cu_seqlens, index, total)
    return start, cutlass.max(read_length(cu_seqlens, index + 1, total) - start, 0)


class JobTable(NamedTuple):
    table: cute.Tensor
    heads: cute.FastDivmodDivisorV2
    workers: cute.FastDivmodDivisorV2

    def has(self, job: Int32) -> Boolean:
        return job < cute.arch.make_warp_uniform(self.table[self.table.shape[0] - 1, 0]) * self.heads.divisor

    def after(self, job: Int32) -> Int32:
        turns, _ = divmod(job, self.workers)
        return 2 * (turns + 1) * self.workers.divisor - 1 - job

    @cute.jit
    def find(self, job: Int32) -> tuple[Int32, Int32, Int32, Int32, Int32]:
        """A job's sequence and head, its rank among the head's jobs, their count, and the parity of the Q tiles."""
        wanted, _ = divmod(job, self.heads)
        low, high = Int32(0), Int32(self.table.shape[0] - 1)
        while high - low > 1:
            middle = (low + high) >> 1
            beyond = cute.arch.make_warp_uniform(self.table[middle, 0]) > wanted
            low, high = choose(beyond, low, middle), choose(beyond, middle, high)
        before, code = self.table[low, 0], self.table[low, 1]
        count, within = self.table[low + 1, 0] - before, job - before * self.heads.divisor
        head = Int32(cutlass.Uint32(within) // cutlass.Uint32(count))
        return tuple(map(cute.arch.make_warp_uniform, (code >> 1, head, within - head * count, count, code & 1)))


def job_table(table: cute.Tensor, heads: Int32, workers: Int32) -> JobTable:
    return JobTable(table, cute.FastDivmodDivisorV2(heads), cute.FastDivmodDivisorV2(workers))


class RaggedOrder(NamedTuple):
    """A job is a tile."""

    workers: Int32
    jobs: JobTable

    def jobs_in(self, q_tiles: Int32) -> Int32:
        return q_tiles

    def start(self, worker: Int32) -> Int32:
        return worker

    def has(self, cursor: Int32) -> Boolean:
        return self.jobs.has(cursor)

    def after(self, cursor: Int32) -> Int32:
        return self.jobs.after(cursor)

    def locate(self, cursor: Int32) -> tuple[Int32, Int32, Int32]:
        """The sequence, the head, and the Q tile in it."""
        sequence, head, q_tile, _, _ = self.jobs.find(cursor)
        return sequence, head, q_tile


class RaggedFoldedOrder(NamedTuple):
    """A job is a long tile and a short one, so that under a causal mask the jobs of a sequence cost the same.

    A cursor is twice its job, plus one for the short tile. Of an odd number of tiles, the longest has no partner.
    """

    workers: Int32
    jobs: JobTable

    def jobs_in(self, q_tiles: Int32) -> Int32:
        return (q_tiles + 1) >> 1

    def start(self, worker: Int32) -> Int32:
        return 2 * worker

    def has(self, cursor: Int32) -> Boolean:
        return self.jobs.has(cursor >> 1)

    def after(self, cursor: Int32) -> Int32:
        _, _, rank, _, odd = self.jobs.find(cursor >> 1)
        return choose(((cursor & 1) == 0) & (rank >= odd), cursor + 1, 2 * self.jobs.after(cursor >> 1))

    def locate(self, cursor: Int32) -> tuple[Int32, Int32, Int32]:
        """The sequence, the head, and the Q tile in it."""
        sequence, head, rank, count, odd = self.jobs.find(cursor >> 1)
        return sequence, head, choose((cursor & 1) == 0, 2 * count - 1 - rank, rank) - odd
