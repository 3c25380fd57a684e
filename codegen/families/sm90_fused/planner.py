"""Hopper's backward up to head_dim 128: a CTA holds dK and dV of a key tile, and adds its part of dQ in L2."""

from dataclasses import dataclass

from ...model.allocator import MemoryMap
from ...model.attention import Attention
from ...model.hardware import SWIZZLE_ALIGN
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.schema import Backward, Spec
from ..backward import rules
from ..backward.rules import KEY_TILE, TEAM_WARPS, TEAMS, BackwardPlan, Sizes, scratch
from ..hopper.rules import TEAM_ROWS

DQ_BLOCK = 64 * 64  # what a team computes of dQ in a step
PIECE_ROWS = 16  # one warp's rows of it
MOST_STAGES = 4
JOBS_AN_SM = 3  # with fewer, the query heads of a group are divided among several jobs
SPARE_REGISTERS, TEAM_REGISTERS = 24, 240  # with 232, ptxas has to serialize the wgmmas at head_dim 128

LOAD = Role("load", 0, 2, SPARE_REGISTERS, "draws the jobs, and loads with TMA, by one warp")
ADD = Role("add", 2, TEAMS, SPARE_REGISTERS, "adds each step's dQ to the sums, a warp for each team")
DERIVE = Role("derive", 4, TEAM_WARPS, TEAM_REGISTERS, "S, dP, dV, dK and dQ, 64 keys a team")


@dataclass(frozen=True, kw_only=True)
class FusedPlan(BackwardPlan):
    p_source: str = "rmem"
    visits_unseeing_rows: bool = False
    jobs_an_sm: int = JOBS_AN_SM

    @property
    def padded_qk(self) -> int:
        return _padded_qk(self.tile_q)


def plan_fused(spec: Spec, attention: Attention) -> FusedPlan:
    asked, where = spec.backward or Backward(), "at these head dims"
    is_narrow = max(attention.padded_qk, attention.padded_v) == 64
    heights = [64, 128] if attention.adjusts_scores else [128, 64]  # with derivatives to hold, 128 rows spill
    tile_q = choose(("backward", "tiler", "q"), asked.tiler.q, heights if is_narrow else [64], where)[0]
    choose(("backward", "tiler", "kv"), asked.tiler.kv, [KEY_TILE], where)
    fitting = [n for n in range(MOST_STAGES, 1, -1) if _smem(attention, tile_q, n).fits]
    stages = choose(("backward", "stages"), asked.stages, fitting, "to fit in SMEM")[0]
    return FusedPlan(
        attention=attention,
        deterministic=bool(asked.deterministic),
        tile_q=tile_q,
        tile_kv=KEY_TILE,
        tile_v=attention.head_dim_v,
        roles=(LOAD, ADD, DERIVE),
        channels=_channels(stages),
        smem=_smem(attention, tile_q, stages),
        sizes=tuple(_sizes(attention, tile_q).items()),
        scratch=(
            scratch("query_sums", "fp32", "heads_q", _padded_qk(tile_q) // 64, "pieces", PIECE_ROWS * 64),
            scratch("key_sums", "fp32", "shared_tiles", KEY_TILE * (attention.head_dim_qk + attention.head_dim_v)),
        ),
    )


def _padded_qk(tile_q: int) -> int:
    """A tile of dQ is two blocks, side by side or one above the other."""
    return TEAMS * DQ_BLOCK // tile_q


def _channels(stages: int) -> tuple[Channel, ...]:
    readers = Role("add, derive", ADD.first_warp, ADD.warps + DERIVE.warps, 0, "")
    return (
        Channel("job", rules.JOB_STAGES, Party(LOAD, "role"), Party(readers, "warp")),
        Channel("k", 1, Party(LOAD, "role"), Party(DERIVE, "warp")),
        Channel("v", 1, Party(LOAD, "role"), Party(DERIVE, "warp")),
        Channel("step", stages, Party(LOAD, "role", times=3), Party(DERIVE, "warp")),
        Channel("ds", 2, Party(DERIVE, "warp"), Party(DERIVE, "warp")),
        Channel("dq", TEAMS, Party(DERIVE, "warp", teams=TEAMS), Party(ADD, "warp", teams=TEAMS)),
        Channel("sums", TEAMS, Party(ADD, "warp", teams=TEAMS), Party(DERIVE, "warp", teams=TEAMS)),
    )


def _smem(attention: Attention, tile_q: int, stages: int) -> MemoryMap:
    qk, v, width = _padded_qk(tile_q), attention.padded_v, attention.element.bytes
    buffers = {
        "rows": (4 * rules.row_words(tile_q), stages, 16),
        **({"visits": (16, stages, 16)} if attention.listed else {}),
        "k": (KEY_TILE * qk * width, 1, SWIZZLE_ALIGN),
        "v": (KEY_TILE * v * width, 1, SWIZZLE_ALIGN),
        "q": (tile_q * qk * width, stages, SWIZZLE_ALIGN),
        "do": (tile_q * v * width, stages, SWIZZLE_ALIGN),
        "ds": (TEAMS * TEAM_ROWS * tile_q * width, 2, SWIZZLE_ALIGN),
        "dq": (4 * DQ_BLOCK, TEAMS, SWIZZLE_ALIGN),
    }
    return rules.lay_out(_channels(stages), buffers)


def _sizes(attention: Attention, tile_q: int) -> Sizes:
    return {
        **rules.tile_counts(attention, tile_q),
        "pieces": _pieces(attention),
        "shared_tiles": f"min(k_tiles * heads_kv, {JOBS_AN_SM} * sm_count * min(heads_q - heads_kv, 1) + 1)",
        "counters": f"1 + {TEAMS} * heads_q * q_tiles + {TEAM_WARPS} * shared_tiles",
    }


def _pieces(attention: Attention) -> str:
    """Each sequence's sums of dQ are rounded up to whole pieces. With one key tile it needs none."""
    if attention.packed_keys:
        return f"tokens_q // {PIECE_ROWS} + min(batch, tokens_k // {KEY_TILE} + 1)"
    pieces = f"(tokens_q // {PIECE_ROWS} + batch)" if attention.varlen else f"batch * ceil_div(seq_q, {PIECE_ROWS})"
    return f"max({pieces} * min(seq_k // {KEY_TILE + 1}, 1), 1)"
