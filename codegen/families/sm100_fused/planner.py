"""Blackwell's backward up to head_dim 128: TMEM holds dK and dV of a key tile, and a warpgroup adds each dQ in L2."""

from ...model.allocator import MemoryMap, round_up
from ...model.attention import Attention
from ...model.hardware import SWIZZLE_ALIGN, TMEM_ALIGN, TMEM_LANES, WARP, WARPGROUP_WARPS
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.schema import Backward, Spec
from ..backward import rules
from ..backward.fused.rules import MOST_STAGES, FusedPlan, fused_sizes
from ..backward.rules import FUSED_HEAD_DIM, KEY_TILE, TEAM_WARPS, scratch
from ..blackwell.regions import EARLIER, LATER, TMEM_ADDRESS, Need, place_regions

TILE_Q = TMEM_LANES

LOAD = Role("load", 0, 1, 48, "draws the jobs, and loads with TMA")
MMA = Role("mma", 1, 1, 48, "issues S, dP, dV, dK and dQ; owns TMEM")
IDLE = Role("idle", 2, 2, 48, "fill the warpgroup, which gives up its registers together")
DERIVE = Role("derive", 4, TEAM_WARPS, 152, "P and dS, a thread to a key and 64 queries a team; writes dK and dV")
ADD = Role("add", 12, WARPGROUP_WARPS, 160, "adds each step's dQ to the sums")


def plan_fused(spec: Spec, attention: Attention) -> FusedPlan:
    asked, where = spec.backward or Backward(), f"up to head_dim {FUSED_HEAD_DIM} on {spec.arch}"
    choose(("backward", "tiler", "q"), asked.tiler.q, [TILE_Q], where)
    choose(("backward", "tiler", "kv"), asked.tiler.kv, [KEY_TILE], where)
    qk, v = (round_up(columns, TMEM_ALIGN) for columns in (attention.head_dim_qk, attention.head_dim_v))
    needs = {
        "s": Need(TILE_Q, EARLIER),
        "dp": Need(TILE_Q, EARLIER),
        "dk": Need(qk),
        "dv": Need(v),
        "dq": Need(qk, LATER, hosts=(None, "dp")),
        "p": Need(TILE_Q // 2, LATER, hosts=(None, "s"), offset=TILE_Q // 4),
    }
    stages = rules.ring_stages(asked, MOST_STAGES, lambda n: _smem(attention, n))
    return FusedPlan(
        attention=attention,
        deterministic=bool(asked.deterministic),
        tile_q=TILE_Q,
        tile_kv=KEY_TILE,
        tile_v=attention.head_dim_v,
        padded_qk=attention.padded_qk,
        p_source="tmem",
        roles=(LOAD, MMA, IDLE, DERIVE, ADD),
        channels=_channels(stages),
        smem=_smem(attention, stages),
        tmem=place_regions(spec, needs, [1], where),
        sizes=tuple(fused_sizes(attention, TILE_Q, WARP, ADD.warps).items()),
        scratch=(
            scratch("query_sums", "fp32", "heads_q", "pieces", WARP * qk),
            scratch("key_sums", "fp32", "shared_tiles", KEY_TILE * (qk + v)),
        ),
    )


def _channels(stages: int) -> tuple[Channel, ...]:
    readers = Role("mma, derive, add", MMA.first_warp, MMA.warps + DERIVE.warps + ADD.warps, 0, "")
    load, mma, derive = Party(LOAD, "role"), Party(MMA, "role"), Party(DERIVE, "thread")
    return (
        Channel("job", rules.JOB_STAGES, load, Party(readers, "warp")),
        Channel("k", 1, load, mma),
        Channel("v", 1, load, mma),
        Channel("step", stages, Party(LOAD, "role", times=3), mma),
        Channel("s", 1, mma, derive),
        Channel("p", 1, derive, mma),
        Channel("dp", 1, mma, derive),
        Channel("ds", 1, derive, mma),
        Channel("dq", 1, mma, Party(ADD, "thread")),
        Channel("keys", 1, mma, derive),
    )


def _smem(attention: Attention, stages: int) -> MemoryMap:
    qk, v, width = attention.padded_qk, attention.padded_v, attention.element.bytes
    buffers = {
        "rows": (4 * rules.row_words(TILE_Q), stages, 16),
        **({"visits": (4, stages, 4)} if attention.listed else {}),
        "k": (KEY_TILE * qk * width, 1, SWIZZLE_ALIGN),
        "v": (KEY_TILE * v * width, 1, SWIZZLE_ALIGN),
        "q": (TILE_Q * qk * width, stages, SWIZZLE_ALIGN),
        "do": (TILE_Q * v * width, stages, SWIZZLE_ALIGN),
        "ds": (KEY_TILE * TILE_Q * width, 1, SWIZZLE_ALIGN),
    }
    return rules.lay_out(_channels(stages), TMEM_ADDRESS | buffers)
