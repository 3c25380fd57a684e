"""Hopper past head_dim 256: one warpgroup computes P for 64 rows, and two others hold half of O's columns each."""

from dataclasses import dataclass, replace

from ...model.allocator import Request, allocate, place
from ...model.attention import Attention
from ...model.hardware import SMEM, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.rules import choose, computes_in_fp16, rescale_threshold
from ...model.warps import Channel, Party, Role, barrier_requests, widened_by
from ...spec.errors import Fix
from ...spec.schema import Spec
from ..dealing import board_request, dealing_channels
from ..hopper.rules import (
    MLA_QK,
    TEAM_ROWS,
    WIDEST_V,
    ForwardPlan,
    check_head_dims,
    cluster_size,
    refuse_blackwell_keys,
)

PADDED_V = WIDEST_V  # narrower heads are padded with zeros in SMEM, and take as long
TILE_KV = 64  # Q passes through K's ring, so the two tiles have one shape
P_STAGES = 2
Q_HELD = 384  # columns of Q in registers: with S, all that the score role's budget holds

LOAD = Role("load", 0, WARPGROUP_WARPS, 24, "loads, and a warp that deals the tiles")
SCORE = Role("score", LOAD.end_warp, WARPGROUP_WARPS, 168, "Q K' and softmax")
OUTPUT = Role("output", SCORE.end_warp, 2 * WARPGROUP_WARPS, 160, "P V and the stores, half of the columns a team")


@dataclass(frozen=True, kw_only=True)
class Sm90WidePlan(ForwardPlan):
    q_held: int

    @property
    def padded_qk(self) -> int:
        return _padded_qk(self.attention)

    @property
    def qk_columns(self) -> int:
        return self.padded_qk

    @property
    def k_warps(self) -> int:
        return _k_warps(self.attention)

    @property
    def row_factors(self) -> int:
        return _row_factors(self.attention)

    @property
    def holds_p_back(self) -> bool:
        """Where V is K, a held P keeps its K tile a step longer, which two slots cannot spare."""
        return not self.attention.v_is_k or self.channel("k").stages > 2


def plan_wide(spec: Spec, attention: Attention) -> Sm90WidePlan:
    refuse_blackwell_keys(spec)
    _check_fixed_choices(spec, attention)
    cluster = cluster_size(spec, attention, wanted=2 if attention.triangular or attention.v_is_k else 1)
    options = choose(("smem", "kv", "stages"), spec.smem.kv.stages, [3, 2], "at this head_dim")
    stages = next((n for n in options if place(SMEM, _requests(attention, n, cluster)).fits), options[-1])
    fixes = [Fix(("smem", "kv"), {"stages": 2})]
    return Sm90WidePlan(
        attention=attention,
        tile_q=TEAM_ROWS,
        tile_kv=TILE_KV,
        tile_v=PADDED_V,
        q_source="rmem",
        p_source="smem",
        rescale_threshold=rescale_threshold(spec, computes_in_fp16(spec)),
        in_fp16=computes_in_fp16(spec),
        cluster=cluster,
        roles=_roles(attention),
        channels=_channels(attention, stages, cluster),
        smem=allocate(SMEM, _requests(attention, stages, cluster), attention.arch, fixes=fixes),
        q_held=Q_HELD,
    )


def _padded_qk(attention: Attention) -> int:
    return MLA_QK if attention.head_dim_qk > PADDED_V else PADDED_V


def _row_factors(attention: Attention) -> int:
    """That go with a P: one by which O follows the maximum, and one that normalizes it."""
    return attention.has_maximum + (not attention.pointwise)


def _k_warps(attention: Attention) -> int:
    """One warp cannot gather chosen keys as fast as the GEMMs go. Where V is K, a second is free to help."""
    return 2 if attention.mask.indices and attention.v_is_k else 1


def _roles(attention: Attention) -> tuple[Role, ...]:
    """Those two hold the addresses of all their rows."""
    if _k_warps(attention) > 1:
        return replace(LOAD, registers=32), replace(SCORE, registers=160), OUTPUT
    return LOAD, SCORE, OUTPUT


def _check_fixed_choices(spec: Spec, attention: Attention) -> None:
    check_head_dims(attention)
    where = "at this head_dim"
    choose(("tiler", "q"), spec.tiler.q, [TEAM_ROWS], where)
    choose(("tiler", "kv"), spec.tiler.kv, [TILE_KV], where)
    choose(("operands", "q"), spec.operands.q, ["rmem"], where)
    choose(("operands", "p"), spec.operands.p, ["smem"], where)


def _channels(attention: Attention, stages: int, cluster: int) -> tuple[Channel, ...]:
    """`stages` counts whole tiles. Where V is not K, that is as many halves of K and as many of V."""
    p = Channel("p", P_STAGES, Party(SCORE, "thread"), Party(OUTPUT, "warp"))
    tma, output = Party(LOAD, "role"), Party(OUTPUT, "warp", ctas=cluster)
    readers = _k_warps(attention) + (not attention.v_is_k) + SCORE.warps + OUTPUT.warps
    dealing = dealing_channels(attention, LOAD, readers, cluster)
    if attention.v_is_k:
        rings = [Channel("k", stages, Party(LOAD, "role", times=_k_warps(attention)), output)]
    else:
        rings = [Channel("k", stages, tma, Party(SCORE, "warp", ctas=cluster)), Channel("v", stages, tma, output)]
    if attention.kv_dtype:
        wideners = Party(OUTPUT, "warp"), Party(OUTPUT, "warp", teams=2)
        rings = [each for widener, ring in zip(wideners, rings, strict=False) for each in widened_by(widener, ring)]
    return *dealing, p, *rings


def _requests(attention: Attention, stages: int, cluster: int) -> list[Request]:
    key, column = ("smem", "kv"), TEAM_ROWS * attention.element.bytes
    tile = column * _padded_qk(attention)
    rings = {"k": tile} if attention.v_is_k else {"k": tile // 2, "v": tile // 2}
    return [
        *[Request("factors", _row_factors(attention) * TEAM_ROWS * 4, key, P_STAGES, align=16)]
        * (not attention.pointwise),
        board_request(attention),
        *barrier_requests(_channels(attention, stages, cluster)),
        Request("q", column * (_padded_qk(attention) - Q_HELD), key, align=SWIZZLE_ALIGN),
        Request("p", column * TILE_KV, key, P_STAGES, SWIZZLE_ALIGN),
        *(Request(name, size, key, stages, SWIZZLE_ALIGN) for name, size in rings.items()),
    ]
