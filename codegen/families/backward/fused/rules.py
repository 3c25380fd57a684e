"""What a fused backward has on every architecture."""

from dataclasses import dataclass

from ....model.attention import Attention
from .. import rules
from ..rules import KEY_TILE, TEAM_WARPS, BackwardPlan, Sizes

MOST_STAGES = 4
JOBS_AN_SM = 3  # with fewer, the query heads of a group are divided among several jobs


@dataclass(frozen=True, kw_only=True)
class FusedPlan(BackwardPlan):
    padded_qk: int  # columns of a tile of Q, K and dQ
    visits_unseeing_rows: bool = False
    jobs_an_sm: int = JOBS_AN_SM


def fused_sizes(attention: Attention, tile_q: int, piece_rows: int, turns: int) -> Sizes:
    """The sums of dQ lie in pieces of one warp's rows, and a Q tile's have `turns` counters."""
    return {
        **rules.tile_counts(attention, tile_q),
        "pieces": _pieces(attention, piece_rows),
        "shared_tiles": f"min(k_tiles * heads_kv, {JOBS_AN_SM} * sm_count * min(heads_q - heads_kv, 1) + 1)",
        "counters": f"1 + {turns} * heads_q * q_tiles + {TEAM_WARPS} * shared_tiles",
    }


def _pieces(attention: Attention, rows: int) -> str:
    """Each sequence's sums of dQ are rounded up to whole pieces. With one key tile it needs none."""
    if attention.packed_keys:
        return f"tokens_q // {rows} + min(batch, tokens_k // {KEY_TILE} + 1)"
    pieces = f"(tokens_q // {rows} + batch)" if attention.varlen else f"batch * ceil_div(seq_q, {rows})"
    return f"max({pieces} * min(seq_k // {KEY_TILE + 1}, 1), 1)"
