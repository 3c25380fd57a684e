"""The tiles and operand sources that a spec leaves open, and which of them a thread has the registers for."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from ...model.allocator import round_up
from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N
from ...model.rules import choose, computes_in_fp16
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec
from ..hopper.rules import TEAM_ROWS
from ..pattern import MASK_KEYS

# Registers of a load thread and of a team's thread, by the number of teams. Together they are what the launch gets.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
# The same beside a warpgroup that widens FP8, and then those of its threads.
WIDENING_REGISTERS = {1: (96, 248, 96), 2: (32, 224, 32), 3: (24, 144, 24)}
FP8_PV_REGISTERS = (24, 232, 24)
FP8_PV_HEAD_DIM = 192  # up to here the softmax holds a step back, and P V gains nothing from FP8
FP8_PV_KEYS = 128  # as many as make a row of a transposed V
WIDENED_ROWS = 32  # that this warpgroup takes at a time
SPARE_REGISTERS = 32  # that a team needs beside its operands; ptxas keeps the first 24 free of wgmma operands
BUSY_SPARE_REGISTERS = 48
TINY_HEAD_DIM = 16  # up to here ptxas spills with 128 keys a step, though the operands are few
SMALL_HEAD_DIM = 128
NARROW_WINDOW = 1024  # keys; below it, the masked edges of long KV tiles are a large part of the work


@dataclass(frozen=True)
class Shape:
    attention: Attention
    tile_q: int
    tile_kv: int
    q_source: str
    p_source: str
    fp8_pv: bool = False

    @property
    def teams(self) -> int:
        return self.tile_q // TEAM_ROWS

    @property
    def registers(self) -> tuple[int, ...]:
        """Of a thread of each role."""
        return FP8_PV_REGISTERS if self.fp8_pv else _registers(self.attention)[self.teams]

    @property
    def padded_v(self) -> int:
        """The 16-bit columns of a V tile as P V reads it."""
        a = self.attention
        return round_up(a.head_dim_v // (1 + self.fp8_pv), a.element.swizzle_columns)

    @property
    def stages_bias(self) -> bool:
        return _stages_bias(self.attention, self.tile_kv)

    def operand_registers(self, with_p: bool) -> int:
        """A thread holds half a column of S and O in fp32, and of P and Q in pairs."""
        q = self.attention.depth_q if self.q_source == "rmem" else 0
        return (self.tile_kv + self.attention.head_dim_v) // 2 + (self.tile_kv * with_p + q) // 4


def shapes_for(spec: Spec, attention: Attention) -> list[Shape]:
    """The fastest first."""
    in_fp8, others = _with_fp8_pv(spec, attention), _open_shapes(spec, attention)
    return in_fp8 + (_fitting_registers(spec, attention, others) if not (in_fp8 and spec.tiler.kv) else [])


def fewer_keys(attention: Attention, tile_kv: int) -> range:
    return range(tile_kv - attention.element.mma_depth, 0, -attention.element.mma_depth)


def _registers(attention: Attention) -> Mapping[int, tuple[int, ...]]:
    return WIDENING_REGISTERS if attention.kv_dtype else REGISTERS


def _with_fp8_pv(spec: Spec, a: Attention) -> list[Shape]:
    """P V runs in FP8 in one shape only. P then has no range to spare for a lagging maximum, or for a fixed one."""
    rows, keys = 2 * TEAM_ROWS, FP8_PV_KEYS
    plain = a.has_maximum and not (a.decode or a.looks_up or a.dropout or spec.softmax.rescale_threshold)
    given = {(spec.tiler.q, rows), (spec.tiler.kv, keys), (spec.operands.q, "smem"), (spec.operands.p, "rmem")}
    is_open = all(value in (None, wanted) for value, wanted in given) and (spec.tiler.kv or not _is_narrow(a))
    suits = a.q_dtype and a.head_dim_v > FP8_PV_HEAD_DIM and plain and is_open
    return [Shape(a, rows, keys, "smem", "rmem", fp8_pv=True)] if suits else []


def _is_narrow(attention: Attention) -> bool:
    mask = attention.mask
    return mask.left is not None and mask.right is not None and mask.left + mask.right < NARROW_WINDOW


def _open_shapes(spec: Spec, attention: Attention) -> list[Shape]:
    """Three teams hide each other's softmax best."""
    where = "on sm_90a" + " with FP8" * bool(attention.kv_dtype)
    rows = choose(("tiler", "q"), spec.tiler.q, [TEAM_ROWS * teams for teams in _registers(attention)], where)
    if not spec.tiler.q:
        rows = [TEAM_ROWS * teams for teams in range(_most_teams(spec, attention), 0, -1)]
    usual = [96, 128, 64] if attention.head_dim_v <= TINY_HEAD_DIM and not attention.decode else [128, 96, 64]
    usual = [keys for keys in usual if not attention.biased or _stages_bias(attention, keys)] or usual
    keys = [spec.tiler.kv] if spec.tiler.kv else [64] if _is_narrow(attention) else usual
    keys += [48] * (spec.tiler.q == 4 * TEAM_ROWS and not spec.tiler.kv)
    step = max(attention.page or 1, attention.element.mma_depth, MASK_KEYS * attention.looks_up)
    step = max(step, WIDENED_ROWS * bool(attention.kv_dtype))
    if max(keys) % step or max(keys) > MMA_MAX_N:
        message = f"`tiler.kv` must be a multiple of {step} up to {MMA_MAX_N} here, not {max(keys)}"
        raise Refusal(("tiler", "kv"), message, fixes=[Fix(("tiler",), {"kv": n}) for n in (128, 64)])
    q_sources = choose(("operands", "q"), spec.operands.q, ["smem", "rmem"], where)
    q_sources = q_sources[::-1] if _suits_fp16_q(spec, attention) else q_sources[:1]
    p_sources = choose(("operands", "p"), spec.operands.p, ["rmem", "smem"], where)[:1]
    return [Shape(attention, m, n, q, p) for m, q, n, p in product(rows, q_sources, keys, p_sources) if n % step == 0]


def _most_teams(spec: Spec, attention: Attention) -> int:
    """Three beside a widening warpgroup have room only for short steps, which slow the decodes of a mixed batch."""
    if attention.decode:
        return 1
    if attention.kv_dtype:
        return 3 if attention.widest_head <= TEAM_ROWS and attention.cache == "dense" else 2
    return 4 if _suits_four_teams(spec, attention) else 3


def _suits_fp16_q(spec: Spec, attention: Attention) -> bool:
    """In registers a bf16 Q is converted, so that an FP8 cache widens to fp16. A wider head has no room there."""
    small = attention.widest_head <= SMALL_HEAD_DIM
    return small and not attention.q_dtype and computes_in_fp16(spec, q_in_registers=True)


def _suits_four_teams(spec: Spec, attention: Attention) -> bool:
    """A ragged batch has many short tiles, and four teams work on the most at once. With a mask they would spill."""
    a = attention
    plain = not (a.adjusts_scores or a.masked or a.listed or a.dropout or a.kv_dtype or spec.operands.q)
    return a.planned and a.packed_keys and plain and a.widest_head <= TEAM_ROWS


def _stages_bias(attention: Attention, tile_kv: int) -> bool:
    return attention.mask.tensor == attention.dtype and tile_kv % attention.element.swizzle_columns == 0


def _fitting_registers(spec: Spec, attention: Attention, shapes: list[Shape]) -> list[Shape]:
    """Scores, windows and lengths keep more values alive, so the planner leaves them more room where it can.

    With FP8, windows and lengths get none, as its two teams lose more by shorter steps.
    A P in SMEM only passes through registers. It too gets room to do so all at once, where there is some.
    """
    bounded = attention.ragged_keys or attention.planned or attention.mask.left is not None
    busy = attention.adjusts_scores or attention.looks_up or attention.dropout or (bounded and not attention.kv_dtype)
    roomy = BUSY_SPARE_REGISTERS if busy and not _suits_four_teams(spec, attention) else SPARE_REGISTERS
    holds_p = shapes[0].p_source == "rmem"
    for spare, with_p in ((roomy, True), (SPARE_REGISTERS, True), (SPARE_REGISTERS, holds_p)):
        if fitting := [each for each in shapes if each.operand_registers(with_p) + spare <= each.registers[1]]:
            return fitting
    shape = shapes[-1]
    raise Refusal(
        ("tiler",) if spec.tiler.q or spec.tiler.kv else ("operands", "q"),
        f"a thread needs {shape.operand_registers(holds_p) + SPARE_REGISTERS} registers for a "
        f"{shape.tile_q} x {shape.tile_kv} tile, but has {shape.registers[1]}",
        fixes=[
            Fix(("operands",), {"q": "smem"}),
            *(Fix(("tiler",), {"kv": n}) for n in fewer_keys(attention, shape.tile_kv)),
            *(Fix(("tiler",), {"q": n}) for n in range(shape.tile_q - TEAM_ROWS, 0, -TEAM_ROWS)),
        ],
    )
