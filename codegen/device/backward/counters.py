"""Counters in global memory, through which CTAs draw their jobs and wait for each other. A whole warp calls each.

A job waits only for jobs with earlier tickets. Those are in the hands of CTAs that run, so a kernel needs no CTA to be
resident beside any other.
"""

import cutlass.cute as cute
from cutlass import Int32


@cute.jit
def draw_ticket(counter: cute.Pointer) -> Int32:
    ticket = Int32(0)
    if cute.arch.lane_idx() == 0:
        ticket = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
    return cute.arch.make_warp_uniform(ticket)


def read_count(counter: cute.Pointer) -> Int32:
    """What was written before the counter reached this value can now be read."""
    return cute.arch.load(counter, Int32, sem="acquire", scope="gpu")


@cute.jit
def await_count(counter: cute.Pointer, count: Int32) -> None:
    while read_count(counter) < count:
        cute.arch.nanosleep(sleep_time=64)
    cute.arch.sync_warp()


@cute.jit
def raise_count(counter: cute.Pointer, by: Int32) -> None:
    """Publishes all that this warp has written."""
    cute.arch.sync_warp()
    if cute.arch.lane_idx() == 0:
        cute.arch.red(counter, Int32(by), op="add", dtype="s32", sem="release", scope="gpu")


@cute.jit
def set_count(counter: cute.Pointer, count: Int32) -> None:
    """Publishes all that this warp has written."""
    cute.arch.sync_warp()
    if cute.arch.lane_idx() == 0:
        cute.arch.store(counter, Int32(count), sem="release", scope="gpu")
