"""Blackwell: a load warp, an MMA warp, a softmax warpgroup for each 128 rows, and a correction warpgroup."""

from dataclasses import dataclass

from ...model.allocator import round_up
from ...model.attention import Attention
from ...model.hardware import ARCHITECTURES, MMA_MAX_N, WARPGROUP_WARPS
from ...model.plan import Plan
from ...model.rules import choose, refuse_if_set, rescale_threshold
from ...model.warps import Channel, Party, Role
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from .memory import ROWS, Ring, Shape, place_smem, place_tmem, ring_of

_ON_ARCH = "on sm_100a"
_MAX_HEAD_DIM = {"qk": 576, "v": 512}
_POLYNOMIAL_STEPS = 16  # the kernel decides pair by pair, in groups of this many


@dataclass(frozen=True, kw_only=True)
class Sm100Plan(Plan):
    teams: int  # softmax warpgroups, each with 128 rows of the tile
    o_columns: int
    p_stages: int
    p_parts: int
    p_in_s: bool
    ring: Ring
    staging_columns: int  # of O that pass through SMEM at a time; 0 if threads write O themselves

    @property
    def qk_columns(self) -> int:
        return self.attention.padded_qk if self.ring.in_parts else self.attention.depth_qk

    @property
    def pv_columns(self) -> int:
        return self.o_columns

    @property
    def loads_v(self) -> bool:
        """Where V is part of K, it is loaded again from K's tensor."""
        return True

    @property
    def part_keys(self) -> int:
        return self.tile_kv // self.p_parts

    @property
    def splits_pages(self) -> bool:
        """Whether a part of V has fewer keys than one copy from a paged cache would move."""
        return self.ring.in_parts and (self.attention.page or 0) > self.part_keys

    @property
    def polynomial_pairs(self) -> int:
        return round(self.polynomial_exp2 * _POLYNOMIAL_STEPS)

    @property
    def qk_first(self) -> bool:
        """Whether the next scores have room while P is still needed, so that Q K' can go ahead of the last P V."""
        return not self.p_in_s or self.channel("s").stages > self.teams


def plan_sm100(spec: Spec, attention: Attention) -> Sm100Plan:
    _check_fixed_choices(spec)
    p_source = choose(("operands", "p"), spec.operands.p, ["tmem", "smem"], _ON_ARCH)[0]
    tile_kv = choose(("tiler", "kv"), spec.tiler.kv, [128, 64], _ON_ARCH)[0]
    tile_v = _tile_v(spec, attention)
    o_columns = round_up(tile_v, attention.element.swizzle_columns)
    *preferred, last = (
        Shape(attention, teams, tile_kv, o_columns, p_source) for teams in _team_counts(spec, attention, o_columns)
    )
    for shape in preferred:
        try:
            return _plan_shape(spec, shape, tile_v)
        except Refusal:
            continue
    return _plan_shape(spec, last, tile_v)


def _check_fixed_choices(spec: Spec) -> None:
    choose(("operands", "q"), spec.operands.q, ["smem"], _ON_ARCH)
    choose(("schedule", "cluster"), spec.schedule.cluster, [1], _ON_ARCH)
    choose(("schedule", "order"), spec.schedule.order, ARCHITECTURES[spec.arch].orders, _ON_ARCH)
    if spec.operands.p == "smem":
        refuse_if_set(("tmem", "p"), spec.tmem.regions.get("p"), "P is in SMEM")
    for name, size in spec.head_dim:
        if size > _MAX_HEAD_DIM[name]:
            raise Refusal(("head_dim", name), f"head_dim {size} is above {_MAX_HEAD_DIM[name]}, the limit {_ON_ARCH}")


def _tile_v(spec: Spec, attention: Attention) -> int:
    """V whole if one MMA can cover it, and otherwise in the fewest slices, of even width."""
    whole, block = attention.head_dim_v, attention.element.swizzle_columns
    slices = -(-whole // MMA_MAX_N)
    default = whole if slices == 1 else round_up(-(-whole // slices), block)
    narrower = range(block, min(whole, MMA_MAX_N + 1), block)
    allowed = list(dict.fromkeys([default, *narrower, whole]))
    return choose(("tiler", "v"), spec.tiler.v, allowed, f"for a V of {whole} columns")[0]


def _team_counts(spec: Spec, attention: Attention, o_columns: int) -> list[int]:
    """Two Q tiles hide each other's softmax, if both have room for an O and the ring keeps room to load ahead."""
    if spec.tiler.q is not None:
        return [choose(("tiler", "q"), spec.tiler.q, [2 * ROWS, ROWS], _ON_ARCH)[0] // ROWS]
    if attention.decode:  # seldom has the rows to fill even one
        return [1]
    return [2, 1] if o_columns <= 128 and attention.padded_qk <= 192 else [1]


def _plan_shape(spec: Spec, shape: Shape, tile_v: int) -> Sm100Plan:
    tmem = place_tmem(spec, shape)
    if shape.o_columns > MMA_MAX_N:
        raise Refusal(
            ("tiler", "v"),
            f"one MMA covers at most {MMA_MAX_N} columns of V, not {tile_v}",
            fixes=[Fix(("tiler",), {"v": None})],
        )
    p_stages = tmem["p"].stages if "p" in tmem else shape.teams
    p_in_s = "p" in tmem and tmem["p"].reuses == "s"
    roles = _roles(shape.teams, shape.attention)

    def channels(kv_stages: int) -> tuple[Channel, ...]:
        every = _channels(roles, shape.teams, kv_stages, tmem["s"].stages, p_stages * shape.p_parts, p_in_s)
        return tuple(channel for channel in every if channel.name != "factor" or not shape.attention.pointwise)

    smem, staging_columns = place_smem(spec, shape, channels)
    return Sm100Plan(
        attention=shape.attention,
        tile_q=shape.teams * ROWS,
        tile_kv=shape.tile_kv,
        tile_v=tile_v,
        q_source="smem",
        p_source=shape.p_source,
        rescale_threshold=rescale_threshold(spec),
        polynomial_exp2=_polynomial_exp2(spec, shape),
        roles=roles,
        channels=channels(smem["kv"].stages),
        smem=smem,
        tmem=tmem,
        teams=shape.teams,
        o_columns=shape.o_columns,
        p_stages=p_stages,
        p_parts=shape.p_parts,
        p_in_s=p_in_s,
        ring=ring_of(shape),
        staging_columns=staging_columns,
    )


def _polynomial_exp2(spec: Spec, shape: Shape) -> float:
    """Up to head_dim 128 the exp2 unit needs as long for a tile as the tensor core does, or longer."""
    asked = spec.softmax.polynomial_exp2
    if shape.attention.function == "relu":
        refuse_if_set(("softmax", "polynomial_exp2"), asked, "`function: relu` has no exponentials")
        return 0.0
    if asked is None:
        return 1 / 8 if shape.attention.padded_qk + shape.o_columns <= 256 else 0.0
    pairs = round(asked * _POLYNOMIAL_STEPS)
    if asked and not pairs:
        raise Refusal(
            ("softmax", "polynomial_exp2"),
            f"`softmax.polynomial_exp2` is rounded to sixteenths {_ON_ARCH}, and {asked:g} would have no effect",
            fixes=[Fix(("softmax",), {"polynomial_exp2": 1 / _POLYNOMIAL_STEPS})],
        )
    return pairs / _POLYNOMIAL_STEPS


def _roles(teams: int, attention: Attention) -> tuple[Role, ...]:
    softmax, correction, other = (200, 64, 48) if teams == 2 else (216, 128, 160)
    correction_warp = teams * WARPGROUP_WARPS
    mma_warp = correction_warp + WARPGROUP_WARPS
    finishing = "rescales O, and writes it out" if attention.has_maximum else "writes O out"
    return (
        Role("softmax", 0, correction_warp, softmax, "turns S into P, one thread to a row"),
        Role("correction", correction_warp, WARPGROUP_WARPS, correction, finishing),
        Role("mma", mma_warp, 1, other, "issues Q K' and P V; owns TMEM"),
        Role("load", mma_warp + 1, 1, other, "loads Q, K and V by TMA"),
        Role("idle", mma_warp + 2, 2, other, "fill the warpgroup, which gives up its registers together"),
    )


def _channels(
    roles: tuple[Role, ...], teams: int, kv_stages: int, s_stages: int, p_slots: int, p_in_s: bool
) -> tuple[Channel, ...]:
    role = {role.name: role for role in roles}
    load, mma = Party(role["load"], "role"), Party(role["mma"], "role")
    softmax, correction = Party(role["softmax"], "thread", teams), Party(role["correction"], "thread")
    return (
        Channel("q", teams, load, mma),
        Channel("kv", kv_stages, load, mma),
        # With P inside it, an S is in use until the P V that reads it has finished.
        Channel("s", s_stages, mma, mma if p_in_s else softmax),
        Channel("p", p_slots, softmax, mma),
        Channel("factor", teams, softmax, correction),
        Channel("o", teams, mma, correction),
    )
