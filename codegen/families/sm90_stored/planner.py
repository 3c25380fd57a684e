"""Hopper's backward above head_dim 128: P and dS of a chunk of rows are stored, and three GEMMs then read them."""

from ...model.allocator import MemoryMap
from ...model.attention import Attention
from ...model.hardware import WARPGROUP_WARPS
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.schema import Spec
from ..backward import rules
from ..backward.rules import KEY_TILE, TEAM_WARPS
from ..backward.stored import rules as stored
from ..backward.stored.rules import MOST_STAGES, STRIP_ROWS, StoredPlan

LOAD = Role("load", 0, WARPGROUP_WARPS, 40, "draws the jobs, and loads with TMA, by one warp")
MULTIPLY = Role("multiply", 4, TEAM_WARPS, 232, "P and dS, or dQ, dK or dV, 64 rows a team")


def plan_stored(spec: Spec, attention: Attention) -> StoredPlan:
    asked, where = rules.asked_of_hopper(spec), rules.why_stored(attention)
    stored.check_asked(asked, where)
    # A score's derivative needs S and dP in registers together.
    keys, cause = ([128], "with a softcap or a score") if attention.adjusts_scores else ([256, 128], where)
    keys, cause = ([KEY_TILE], "with `mask.where` or `mask.tensor`") if attention.listed else (keys, cause)
    tile_kv = choose(("backward", "tiler", "kv"), asked.tiler.kv, keys, cause)[0]
    stages = rules.ring_stages(asked, MOST_STAGES, lambda n: _smem(attention, tile_kv, n))
    return StoredPlan(
        attention=attention,
        tile_q=STRIP_ROWS,
        tile_kv=tile_kv,
        tile_v=stored.slice_of(attention.head_dim_v),
        roles=(LOAD, MULTIPLY),
        channels=_channels(stages),
        smem=_smem(attention, tile_kv, stages),
        sizes=tuple(stored.stored_sizes(attention).items()),
        scratch=stored.stored_scratch(attention),
    )


def _channels(stages: int) -> tuple[Channel, ...]:
    return (
        Channel("job", rules.JOB_STAGES, Party(LOAD, "role"), Party(MULTIPLY, "warp")),
        Channel("step", stages, Party(LOAD, "role", times=2), Party(MULTIPLY, "warp")),
    )


def _smem(attention: Attention, tile_kv: int, stages: int) -> MemoryMap:
    return rules.lay_out(_channels(stages), stored.step_buffers(attention, tile_kv, stages) | rules.PIECES)
