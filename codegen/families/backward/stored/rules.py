"""What a stored backward has on every architecture."""

from dataclasses import dataclass

from ....model.allocator import round_up
from ....model.arguments import Argument
from ....model.attention import Attention
from ....model.hardware import MMA_MAX_N, SWIZZLE_ALIGN
from ....model.rules import choose
from ....spec.errors import Fix, Refusal
from ....spec.schema import Backward
from .. import rules
from ..rules import KEY_TILE, TEAM_WARPS, BackwardPlan, Buffers, Sizes, scratch

STRIP_ROWS = 128
STEP_DEPTH = 64
BUFFERS = 3  # chunks: one being written, one waiting and one being read, so that nobody stalls between them
CHUNK_SQUARES = 4096  # 256 MB
CHUNK_STRIPS = 512  # more would make a group's dK and dV too long a job
MOST_RUNS = 16  # jobs that share the weighing of a strip
MOST_STAGES = 6


@dataclass(frozen=True, kw_only=True)
class StoredPlan(BackwardPlan):
    p_source: str = "smem"
    deterministic: bool = True
    visits_unseeing_rows: bool = True
    needs_longest_list: bool = True
    chunk_strips: int = CHUNK_STRIPS
    most_runs: int = MOST_RUNS

    @property
    def slice_qk(self) -> int:
        return slice_of(self.attention.head_dim_qk)

    @property
    def slices_qk(self) -> int:
        return _slices(self.attention.head_dim_qk)

    @property
    def band_squares(self) -> int | None:
        return _band_squares(self.attention)


def check_asked(asked: Backward, where: str) -> None:
    if asked.deterministic is False:
        message = f"`backward.deterministic: false` has no effect: {where} the backward always is"
        raise Refusal(("backward", "deterministic"), message, fixes=[Fix(("backward",), {"deterministic": None})])
    choose(("backward", "tiler", "q"), asked.tiler.q, [STRIP_ROWS], where)


def widest_slice(attention: Attention) -> int:
    return max(slice_of(attention.head_dim_qk), slice_of(attention.head_dim_v))


def step_buffers(attention: Attention, tile_kv: int, stages: int) -> Buffers:
    row = STEP_DEPTH * attention.element.bytes
    return {
        "a": (STRIP_ROWS * row, stages, SWIZZLE_ALIGN),
        "b": (max(tile_kv, widest_slice(attention)) * row, stages, SWIZZLE_ALIGN),
    }


def stored_scratch(attention: Attention) -> tuple[Argument, ...]:
    return (
        scratch("squares", attention.dtype, "buffers", "squares", 2 * STRIP_ROWS * KEY_TILE),
        scratch("key_sums", "fp32", "carried", _key_slices(attention), KEY_TILE * widest_slice(attention)),
    )


def _slices(head_dim: int) -> int:
    return -(-head_dim // MMA_MAX_N)


def slice_of(head_dim: int) -> int:
    """The columns of a gradient that one job makes."""
    return round_up(-(-head_dim // _slices(head_dim)), STEP_DEPTH)


def _key_slices(attention: Attention) -> int:
    return _slices(attention.head_dim_qk) + _slices(attention.head_dim_v)


def _band_squares(attention: Attention) -> int | None:
    """The most key tiles that a strip can see through a window."""
    left, right = attention.mask.left, attention.mask.right
    return None if left is None or right is None else -(-(STRIP_ROWS - 1 + left + right) // KEY_TILE) + 1


def stored_sizes(attention: Attention) -> Sizes:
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
