"""Hopper's backward above head_dim 128: P and dS of a chunk of rows are stored, and three GEMMs then read them."""

from dataclasses import dataclass

from ...model.allocator import MemoryMap, round_up
from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.rules import choose
from ...model.warps import Channel, Party, Role
from ...spec.errors import Fix, Refusal
from ...spec.schema import Backward, Spec
from ..backward import rules
from ..backward.rules import KEY_TILE, TEAM_WARPS, BackwardPlan, Sizes, scratch

STRIP_ROWS = 128
STEP_DEPTH = 64
BUFFERS = 3  # chunks: one being written, one waiting and one being read, so that nobody stalls between them
CHUNK_SQUARES = 4096  # 256 MB
CHUNK_STRIPS = 512  # more would make a group's dK and dV too long a job
MOST_RUNS = 16  # jobs that share the weighing of a strip
MOST_STAGES = 6

LOAD = Role("load", 0, WARPGROUP_WARPS, 40, "draws the jobs, and loads with TMA, by one warp")
MULTIPLY = Role("multiply", 4, TEAM_WARPS, 232, "P and dS, or dQ, dK or dV, 64 rows a team")


@dataclass(frozen=True, kw_only=True)
class StoredPlan(BackwardPlan):
    p_source: str = "smem"
    visits_unseeing_rows: bool = True
    chunk_strips: int = CHUNK_STRIPS
    most_runs: int = MOST_RUNS

    @property
    def slice_qk(self) -> int:
        return _slice(self.attention.head_dim_qk)

    @property
    def slices_qk(self) -> int:
        return _slices(self.attention.head_dim_qk)

    @property
    def band_squares(self) -> int | None:
        return _band_squares(self.attention)


def plan_stored(spec: Spec, attention: Attention) -> StoredPlan:
    asked, where = spec.backward or Backward(), rules.why_stored(attention)
    if asked.deterministic is False:
        message = f"`backward.deterministic: false` has no effect: {where} the backward always is"
        raise Refusal(("backward", "deterministic"), message, fixes=[Fix(("backward",), {"deterministic": None})])
    choose(("backward", "tiler", "q"), asked.tiler.q, [STRIP_ROWS], where)
    # A score's derivative needs S and dP in registers together.
    keys, cause = ([128], "with a softcap or a score") if attention.adjusts_scores else ([256, 128], where)
    keys, cause = ([KEY_TILE], "with `mask.where` or `mask.tensor`") if attention.listed else (keys, cause)
    tile_kv = choose(("backward", "tiler", "kv"), asked.tiler.kv, keys, cause)[0]
    fitting = [n for n in range(MOST_STAGES, 1, -1) if _smem(attention, tile_kv, n).fits]
    stages = choose(("backward", "stages"), asked.stages, fitting, "to fit in SMEM")[0]
    widest = max(_slice(attention.head_dim_qk), _slice(attention.head_dim_v))
    return StoredPlan(
        attention=attention,
        deterministic=True,
        tile_q=STRIP_ROWS,
        tile_kv=tile_kv,
        tile_v=_slice(attention.head_dim_v),
        roles=(LOAD, MULTIPLY),
        channels=_channels(stages),
        smem=_smem(attention, tile_kv, stages),
        sizes=tuple(_sizes(attention).items()),
        scratch=(
            scratch("squares", attention.dtype, "buffers", "squares", 2 * STRIP_ROWS * KEY_TILE),
            scratch("key_sums", "fp32", "carried", _key_slices(attention), KEY_TILE * widest),
        ),
    )


def _slices(head_dim: int) -> int:
    return -(-head_dim // MMA_MAX_N)


def _slice(head_dim: int) -> int:
    """The columns of a gradient that one job makes."""
    return round_up(-(-head_dim // _slices(head_dim)), STEP_DEPTH)


def _key_slices(attention: Attention) -> int:
    return _slices(attention.head_dim_qk) + _slices(attention.head_dim_v)


def _band_squares(attention: Attention) -> int | None:
    """The most key tiles that a strip can see through a window."""
    left, right = attention.mask.left, attention.mask.right
    return None if left is None or right is None else -(-(STRIP_ROWS - 1 + left + right) // KEY_TILE) + 1


def _channels(stages: int) -> tuple[Channel, ...]:
    return (
        Channel("job", rules.JOB_STAGES, Party(LOAD, "role"), Party(MULTIPLY, "warp")),
        Channel("step", stages, Party(LOAD, "role", times=2), Party(MULTIPLY, "warp")),
    )


def _smem(attention: Attention, tile_kv: int, stages: int) -> MemoryMap:
    row = STEP_DEPTH * attention.element.bytes
    buffers = {
        "a": (STRIP_ROWS * row, stages, SWIZZLE_ALIGN),
        "b": (max(tile_kv, _slice(attention.head_dim_qk), _slice(attention.head_dim_v)) * row, stages, SWIZZLE_ALIGN),
    }
    return rules.lay_out(_channels(stages), buffers)


def _sizes(attention: Attention) -> Sizes:
    """A chunk has one strip at least, however many keys that sees."""
    band = _band_squares(attention)
    return {
        **rules.tile_counts(attention, STRIP_ROWS),
        **({"runs": f"{MOST_RUNS} * q_tiles"} if attention.parameters else {}),
        "strips": "heads_q * q_tiles",
        "widest": f"ceil_div({'tokens_k' if attention.packed_keys else 'seq_k'}, {KEY_TILE})",
        "width": f"min(widest, {band})" if band else "widest",
        "squares": f"min(width * min(strips, {CHUNK_STRIPS}), max(width, {CHUNK_SQUARES}))",
        "buffers": f"min(ceil_div(strips, squares // width), {BUFFERS})",
        "carried": f"min(k_tiles * heads_kv, {BUFFERS + 1} * widest)",
        "counters": f"4 * strips + {TEAM_WARPS * _key_slices(attention)} * carried",
    }
