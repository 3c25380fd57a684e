"""Hopper's backward up to head_dim 128: a CTA holds dK and dV of a key tile, and adds its part of dQ in L2."""

from ...model.allocator import MemoryMap
from ...model.attention import Attention
from ...model.hardware import SWIZZLE_ALIGN
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.schema import Spec
from ..backward import rules
from ..backward.fused.rules import MOST_STAGES, FusedPlan, fused_sizes
from ..backward.rules import KEY_TILE, TEAM_WARPS, TEAMS, scratch
from ..hopper.rules import TEAM_ROWS

DQ_BLOCK = 64 * 64  # what a team computes of dQ in a step
PIECE_ROWS = 16  # one warp's rows of it
SPARE_REGISTERS, TEAM_REGISTERS = 24, 240  # with 232, ptxas has to serialize the wgmmas at head_dim 128

LOAD = Role("load", 0, 2, SPARE_REGISTERS, "draws the jobs, and loads with TMA, by one warp")
ADD = Role("add", 2, TEAMS, SPARE_REGISTERS, "adds each step's dQ to the sums, a warp for each team")
DERIVE = Role("derive", 4, TEAM_WARPS, TEAM_REGISTERS, "S, dP, dV, dK and dQ, 64 keys a team")


def plan_fused(spec: Spec, attention: Attention) -> FusedPlan:
    asked, where = rules.asked_of_hopper(spec), "at these head dims"
    is_narrow = max(attention.padded_qk, attention.padded_v) == 64
    heights = [64, 128] if attention.adjusts_scores else [128, 64]  # with derivatives to hold, 128 rows spill
    tile_q = choose(("backward", "tiler", "q"), asked.tiler.q, heights if is_narrow else [64], where)[0]
    choose(("backward", "tiler", "kv"), asked.tiler.kv, [KEY_TILE], where)
    stages = rules.ring_stages(asked, MOST_STAGES, lambda n: _smem(attention, tile_q, n))
    return FusedPlan(
        attention=attention,
        deterministic=bool(asked.deterministic),
        tile_q=tile_q,
        tile_kv=KEY_TILE,
        tile_v=attention.head_dim_v,
        padded_qk=_padded_qk(tile_q),
        p_source="rmem",
        roles=(LOAD, ADD, DERIVE),
        channels=_channels(stages),
        smem=_smem(attention, tile_q, stages),
        sizes=tuple(fused_sizes(attention, tile_q, PIECE_ROWS, TEAMS).items()),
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
    return rules.lay_out(_channels(stages), buffers | rules.PIECES)
