"""Lists of the tiles in which a pattern shows anything.

A list is a row of words: its length, and then an entry for each tile, in rising order. A Q tile's list names KV tiles.
For the backward each key tile also has a list of its visitors, which names Q tiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..common.hiding import bits_below
from ..common.jobs import smem_words
from ..common.order import choose
from .bounds import Bounds, Verdict

# An entry's lowest bits say what its tile needs, two for each block of the Q tile's rows. The rest is its number.
NEEDS_WHERE = 1
NEEDS_TENSOR = 2
# These are found on the way, and are in no entry.
IS_SEEN = 4
IS_UNSURE = 8
LIST_THREADS = 256


class Area(NamedTuple):
    """A block of a Q tile's rows."""

    seq: Any
    batch: Int32
    heads: Bounds
    tokens: Bounds


def list_number(lists: cute.Tensor, head: Int32, before: Int32, tiles: Int32, tile: Int32) -> Int32:
    """Of one of a sequence's `tiles`. Heads and sequences that have the same pattern share their lists."""
    heads, length, _ = map(Int32, lists.shape)
    return cutlass.min(head, heads - 1) * length + cutlass.min(before, length - tiles) + tile


def list_at(lists: cute.Tensor, number: Int32) -> cute.Tensor:
    return cute.make_tensor(lists.iterator + Int64(number) * lists.shape[2], lists.shape[2])


def list_word(lists: cute.Tensor, number: Int32, index: Int32) -> Int32:
    """A whole warp calls it. Index -1 is the length."""
    return cute.arch.make_warp_uniform(list_at(lists, number)[index + 1])


def findings_of(verdict: Verdict) -> Int32:
    return choose(verdict.surely, IS_SEEN, choose(verdict.possibly, IS_SEEN | IS_UNSURE | NEEDS_WHERE, 0))


def both_findings(x: Int32, y: Int32) -> Int32:
    return choose(x & y & IS_SEEN != 0, x | y, 0)


def from_lane(values: tuple, lane: Int32) -> tuple:
    """A Query or a Key, as another lane has it."""
    return type(values)(*(cute.arch.shuffle_sync(value, lane) for value in values))


@cute.jit
def try_pairs(sees: cutlass.Constexpr[Callable], queries: list, keys: list, found: Int32) -> Int32:
    """Adds to `found` what the lanes' queries make of all their keys. Most tiles prove mixed in the first round."""
    turn = Int32(0)
    while (turn < 32) & (found != IS_SEEN | NEEDS_WHERE):
        theirs = [from_lane(key, cute.arch.lane_idx() ^ (turn + i)) for key in keys for i in range(4)]
        seen = sum(Int32(sees(query, key)) for key in theirs for query in queries)
        found |= choose(cute.arch.vote_any_sync(seen > 0), IS_SEEN, 0)
        found |= choose(cute.arch.vote_any_sync(seen < len(theirs) * len(queries)), NEEDS_WHERE, 0)
        turn += 4
    return found


def own_candidate(lane: Int32) -> Int32:
    """Which of a round's a lane has. Neighbours go to different warps, as the tiles that take work lie together."""
    return 8 * lane + cute.arch.warp_idx()


@cute.jit
def settle(pattern: Any, area: Area, first: Int32, found: Int32) -> Int32:
    """The warp tries, pair by pair, each of its tiles of which the bounds leave it unsure."""
    unsure = Int32(cute.arch.vote_ballot_sync(found & IS_UNSURE != 0))
    while unsure != 0:
        lane = Int32(cute.arch.popc(~unsure & (unsure - 1)))
        tried = pattern.try_tile(area, first + own_candidate(lane))
        found = choose(cute.arch.lane_idx() == lane, tried | (found & NEEDS_TENSOR), found)
        unsure &= unsure - 1
    return found


@cute.jit
def append_entries(target: cute.Tensor, length: Int32, entry: Int32, wanted: Boolean) -> Int32:
    """A CTA adds a round of candidates to a list, in their order. Returns the new length."""
    board, warp, lane = smem_words(Uint32, 0, 8, 1), cute.arch.warp_idx(), cute.arch.lane_idx()
    cute.arch.sync_threads()
    board[warp] = Uint32(cute.arch.vote_ballot_sync(wanted))
    cute.arch.sync_threads()
    before = sum(Int32(cute.arch.popc(board[i] & bits_below(lane + Int32(i < warp)))) for i in range(8))
    if wanted:
        target[1 + length + before] = entry
    return length + sum(Int32(cute.arch.popc(board[i])) for i in range(8))


@cute.jit
def write_list(pattern: Any, blocks: list[Area], first: Int32, count: Int32, target: cute.Tensor) -> None:
    """A CTA lists those of the band's `count` tiles in which anything is seen: the last, if there is none."""
    length, last, bits = Int32(0), first + count - 1, 2 * len(blocks)
    for start in cutlass.range(first, last + 1, LIST_THREADS, unroll=1):
        tile = start + own_candidate(cute.arch.lane_idx())
        entry, is_seen = tile << bits, Boolean(False)
        judged = [choose(tile <= last, pattern.judge(area, cutlass.min(tile, last)), 0) for area in blocks]
        for i in cutlass.range_constexpr(len(blocks)):
            found = pattern.settled(blocks[i], start, judged[i])
            entry |= choose(found & IS_SEEN != 0, found & 3, NEEDS_WHERE | NEEDS_TENSOR) << 2 * i
            is_seen |= found & IS_SEEN != 0
        length = append_entries(target, length, entry, is_seen)
    if cute.arch.thread_idx()[0] == 0:
        target[0] = cutlass.max(length, cutlass.min(count, 1))
        if length == 0:
            target[1] = ((last + 1) << bits) - 1


class Visit(NamedTuple):
    """An entry of a key tile's list. Its two lowest bits are as in any other."""

    word: Int32

    def q_tile(self) -> Int32:
        return (self.word >> 17) & 0x7FFF

    def turn(self) -> Int32:
        """The key tile's place in the Q tile's own list."""
        return (self.word >> 3) & 0x3FFF

    def closes(self) -> Boolean:
        """Whether that place is the last."""
        return self.word & 4 != 0


@cute.jit
def count_below(entries: cute.Tensor, shift: cutlass.Constexpr[int], tile: Int32) -> Int32:
    """How many entries of a list name an earlier tile."""
    low, high = Int32(0), entries[0]
    while low < high:
        middle = (low + high) >> 1
        earlier = Int32(Uint32(entries[1 + middle]) >> shift) < tile
        low, high = choose(earlier, middle + 1, low), choose(earlier, high, middle)
    return low


@cute.jit
def write_visitors(
    lists: cute.Tensor, first_list: Int32, k_tile: Int32, first: Int32, count: Int32, target: cute.Tensor
) -> Int32:
    """A CTA lists those of `count` Q tiles that name the key tile. Returns the longest list that this thread met."""
    length, longest, last = Int32(0), Int32(0), first + count - 1
    for start in cutlass.range(first, last + 1, LIST_THREADS, unroll=1):
        q_tile = start + own_candidate(cute.arch.lane_idx())
        theirs = list_at(lists, first_list + cutlass.min(q_tile, last))
        turn, turns = count_below(theirs, 2, k_tile), theirs[0]
        entry = theirs[cutlass.min(1 + turn, turns)]
        visit = q_tile << 17 | turn << 3 | choose(turn == turns - 1, 4, 0) | entry & 3
        length = append_entries(target, length, visit, (q_tile <= last) & (turn < turns) & (entry >> 2 == k_tile))
        longest = cutlass.max(longest, turns)
    target[0] = length
    return longest
