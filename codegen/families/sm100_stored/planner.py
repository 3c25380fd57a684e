"""Blackwell's backward above head_dim 128: one warp issues every GEMM, and two teams take their results from TMEM."""

from ...model.allocator import MemoryMap
from ...model.attention import Attention
from ...model.hardware import SWIZZLE_ALIGN, WARP
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.schema import Backward, Spec
from ..backward import rules
from ..backward.rules import FUSED_HEAD_DIM, KEY_TILE, TEAM_WARPS, TEAMS
from ..backward.stored import rules as stored
from ..backward.stored.rules import MOST_STAGES, STRIP_ROWS, StoredPlan
from ..blackwell.regions import EARLIER, LATER, TMEM_ADDRESS, Need, place_regions

LOAD = Role("load", 0, 1, 56, "draws the jobs, and loads with TMA")
MMA = Role("mma", 1, 1, 56, "issues every GEMM; owns TMEM")
IDLE = Role("idle", 2, 2, 56, "fill the warpgroup, which gives up its registers together")
DERIVE = Role("derive", 4, TEAM_WARPS, 224, "stores P and dS, or dQ, dK or dV, half of the columns a team")


def plan_stored(spec: Spec, attention: Attention) -> StoredPlan:
    asked, where = spec.backward or Backward(), f"above head_dim {FUSED_HEAD_DIM}"
    stored.check_asked(asked, where)
    choose(("backward", "tiler", "kv"), asked.tiler.kv, [KEY_TILE], f"on {spec.arch}")
    scores = Need(KEY_TILE, LATER, hosts=("sums", None))  # a job makes these or a gradient, never both
    needs = {"sums": Need(stored.widest_slice(attention), EARLIER), "s": scores, "dp": scores}
    tmem = place_regions(spec, needs, [2, 1], where)
    stages = rules.ring_stages(asked, MOST_STAGES, lambda n: _smem(attention, tmem, n))
    return StoredPlan(
        attention=attention,
        tile_q=STRIP_ROWS,
        tile_kv=KEY_TILE,
        tile_v=stored.slice_of(attention.head_dim_v),
        roles=(LOAD, MMA, IDLE, DERIVE),
        channels=_channels(tmem, stages),
        smem=_smem(attention, tmem, stages),
        tmem=tmem,
        sizes=tuple(stored.stored_sizes(attention).items()),
        scratch=stored.stored_scratch(attention),
    )


def _channels(tmem: MemoryMap, stages: int) -> tuple[Channel, ...]:
    readers = Role("mma, derive", MMA.first_warp, MMA.warps + DERIVE.warps, 0, "")
    return (
        Channel("job", rules.JOB_STAGES, Party(LOAD, "role"), Party(readers, "warp")),
        Channel("step", stages, Party(LOAD, "role", times=2), Party(MMA, "role")),
        Channel("sums", tmem["sums"].stages, Party(MMA, "role"), Party(DERIVE, "thread")),
    )


def _smem(attention: Attention, tmem: MemoryMap, stages: int) -> MemoryMap:
    pieces = {"piece": (WARP * KEY_TILE // TEAMS * attention.element.bytes, TEAM_WARPS, SWIZZLE_ALIGN)}
    return rules.lay_out(
        _channels(tmem, stages), TMEM_ADDRESS | stored.step_buffers(attention, KEY_TILE, stages) | pieces
    )
