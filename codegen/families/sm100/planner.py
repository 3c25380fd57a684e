"""Blackwell: a load warp, an MMA warp, a softmax warpgroup for each Q tile, and a correction warpgroup."""

import math
from dataclasses import dataclass

from ...model.allocator import MemoryMap, round_up
from ...model.attention import Attention
from ...model.hardware import ARCHITECTURES, MMA_MAX_N, WARPGROUP_WARPS
from ...model.plan import Plan
from ...model.rules import computes_in_fp16, first_accepted, refuse_if_set, rescale_threshold
from ...model.warps import Channel, Party, Role, widened_by
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..dealing import dealing_channels
from .memory import Ring, place_smem, place_tmem, ring_of
from .shapes import HALF_ROWS, Shape, shapes

_MAX_HEAD_DIM = {"qk": 576, "v": 512}
_POLYNOMIAL_STEPS = 16  # the kernel decides pair by pair, in groups of this many
_MOST_LEAD = 3


@dataclass(frozen=True, kw_only=True)
class Sm100Plan(Plan):
    shape: Shape
    p_stages: int
    p_in_s: bool
    ring: Ring
    staging_columns: int  # of O that pass through SMEM at a time; 0 if threads write O themselves

    @property
    def teams(self) -> int:
        """Softmax warpgroups, each with its own rows of the tile."""
        return self.shape.teams

    @property
    def thread_keys(self) -> int:
        return self.tile_kv // self.shape.row_threads

    @property
    def qk_columns(self) -> int:
        return self.ring.depth(self.shape) * (2 if self.fp8_qk else 1)

    @property
    def fp8_qk(self) -> bool:
        return self.attention.q_dtype is not None

    @property
    def pv_columns(self) -> int:
        return self.shape.pv_mmas * self.shape.pv_mma_columns

    @property
    def loads_v(self) -> bool:
        """Where V is part of K but the ring cannot keep that, it is loaded again from K's tensor."""
        return self.ring.v_parts > 0

    @property
    def gathers(self) -> bool:
        return super().gathers or self.attention.planned

    @property
    def part_keys(self) -> int:
        """Those of a thread."""
        return self.thread_keys // self.shape.p_parts

    @property
    def p_columns(self) -> int:
        """In SMEM."""
        return round_up(self.tile_kv, self.attention.element.swizzle_columns)

    @property
    def polynomial_pairs(self) -> int:
        return round(self.polynomial_exp2 * _POLYNOMIAL_STEPS)

    @property
    def lead(self) -> int:
        """By how many steps Q K' goes ahead of P V. That takes room for the scores, and for any K that stays as V."""
        spare = self.channel("s").stages - self.teams
        # With P inside S, the third stage only spares Q K' the wait for the last P V.
        wanted = max(spare - 1, min(spare, 1)) if self.p_in_s else max(spare, 1)
        kept = _MOST_LEAD if self.loads_v else self.channel("kv").stages - 2
        return min(wanted, kept, _MOST_LEAD if self.teams == 1 else 1)

    def page_rows(self, keys: int) -> str:
        """Those of one copy from a paged cache into a slot of `keys`."""
        rows = math.gcd(self.attention.page or keys, keys)
        return "PAGE_ROWS" if rows == self.attention.page else str(rows)


def plan_sm100(spec: Spec, attention: Attention) -> Sm100Plan:
    check_head_dims(spec)
    return first_accepted(shapes(spec, attention), lambda shape: _plan_shape(spec, shape))


def check_head_dims(spec: Spec) -> None:
    for name, size in spec.head_dim:
        if size > _MAX_HEAD_DIM[name]:
            raise Refusal(
                ("head_dim", name), f"head_dim {size} is above {_MAX_HEAD_DIM[name]}, the limit on {spec.arch}"
            )


def _plan_shape(spec: Spec, shape: Shape) -> Sm100Plan:
    tmem = place_tmem(spec, shape)
    if shape.pv_mma_columns > MMA_MAX_N:
        raise Refusal(
            ("tiler", "v"),
            f"with 128 rows, one MMA covers at most {MMA_MAX_N} columns of V, not {shape.tile_v}",
            fixes=[Fix(("tiler",), {"q": HALF_ROWS}), Fix(("tiler",), {"v": None})],
        )
    p_stages = tmem["p"].stages if "p" in tmem else shape.teams
    roles = _roles(shape)
    smem, staging_columns = place_smem(spec, shape, lambda stages: _channels(shape, roles, tmem, stages))
    return Sm100Plan(
        attention=shape.attention,
        tile_q=shape.tile_q,
        tile_kv=shape.tile_kv,
        tile_v=shape.tile_v,
        q_source=shape.q_source,
        p_source=shape.p_source,
        rescale_threshold=rescale_threshold(spec, computes_in_fp16(spec)),
        in_fp16=computes_in_fp16(spec),
        polynomial_exp2=_polynomial_exp2(spec, shape),
        cluster=shape.ctas,
        cta_group=shape.ctas,
        roles=roles,
        channels=_channels(shape, roles, tmem, smem["kv"].stages),
        smem=smem,
        tmem=tmem,
        shape=shape,
        p_stages=p_stages,
        p_in_s=_has_p_in_s(tmem),
        ring=ring_of(shape),
        staging_columns=staging_columns,
    )


def _has_p_in_s(tmem: MemoryMap) -> bool:
    return "p" in tmem and tmem["p"].reuses == "s"


def _polynomial_exp2(spec: Spec, shape: Shape) -> float:
    """It is for head dims at which the exp2 unit needs as long for a tile as the tensor core does, or longer."""
    asked, rates = spec.softmax.polynomial_exp2, ARCHITECTURES[spec.arch].rates
    if shape.attention.function == "relu":
        refuse_if_set(("softmax", "polynomial_exp2"), asked, "`function: relu` has no exponentials")
        return 0.0
    if asked is None:
        columns = shape.attention.padded_q + shape.o_columns * shape.row_threads
        return 1 / 8 if 2 * columns * rates.exponentials <= rates.flops else 0.0
    pairs = round(asked * _POLYNOMIAL_STEPS)
    if asked and not pairs:
        raise Refusal(
            ("softmax", "polynomial_exp2"),
            f"`softmax.polynomial_exp2` is rounded to sixteenths on {spec.arch}, and {asked:g} would have no effect",
            fixes=[Fix(("softmax",), {"polynomial_exp2": 1 / _POLYNOMIAL_STEPS})],
        )
    return pairs / _POLYNOMIAL_STEPS


def _roles(shape: Shape) -> tuple[Role, ...]:
    """FP8 is widened by a warpgroup. Two teams leave no registers for one, so there the spare warps do it."""
    a, (softmax, correction, other) = shape.attention, _registers(shape)
    correction_warp, deals = shape.teams * WARPGROUP_WARPS, a.order != "static"
    widen_warp, spare = correction_warp + WARPGROUP_WARPS, 2 - deals
    wideners = 0 if not a.kv_dtype else WARPGROUP_WARPS if shape.teams == 1 else spare
    mma_warp, idle = widen_warp + wideners, (spare - wideners) % WARPGROUP_WARPS
    threads = "one thread" if shape.row_threads == 1 else "two threads"
    finishing = "rescales O, and writes it out" if a.has_maximum else "writes O out"
    issuing = "issues Q K' and P V" if shape.ctas == 1 else "issues the pair's MMAs, or reports the second CTA's loads"
    widening = f"turns {'V' if a.q_dtype else 'K and V'} from FP8 into 16 bits, in the ring"
    roles = (
        Role("softmax", 0, correction_warp, softmax, f"turns S into P, {threads} to a row"),
        Role("correction", correction_warp, WARPGROUP_WARPS, correction, finishing),
        Role("widen", widen_warp, wideners, other, widening),
        Role("mma", mma_warp, 1, other, f"{issuing}; owns TMEM"),
        Role("load", mma_warp + 1, 1, other, "loads Q, K and V by TMA"),
        Role("deal", mma_warp + 2, int(deals), other, "draws the tiles, and posts them"),
        Role("idle", mma_warp + 2 + deals, idle, other, "fill the warpgroup, which gives up its registers together"),
    )
    return tuple(role for role in roles if role.warps)


def _registers(shape: Shape) -> tuple[int, int, int]:
    """Of a softmax thread, a correction thread and any other."""
    is_long = shape.tile_kv // shape.row_threads > 128
    if shape.teams == 2:
        return 200, 64, 48
    if shape.attention.kv_dtype:
        return (256, 80, 88) if is_long else (216, 104, 96)
    return (256, 112, 136) if is_long else (216, 128, 160)


def _channels(shape: Shape, roles: tuple[Role, ...], tmem: MemoryMap, kv_stages: int) -> tuple[Channel, ...]:
    """The counts are the leader's, where both CTAs of a pair signal. The kernel adds the second's reports of loads."""
    a, role, teams, ctas = shape.attention, {role.name: role for role in roles}, shape.teams, shape.ctas
    load, mma = Party(role["load"], "role"), Party(role["mma"], "role")
    softmax, correction = Party(role["softmax"], "thread", teams, ctas), Party(role["correction"], "thread", ctas=ctas)
    factor = Channel("factor", teams, Party(role["softmax"], "thread", teams), Party(role["correction"], "thread"))
    kv = Channel("kv", kv_stages, load, mma)
    return (
        *(dealing_channels(a, role["deal"], role["load"].end_warp, ctas) if "deal" in role else ()),
        Channel("q", teams, load, mma),
        *[Channel("q_copy", teams, mma, mma)] * ("q" in tmem),
        *(widened_by(Party(role["widen"], "warp"), kv) if a.kv_dtype else [kv]),
        # With P inside it, an S is in use until the P V that reads it has finished.
        Channel("s", tmem["s"].stages, mma, mma if _has_p_in_s(tmem) else softmax),
        Channel("p", (tmem["p"].stages if "p" in tmem else teams) * shape.p_parts, softmax, mma),
        *[factor] * (not a.pointwise),
        Channel("o", teams, mma, correction),
    )
