"""Hopper up to head_dim 256: one load warp, and teams of one warpgroup that each attend 64 rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from ...model.allocator import MemoryMap, Request, check_fit, place, round_up
from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N, SMEM, SWIZZLE_ALIGN, WARPGROUP_WARPS
from ...model.plan import Plan
from ...model.rules import choose, computes_in_fp16, rescale_threshold
from ...model.warps import Channel, Party, Role, barrier_requests, widened_by
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..dealing import board_request, dealing_channels
from ..hopper.rules import TEAM_ROWS, ForwardPlan, cluster_size, refuse_blackwell_keys
from ..pattern import MASK_KEYS

# Registers of a load thread and of a team's thread, by the number of teams. Together they are what the launch gets.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
# The same beside a warpgroup that widens FP8, and then those of its threads.
WIDENING_REGISTERS = {1: (96, 248, 96), 2: (32, 224, 32), 3: (24, 144, 24)}
WIDENED_ROWS = 32  # that this warpgroup takes at a time
SPARE_REGISTERS = 32  # that a team needs beside its operands; ptxas keeps the first 24 free of wgmma operands
BUSY_SPARE_REGISTERS = 48
AMPLE_KV_STAGES = 4  # a K and a V in use, and the next two on their way
WIDENING_KV_STAGES = 6  # and two that are being widened
DEEP_KV_STAGES = 8  # past these, SMEM is better spent on a second Q for each team
MAX_KV_STAGES = 16
LIGHT_SOFTMAX_HEAD_DIM = 128
TINY_HEAD_DIM = 16  # up to here ptxas spills with 128 keys a step, though the operands are few
PART_COLUMNS = 128
NARROW_WINDOW = 1024  # keys; below it, the masked edges of long KV tiles are a large part of the work


@dataclass(frozen=True)
class Shape:
    tile_q: int
    tile_kv: int
    q_source: str
    p_source: str

    @property
    def teams(self) -> int:
        return self.tile_q // TEAM_ROWS

    def registers(self, attention: Attention) -> int:
        return _registers(attention)[self.teams][1]

    def operand_registers(self, attention: Attention, with_p: bool) -> int:
        """A thread holds half a column of S and O in fp32, and of P and Q in pairs."""
        q = attention.depth_q if self.q_source == "rmem" else 0
        return (self.tile_kv + attention.head_dim_v) // 2 + (self.tile_kv * with_p + q) // 4


@dataclass(frozen=True, kw_only=True)
class Sm90Plan(ForwardPlan):
    @property
    def teams(self) -> int:
        return self.tile_q // TEAM_ROWS

    @property
    def takes_turns(self) -> bool:
        """Four teams keep the tensor cores busy without turns, and so do three with a light softmax on whole tiles."""
        a = self.attention
        light = a.head_dim_v >= LIGHT_SOFTMAX_HEAD_DIM and a.score is None and not self.gathers
        return self.teams == 2 or (self.teams == 3 and not light)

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
    def qk_columns(self) -> int:
        return self.attention.depth_q * (1 + self.fp8_qk)

    @property
    def v_shift(self) -> int:
        """Bytes by which a V tile starts before its slot."""
        return self.tile_kv * (self.attention.padded_v - self.attention.padded_q) * self.fp8_qk

    @property
    def parts_pv(self) -> bool:
        """Whether one instruction would name more registers than a thread has at launch."""
        return bool(self.attention.kv_dtype) and self.teams > 1 and self.attention.head_dim_v > PART_COLUMNS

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
    shapes = _fitting_registers(spec, attention, _shapes(spec, attention))
    # The first shape that leaves a ring deep enough to hide the loads, or else the first that fits at all.
    plans = (_plan(spec, attention, shape, least) for least in (AMPLE_KV_STAGES, 2) for shape in shapes)
    plan = next((plan for plan in plans if plan.smem.fits), None) or _plan(spec, attention, shapes[-1], 2)
    check_fit(plan.smem, ("smem", "kv") if spec.smem.kv.stages else ("tiler",), spec.arch, _smaller(spec, plan))
    return plan


def _shapes(spec: Spec, attention: Attention) -> list[Shape]:
    """The shapes that the spec leaves open, the fastest first: three teams hide each other's softmax best."""
    where, mask = "on sm_90a" + " with FP8" * bool(attention.kv_dtype), attention.mask
    rows = choose(("tiler", "q"), spec.tiler.q, [TEAM_ROWS * teams for teams in _registers(attention)], where)
    if not spec.tiler.q:
        rows = [TEAM_ROWS] if attention.decode else [3 * TEAM_ROWS, 2 * TEAM_ROWS, TEAM_ROWS]
        rows = [4 * TEAM_ROWS] * _suits_four_teams(spec, attention) + rows
        rows = [each for each in rows if each <= _most_teams(attention) * TEAM_ROWS]
    narrow_window = mask.left is not None and mask.right is not None and mask.left + mask.right < NARROW_WINDOW
    usual = [96, 128, 64] if attention.head_dim_v <= TINY_HEAD_DIM and not attention.decode else [128, 96, 64]
    usual = [keys for keys in usual if not attention.biased or _stages_bias(attention, keys)] or usual
    keys = [spec.tiler.kv] if spec.tiler.kv else [64] if narrow_window else usual
    keys += [48] * (spec.tiler.q == 4 * TEAM_ROWS and not spec.tiler.kv)
    step = max(attention.page or 1, attention.element.mma_depth, MASK_KEYS * attention.looks_up)
    step = max(step, WIDENED_ROWS * bool(attention.kv_dtype))
    if max(keys) % step or max(keys) > MMA_MAX_N:
        message = f"`tiler.kv` must be a multiple of {step} up to {MMA_MAX_N} here, not {max(keys)}"
        raise Refusal(("tiler", "kv"), message, fixes=[Fix(("tiler",), {"kv": n}) for n in (128, 64)])
    sources = ["rmem", "smem"] if _suits_fp16_q(spec, attention) else ["smem", "rmem"]
    q_sources = choose(("operands", "q"), spec.operands.q, sources, where)[: 1 + (sources[0] == "rmem")]
    p_sources = choose(("operands", "p"), spec.operands.p, ["rmem", "smem"], where)[:1]
    return [Shape(m, n, q, p) for m, q, n, p in product(rows, q_sources, keys, p_sources) if n % step == 0]


def _most_teams(attention: Attention) -> int:
    """Three beside a widening warpgroup have room only for short steps, which slow the decodes of a mixed batch."""
    if not attention.kv_dtype:
        return max(REGISTERS)
    return 3 if max(attention.head_dim_qk, attention.head_dim_v) <= TEAM_ROWS and attention.cache == "dense" else 2


def _suits_fp16_q(spec: Spec, attention: Attention) -> bool:
    """In registers a bf16 Q is converted, so that an FP8 cache widens to fp16. A wider head has no room there."""
    small = max(attention.head_dim_qk, attention.head_dim_v) <= PART_COLUMNS
    return small and not attention.q_dtype and computes_in_fp16(spec, q_in_registers=True)


def _suits_four_teams(spec: Spec, attention: Attention) -> bool:
    """A ragged batch has many short tiles, and four teams work on the most at once. With a mask they would spill."""
    plain = not (
        attention.adjusts_scores or attention.masked or attention.listed or attention.dropout or spec.operands.q
    )
    small = max(attention.head_dim_qk, attention.head_dim_v) <= TEAM_ROWS
    return attention.planned and attention.packed_keys and plain and small and not attention.kv_dtype


def _fitting_registers(spec: Spec, attention: Attention, shapes: list[Shape]) -> list[Shape]:
    """Scores, windows and lengths keep more values alive, so the planner leaves them more room where it can.

    Not so lengths and windows with FP8, whose two teams lose more by shorter steps.
    A P in SMEM only passes through registers. It too gets room to do so all at once, where there is some.
    """
    bounded = attention.ragged_keys or attention.planned or attention.mask.left is not None
    busy = attention.adjusts_scores or attention.looks_up or attention.dropout or (bounded and not attention.kv_dtype)
    roomy = BUSY_SPARE_REGISTERS if busy and not _suits_four_teams(spec, attention) else SPARE_REGISTERS
    holds_p = shapes[0].p_source == "rmem"
    for spare, with_p in ((roomy, True), (SPARE_REGISTERS, True), (SPARE_REGISTERS, holds_p)):
        if fitting := [
            each for each in shapes if each.operand_registers(attention, with_p) + spare <= each.registers(attention)
        ]:
            return fitting
    shape = shapes[-1]
    raise Refusal(
        ("tiler",) if spec.tiler.q or spec.tiler.kv else ("operands", "q"),
        f"a thread needs {shape.operand_registers(attention, holds_p) + SPARE_REGISTERS} registers for a "
        f"{shape.tile_q} x {shape.tile_kv} tile, but has {shape.registers(attention)}",
        fixes=[
            Fix(("operands",), {"q": "smem"}),
            *(Fix(("tiler",), {"kv": n}) for n in _fewer_keys(attention, shape.tile_kv)),
            *(Fix(("tiler",), {"q": n}) for n in range(shape.tile_q - TEAM_ROWS, 0, -TEAM_ROWS)),
        ],
    )


def _plan(spec: Spec, attention: Attention, shape: Shape, least_stages: int) -> Sm90Plan:
    """Spends SMEM on `least_stages`, on staging O, on a deep ring, on more Q, and on more stages. It may not fit."""
    given = spec.smem.kv.stages
    if given and not 2 <= given <= MAX_KV_STAGES:
        message = f"`smem.kv.stages` must be from 2 to {MAX_KV_STAGES}: a turn reads two slots"
        raise Refusal(("smem", "kv", "stages"), message, fixes=[Fix(("smem", "kv"), {"stages": None})])
    if given and given % 2 and attention.q_dtype:
        message = "`smem.kv.stages` must be even with `q_dtype`, where K's tiles and V's differ in size"
        raise Refusal(("smem", "kv", "stages"), message, fixes=[Fix(("smem", "kv"), {"stages": given - 1})])
    cluster, roles = cluster_size(spec, attention, wanted=1), _roles(attention, shape)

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
    in_fp16 = computes_in_fp16(spec, q_in_registers=shape.q_source == "rmem")
    return Sm90Plan(
        attention=attention,
        tile_q=shape.tile_q,
        tile_kv=shape.tile_kv,
        tile_v=attention.head_dim_v,
        q_source=shape.q_source,
        p_source=shape.p_source,
        rescale_threshold=rescale_threshold(spec, in_fp16),
        in_fp16=in_fp16,
        cluster=cluster,
        roles=roles,
        channels=channels(stages, q_stages),
        smem=layout(stages, q_stages, staged),
    )


def _registers(attention: Attention) -> Mapping[int, tuple[int, ...]]:
    return WIDENING_REGISTERS if attention.kv_dtype else REGISTERS


def _roles(attention: Attention, shape: Shape) -> tuple[Role, ...]:
    loading, attending, *widening = _registers(attention)[shape.teams]
    load = Role("load", 0, WARPGROUP_WARPS, loading, "loads, and a warp that deals the tiles")
    job = "Q K', softmax, P V and the stores, 64 rows a team"
    attend = Role("attend", load.end_warp, shape.teams * WARPGROUP_WARPS, attending, job)
    return load, attend, *(Role("widen", attend.end_warp, WARPGROUP_WARPS, n, "FP8 to 16 bits") for n in widening)


def _loads_v(attention: Attention) -> bool:
    """A K that is multiplied as FP8 cannot also be a V of 16 bits."""
    return not attention.v_is_k or bool(attention.q_dtype)


def _stages_bias(attention: Attention, tile_kv: int) -> bool:
    return attention.mask.tensor == attention.dtype and tile_kv % attention.element.swizzle_columns == 0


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
    if _stages_bias(attention, shape.tile_kv):
        tiles["bias"] = TEAM_ROWS * shape.tile_kv, shape.teams
    columns = attention.padded_q, attention.padded_v
    tiles["kv"] = shape.tile_kv * (sum(columns) // 2 if attention.q_dtype else max(columns)), kv.stages
    width = attention.element.bytes
    return [
        board_request(attention),
        *barrier_requests(channels),
        *(Request(name, size * width, ("smem", "kv"), n, SWIZZLE_ALIGN) for name, (size, n) in tiles.items()),
    ]


def _fewer_keys(attention: Attention, tile_kv: int) -> range:
    return range(tile_kv - attention.element.mma_depth, 0, -attention.element.mma_depth)


def _smaller(spec: Spec, plan: Plan) -> list[Fix]:
    return [
        *(Fix(("smem", "kv"), {"stages": n}) for n in range((spec.smem.kv.stages or 0) - 1, 1, -1)),
        *(Fix(("tiler",), {"kv": n}) for n in _fewer_keys(plan.attention, plan.tile_kv)),
        Fix(("operands",), {"p": "rmem"}),
    ]
