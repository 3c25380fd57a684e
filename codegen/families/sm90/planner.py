"""Hopper up to head_dim 256: one load warp, and teams of one warpgroup that each attend 64 rows."""

from dataclasses import dataclass

from ...model.allocator import MemoryMap, Request, check_fit, place, round_up
from ...model.attention import Attention
from ...model.hardware import SMEM, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.plan import Plan
from ...model.rules import computes_in_fp16, rescale_threshold
from ...model.warps import Channel, Party, Role, barrier_requests, widened_by
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..dealing import board_request, dealing_channels
from ..hopper.rules import MAX_KV_STAGES, TEAM_ROWS, ForwardPlan, cluster_size, refuse_blackwell_keys
from .shapes import SMALL_HEAD_DIM, Shape, fewer_keys, shapes_for

AMPLE_KV_STAGES = 4  # a K and a V in use, and the next two on their way
WIDENING_KV_STAGES = 6  # and two that are being widened
DEEP_KV_STAGES = 8  # past these, SMEM is better spent on a second Q for each team
LIGHT_SOFTMAX_HEAD_DIM = 128


@dataclass(frozen=True, kw_only=True)
class Sm90Plan(ForwardPlan):
    shape: Shape

    @property
    def teams(self) -> int:
        return self.shape.teams

    @property
    def takes_turns(self) -> bool:
        """Four teams keep the tensor cores busy without turns, and so do three with a light softmax on whole tiles.

        With P V in FP8, a team's GEMMs do not come in one run.
        """
        a = self.attention
        light = a.head_dim_v >= LIGHT_SOFTMAX_HEAD_DIM and a.score is None and not self.gathers
        return (self.teams == 2 and not self.fp8_pv) or (self.teams == 3 and not light)

    @property
    def padded_p(self) -> int:
        return round_up(self.tile_kv, self.attention.element.swizzle_columns)

    @property
    def loads_v(self) -> bool:
        return _loads_v(self.attention)

    @property
    def step_slots(self) -> int:
        """Slots of the ring that one step takes."""
        return 1 + self.loads_v

    @property
    def fp8_qk(self) -> bool:
        return bool(self.attention.q_dtype)

    @property
    def fp8_pv(self) -> bool:
        return self.shape.fp8_pv

    @property
    def qk_columns(self) -> int:
        return self.attention.depth_q * (1 + self.fp8_qk)

    @property
    def v_shift(self) -> int:
        """Bytes by which a V tile starts before its slot."""
        return self.tile_kv * (self.shape.padded_v - self.attention.padded_q) * self.fp8_qk

    @property
    def parts_pv(self) -> bool:
        """Whether one instruction would name more registers than a thread has at launch."""
        return bool(self.attention.kv_dtype) and self.teams > 1 and self.attention.head_dim_v > SMALL_HEAD_DIM

    @property
    def widen_ahead(self) -> int:
        return min(self.role("widen").registers // 12, 8)

    @property
    def staged(self) -> bool:
        """Whether O leaves through SMEM and TMA, and not straight from registers."""
        return "o" in self.smem

    @property
    def listed_blocks(self) -> int:
        return self.teams if self.attention.listed and self.cluster == 1 else 1

    @property
    def stages_bias(self) -> bool:
        return "bias" in self.smem

    @property
    def prefetches_q(self) -> bool:
        return not (self.gathers or self.attention.decode) and self.channel("q").stages == self.teams

    @property
    def v_has_warp(self) -> bool:
        return _v_has_warp(self.attention, self.channel("kv").stages)

    @property
    def deals_teams(self) -> bool:
        return True

    @property
    def tiles_end_aligned(self) -> bool:
        a = self.attention
        return a.triangular and not (a.varlen or a.listed) and self.teams * self.cluster > 1

    @property
    def idle_steps(self) -> int:
        """How many steps a team may sit out: those past its diagonal, as far as the ring reaches from its last V."""
        a = self.attention
        if a.mask.right is None or a.decode or self.teams == 1:
            return 0
        past_diagonal = -(-(self.cluster * self.tile_q - TEAM_ROWS) // self.tile_kv)
        return min(past_diagonal, (self.channel("kv").stages - 2) // self.step_slots)


def plan_sm90(spec: Spec, attention: Attention) -> Sm90Plan:
    refuse_blackwell_keys(spec)
    shapes = shapes_for(spec, attention)
    # The first shape that leaves a ring deep enough to hide the loads, or else the first that fits at all.
    plans = (_plan(spec, attention, shape, least) for least in (AMPLE_KV_STAGES, 2) for shape in shapes)
    plan = next((plan for plan in plans if plan.smem.fits), None) or _plan(spec, attention, shapes[-1], 2)
    check_fit(plan.smem, ("smem", "kv") if spec.smem.kv.stages else ("tiler",), spec.arch, _smaller(spec, plan))
    return plan


def _plan(spec: Spec, attention: Attention, shape: Shape, least_stages: int) -> Sm90Plan:
    """Spends SMEM on `least_stages`, on staging O, on a deep ring, on more Q, and on more stages. It may not fit."""
    given = spec.smem.kv.stages
    if given and not 2 <= given <= MAX_KV_STAGES:
        message = f"`smem.kv.stages` must be from 2 to {MAX_KV_STAGES}: a turn reads two slots"
        raise Refusal(("smem", "kv", "stages"), message, fixes=[Fix(("smem", "kv"), {"stages": None})])
    if given and given % 2 and attention.q_dtype:
        message = "`smem.kv.stages` must be even with `q_dtype`, where K and V keep to slots of their own"
        raise Refusal(("smem", "kv", "stages"), message, fixes=[Fix(("smem", "kv"), {"stages": given - 1})])
    cluster, roles = cluster_size(spec, attention, wanted=1), _roles(shape)

    def channels(stages: int, q_stages: int) -> tuple[Channel, ...]:
        return _channels(attention, roles, shape, (q_stages, stages), cluster)

    def layout(stages: int, q_stages: int, staged: bool) -> MemoryMap:
        return place(SMEM, _requests(attention, shape, channels(stages, q_stages), staged))

    # A lone team always has two slots, since no other's turn hides the load of its next Q.
    least, q_stages = given or least_stages, max(shape.teams, 2)
    before_staging = given or (WIDENING_KV_STAGES if attention.kv_dtype else least)
    staged = attention.tiled_output and layout(before_staging, q_stages, True).fits
    if layout(given or DEEP_KV_STAGES, 2 * shape.teams, staged).fits:
        q_stages = 2 * shape.teams
    room = SMEM.capacity - (smallest := layout(least, q_stages, staged)).used
    stages = given or min(least + max(room, 0) // smallest["kv"].stride, MAX_KV_STAGES)
    if not given and _v_has_warp(attention, stages - 1) and stages > AMPLE_KV_STAGES:
        stages -= 1
    stages -= stages % 2 * bool(attention.q_dtype)
    in_fp16 = not shape.fp8_pv and computes_in_fp16(spec, q_in_registers=shape.q_source == "rmem")
    return Sm90Plan(
        attention=attention,
        shape=shape,
        tile_q=shape.tile_q,
        tile_kv=shape.tile_kv,
        tile_v=attention.head_dim_v,
        q_source=shape.q_source,
        p_source=shape.p_source,
        rescale_threshold=0.0 if shape.fp8_pv else rescale_threshold(spec, in_fp16),
        in_fp16=in_fp16,
        cluster=cluster,
        roles=roles,
        channels=channels(stages, q_stages),
        smem=layout(stages, q_stages, staged),
    )


def _roles(shape: Shape) -> tuple[Role, ...]:
    loading, attending, *widening = shape.registers
    load = Role("load", 0, WARPGROUP_WARPS, loading, "loads, and a warp that deals the tiles")
    job = "Q K', softmax, P V and the stores, 64 rows a team"
    attend = Role("attend", load.end_warp, shape.teams * WARPGROUP_WARPS, attending, job)
    widened = "V" if shape.attention.q_dtype else "K and V"
    job = "transposes V" if shape.fp8_pv else f"widens {widened} to 16 bits"
    return load, attend, *(Role("widen", attend.end_warp, WARPGROUP_WARPS, n, job) for n in widening)


def _loads_v(attention: Attention) -> bool:
    """A K that is multiplied as FP8 cannot also be a V of 16 bits."""
    return not attention.v_is_k or bool(attention.q_dtype)


def _v_has_warp(attention: Attention, stages: int) -> bool:
    """Pages and the ends of sequences are too much work for one warp. Two must keep to slots of their own."""
    return (attention.ragged_keys or attention.mask.indices) and _loads_v(attention) and stages % 2 == 0


def _channels(
    attention: Attention, roles: tuple[Role, ...], shape: Shape, stages: tuple[int, int], cluster: int
) -> tuple[Channel, ...]:
    (load, attend, *widen), (q_stages, kv_stages) = roles, stages
    readers = 2 + _v_has_warp(attention, kv_stages) + sum(role.warps for role in roles[1:])
    kv = Channel("kv", kv_stages, Party(load, "role"), Party(attend, "warp", ctas=cluster))
    return (
        *dealing_channels(attention, load, readers, cluster),
        Channel("q", q_stages, Party(load, "role"), Party(attend, "warp", teams=shape.teams)),
        *(widened_by(Party(widen[0], "warp"), kv) if widen else [kv]),
    )


def _requests(attention: Attention, shape: Shape, channels: tuple[Channel, ...], staged: bool) -> list[Request]:
    """The ring comes last, so that its depth moves nothing else."""
    q, kv = (channel for channel in channels if channel.name in ("q", "kv"))
    tiles = {"q": (TEAM_ROWS * attention.padded_q, q.stages)}
    if shape.p_source == "smem":
        tiles["p"] = TEAM_ROWS * round_up(shape.tile_kv, attention.element.swizzle_columns), shape.teams
    if staged:
        tiles["o"] = TEAM_ROWS // WARPGROUP_WARPS * attention.padded_v, WARPGROUP_WARPS * shape.teams
    if shape.stages_bias:
        tiles["bias"] = TEAM_ROWS * shape.tile_kv, shape.teams
    columns = attention.padded_q, shape.padded_v
    tiles["kv"] = shape.tile_kv * (sum(columns) // 2 if attention.q_dtype else max(columns)), kv.stages
    width = attention.element.bytes
    return [
        board_request(attention),
        *barrier_requests(channels),
        *(Request(name, size * width, ("smem", "kv"), n, SWIZZLE_ALIGN) for name, (size, n) in tiles.items()),
    ]


def _smaller(spec: Spec, plan: Plan) -> list[Fix]:
    return [
        *(Fix(("smem", "kv"), {"stages": n}) for n in range((spec.smem.kv.stages or 0) - 1, 1, -1)),
        *(Fix(("tiler",), {"kv": n}) for n in fewer_keys(plan.attention, plan.tile_kv)),
        Fix(("operands",), {"p": "rmem"}),
    ]
