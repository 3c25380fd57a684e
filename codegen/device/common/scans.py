"""Sums, scans and searches across a warp, and across the one CTA of a small kernel."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .jobs import smem_words
from .order import choose

BUCKETS = 128  # of a sort by cost: eight for each power of two
BOARD_WORDS = 4 * 32  # where the warps of a CTA leave their parts
SORT_SMEM_BYTES = 4 * (BOARD_WORDS + BUCKETS + 2)


def warp_scan(value: Int32, merge: Callable[[Int32, Int32], Int32]) -> Int32:
    """This lane's value, merged with those of all lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync(value, cute.arch.lane_idx() - distance)
        value = choose(cute.arch.lane_idx() >= distance, merge(value, earlier), value)
    return value


@cute.jit
def last_up_to(column: cute.Tensor, value: Int32) -> Int32:
    """The last sequence whose entry is at most `value`. A warp searches 32 ways at a time."""
    low, count = Int32(0), Int32(cute.size(column) - 1)
    while count > 1:
        step = (count + 31) >> 5
        probe = cute.arch.lane_idx() * step
        passed = cute.arch.vote_ballot_sync((probe < count) & (column[low + cutlass.min(probe, count - 1)] <= value))
        skipped = (Int32(cute.arch.popc(passed)) - 1) * step
        low, count = low + skipped, cutlass.min(step, count - skipped)
    return low


def across_lanes(value: Any, merge: Callable[[Any, Any], Any], first: int = 1, end: int = 32) -> Any:
    """Merges the lanes that differ only in their bits from `first` up to `end`, always in the same order."""
    while first < end:
        value, first = merge(value, cute.arch.shuffle_sync_bfly(value, first)), 2 * first
    return value


def cta_totals(sums: list[Float32], peak: Float32, groups: int = 1) -> list[Float32]:
    """Up to three sums and a maximum, none negative. Warps go round the `groups`, and so do the lanes of the result."""
    board, lane = smem_words(Float32, 0, 32, 4), cute.arch.lane_idx()
    merges = [*[Float32.__add__] * len(sums), cute.arch.fmax]
    for i, value in enumerate([*sums, peak]):
        board[cute.arch.warp_idx(), i] = across_lanes(value, merges[i])
    cute.arch.sync_threads()
    parts = [Float32(cutlass.select_(32 * lane < cta_threads(), board[lane, i], 0.0)) for i in range(len(merges))]
    cute.arch.sync_threads()
    return [across_lanes(part, merges[i], first=groups) for i, part in enumerate(parts)]


def cta_threads() -> Int32:
    return cute.arch.block_dim()[0]


@cute.jit
def sum_before(counts: cute.Tensor) -> None:
    """Replaces each count by the sum of those before it. The last is a place for the total."""
    board, lane, last = smem_words(Int32, 0, 32, 1), cute.arch.lane_idx(), cute.size(counts) - 1
    total = Int32(0)
    for first in cutlass.range(0, last + 1, cta_threads(), unroll=1):
        cute.arch.sync_threads()
        index = first + cute.arch.thread_idx()[0]
        own = choose(index < last, counts[cutlass.min(index, last)], 0)
        in_warp = warp_scan(own, Int32.__add__)
        board[cute.arch.warp_idx()] = cute.arch.shuffle_sync(in_warp, 31)
        cute.arch.sync_threads()
        part = choose(32 * lane < cta_threads(), board[lane], 0)
        before = cute.arch.warp_redux_sync(choose(lane < cute.arch.warp_idx(), part, 0), "add")
        if index <= last:
            counts[index] = total + before + in_warp - own
        total += cute.arch.warp_redux_sync(part, "add")


@cute.jit
def empty_buckets() -> cute.Tensor:
    """For a counting sort: `count_in` each item, `sum_before` the buckets, and `count_in` gives an item's place."""
    buckets = smem_words(Int32, 4 * BOARD_WORDS, BUCKETS + 1, 1)[None, 0]
    if cute.arch.thread_idx()[0] < BUCKETS:
        buckets[cute.arch.thread_idx()[0]] = 0
    cute.arch.sync_threads()
    return buckets


def count_in(buckets: cute.Tensor, cost: Int32) -> Int32:
    """The costliest come first."""
    eighths = (Float32(cost + 1).bitcast(Int32) >> 20) - 8 * 127
    return add_in_smem(buckets.iterator + cutlass.max(BUCKETS - 1 - eighths, 0), 1)


def add_in_smem(word: cute.Pointer, count: Int32) -> Int32:
    return Int32(cute.arch.atomic_add(word, Int32(count), sem="relaxed", scope="cta"))
