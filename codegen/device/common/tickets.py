"""Jobs dealt as workers come free. Each draws the next from a counter, which a small kernel has set to 0."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from .channel import Channel
from .jobs import divide

RUN_STEPS = 8  # shorter jobs are drawn several at a time, as a draw takes longer than they do
LEAD_STEPS = 3  # the next job is drawn when so many are left to load: in time, but not while another could start it


class Tickets(NamedTuple):
    counter: cute.Pointer
    jobs: Int32
    workers: Int32

    @cute.jit
    def draw(self, count: Int32, otherwise: Int32) -> Int32:
        """The first of `count` jobs. With a worker for each job the counter is not used. A whole warp calls it."""
        ticket = Int32(otherwise)
        if (self.jobs > self.workers) & (cute.arch.lane_idx() == 0):
            ticket = cute.arch.atomic_add(self.counter, Int32(count), sem="relaxed", scope="gpu")
        return cute.arch.make_warp_uniform(ticket)

    @cute.jit
    def draw_in_pair(self, count: Int32, otherwise: Int32, channel: Channel, use: Uint32, board: cute.Tensor) -> Int32:
        """The first CTA of a cluster draws, and tells the second."""
        ticket, word = Int32(0), board[None, channel.slot(use)]
        if cute.arch.block_idx_in_cluster() == 0:
            ticket = self.draw(count, otherwise)
            channel.wait_empty(use)
            with cute.arch.elect_one():
                cute.arch.store_async_dsmem(word.iterator, ticket, channel.full(use), 1)
        else:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(channel.full(use), 4)
            channel.wait_full(use)
            ticket = cute.arch.make_warp_uniform(word[0])
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(channel.empty(use), 0)
        return ticket

    def run_length(self, drawn: Int32, steps: Int32) -> Int32:
        """How many to draw next, if none is longer than `steps`. Runs shorten towards the end."""
        share = divide(cutlass.max(self.jobs - drawn, 0), 3 * self.workers)[0]
        return cutlass.max(cutlass.min(divide(RUN_STEPS, steps)[0], share), 1)
