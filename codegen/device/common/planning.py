"""Which sequences of a batch have their keys split among CTAs, and how often. Costs are counted in KV steps."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from .jobs import parts_of
from .order import choose, clamp
from .scans import across_lanes

# The table has a row for each sequence, those with the longest jobs first. These words precede its lengths.
JOBS_BEFORE = 0  # in the earlier rows. A last row has the total
MERGES_BEFORE = 1  # likewise, of the output rows that are put together from splits
BATCH = 2
TICKETS = 2  # in the last row: the counter of the jobs drawn
SPLITS = 3
PARTIAL = 4  # its first row among the partial results, or -1 if it is not split
LENGTHS = 5

CANDIDATES = 8  # ways to cut a batch. The one that would end first is taken
EVEN_CUTS = 6  # of those, which split all sequences alike
EVEN_ROUNDS = 4.0  # from so many rounds of the longest job on, a batch ends evenly with no splits
SPLIT_STEPS = 2  # the fewest in a split
MERGE_STEPS = 3.0  # what it costs that there is anything to merge
L2_SHARE = 16 << 20  # bytes of K and V that jobs may go through side by side


class Demand(NamedTuple):
    """What a sequence asks for, if it is not split."""

    tiles: Int32  # of all KV heads
    rows: Int32  # in them
    steps: Int32  # of the longest
    fill: Float32  # the mean of their steps, as a share of that

    def job_cost(self, splits: Int32, keys: int) -> Float32:
        """A row of partial results is written and read, in fp32, which takes about as long as one key and a half."""
        rows = Float32(choose(splits > 1, self.rows, 0)) * cute.arch.rcp_approx(Float32(cutlass.max(self.tiles, 1)))
        return Float32(parts_of(self.steps, splits) + 1) + rows * (1.5 / keys)


class Cut(NamedTuple):
    """The sequences from `first` on are split, in proportion to their steps."""

    first: Int32
    per_step: Float32

    def splits(self, batch: Int32, demand: Demand, workers: Int32) -> Int32:
        wanted = choose(batch >= self.first, Int32(Float32(demand.steps) * self.per_step + 1e-3), 1)
        return clamp(cutlass.min(wanted, demand.steps // SPLIT_STEPS), 1, workers)


def candidate_cut(n: Int32, worker_steps: Float32, longest: Float32, sequences: Float32) -> Cut:
    """The first give each worker about n jobs. The rest spread only a last, partial round, as one or two jobs each."""
    rounds, even = worker_steps * cute.arch.rcp_approx(longest), n < EVEN_CUTS
    in_whole_rounds = Int32(sequences * Float32(Int32(rounds)) * cute.arch.rcp_approx(rounds))
    first = choose(even, 0, cutlass.min(in_whole_rounds, Int32(sequences) - 1))
    jobs = Float32(choose(even, n, n - EVEN_CUTS + 1))
    return Cut(first, jobs * sequences * cute.arch.rcp_approx(worker_steps * (sequences - Float32(first))))


def end_time(total: Float32, squares: Float32, longest: Float32, workers: Int32) -> Float32:
    """Of jobs dealt longest first. Those about as long as the longest take whole rounds, and the rest fill the gaps."""
    per_worker, per_longest = cute.arch.rcp_approx(Float32(workers)), cute.arch.rcp_approx(longest)
    rounds = Int32(squares * per_longest * per_longest * per_worker + 0.999)
    return cute.arch.fmax(total * per_worker, Float32(cutlass.max(rounds, 1)) * longest)


def quickest_candidate(time: Float32) -> Int32:
    """Lane n has the time of candidate n. Of equals, the one with the fewest splits."""
    marked = (time.bitcast(Int32) & -CANDIDATES) | (cute.arch.lane_idx() & (CANDIDATES - 1))
    return across_lanes(marked, cutlass.min, end=CANDIDATES) & (CANDIDATES - 1)


def prefetch_to_l1(words: cute.Pointer) -> None:
    cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[words.toint()])
