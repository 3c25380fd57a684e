"""Rules that the backward families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...model.allocator import MemoryMap, Request, place, round_up
from ...model.arguments import Argument, Dims
from ...model.attention import Attention
from ...model.hardware import SMEM, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.plan import Kernel
from ...model.rules import choose
from ...model.warps import Channel, barrier_requests
from ...spec.errors import Fix, Refusal
from ...spec.schema import Backward, Spec
from ..hopper.rules import HopperPlan
from ..pattern import listing_kernels, visitors_kernel

TEAMS = 2
TEAM_WARPS = TEAMS * WARPGROUP_WARPS
KEY_TILE = 128  # keys whose dK and dV a CTA sums at a time: 64 a team
FUSED_HEAD_DIM = 128  # the most at which a team's registers, or TMEM, hold both dK and dV
JOB_STAGES = 4
JOB_WORDS = 32
PIECE_BYTES = 16 * 64 * 2  # on Hopper a warp has two, through which its results leave

Buffers = dict[str, tuple[int, int, int]]
"""Bytes, stages and alignment by name."""

PIECES: Buffers = {"piece": (PIECE_BYTES, 2 * TEAM_WARPS, SWIZZLE_ALIGN)}

Sizes = Mapping[str, str]
"""The extents of scratch, as arithmetic over the inputs' dimensions, `sm_count` and earlier ones."""


@dataclass(frozen=True, kw_only=True)
class BackwardPlan(HopperPlan):
    deterministic: bool  # always, and not only when a call asks
    visits_unseeing_rows: bool  # whether a Q tile that sees no key has a job all the same
    needs_longest_list: bool = False  # of a pattern
    q_source: str = "smem"
    rescale_threshold: float = 0.0

    @property
    def depth_v(self) -> int:
        """Columns that dO V' covers."""
        return round_up(self.attention.head_dim_v, self.attention.element.mma_depth)


def asked_of_hopper(spec: Spec) -> Backward:
    asked = spec.backward or Backward()
    if asked.tmem.regions:
        raise Refusal(("backward", "tmem"), "sm_90a has no TMEM", fixes=[Fix(("backward",), {"tmem": None})])
    return asked


def is_narrow(attention: Attention) -> bool:
    return attention.widest_head <= FUSED_HEAD_DIM


def fuses(attention: Attention) -> bool:
    return not why_stored(attention)


def why_stored(attention: Attention) -> str:
    """What Hopper's fused family has no registers or SMEM for, if anything."""
    causes = {
        f"above head_dim {FUSED_HEAD_DIM}": not is_narrow(attention),
        "with a bias's gradient": attention.bias_gradient,
        "with a bias in fp32": attention.mask.tensor == "fp32",
        "with a bias and a softcap or a score": attention.biased and attention.adjusts_scores,
    }
    return next((cause for cause, holds in causes.items() if holds), "")


def scratch(name: str, dtype: str, *dims: str | int) -> Argument:
    return Argument(name, "scratch", dtype, dims, "whole")


def row_words(tile_q: int) -> int:
    """A Q tile's LSEs, its deltas, and four words about it."""
    return 2 * tile_q + 4


def tile_counts(attention: Attention, tile_q: int) -> Sizes:
    """One head's tiles in the whole batch, or for packed sequences a bound on them."""
    return {
        "q_tiles": f"tokens_q // {tile_q} + batch" if attention.varlen else f"batch * ceil_div(seq_q, {tile_q})",
        "k_tiles": f"tokens_k // {KEY_TILE} + batch"
        if attention.packed_keys
        else f"batch * ceil_div(seq_k, {KEY_TILE})",
    }


def with_small_kernels(plan: BackwardPlan, share_rows: str) -> tuple[Kernel, ...]:
    """`share_rows` is the dimension along which jobs keep their shares of a head's parameter gradients apart."""
    a = plan.attention
    shares: Dims = ("heads_q", share_rows, len(a.parameters), TEAM_WARPS)
    prepared = (
        scratch("rows", "fp32", "heads_q", "q_tiles", row_words(plan.tile_q)),
        scratch("counters", "int32", "counters"),
        *[scratch("shares", "fp32", *shares)] * bool(a.parameters),
    )
    return (
        *[Kernel(name="list_sequences", scratch=(scratch("starts", "int32", "batch + 1", 5),))] * a.varlen,
        *listing_kernels(plan, plan.tile_q, KEY_TILE, by_group=True),
        *[visitors_kernel(plan, KEY_TILE, notes_longest=plan.needs_longest_list)] * a.listed,
        Kernel(name="prepare_rows", scratch=prepared),
        plan,
        *[Kernel(name="sum_heads")] * bool(a.sink or a.parameters),
    )


def ring_stages(asked: Backward, most: int, smem: Callable[[int], MemoryMap]) -> int:
    """The spec's own, or else as many as fit."""
    fitting = [stages for stages in range(most, 1, -1) if smem(stages).fits]
    return choose(("backward", "stages"), asked.stages, fitting, "to fit in SMEM")[0]


def lay_out(channels: Sequence[Channel], buffers: Buffers) -> MemoryMap:
    """The map may not fit."""
    buffers = {"job": (4 * JOB_WORDS, JOB_STAGES, 16), **buffers}
    requests = (Request(name, size, ("backward",), stages, align) for name, (size, stages, align) in buffers.items())
    return place(SMEM, [*barrier_requests(channels), *requests])
