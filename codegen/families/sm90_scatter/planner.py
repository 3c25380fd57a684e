"""Hopper's backward over chosen keys: a CTA holds dQ of one token's heads, and adds their dK and dV in L2."""

from dataclasses import dataclass

from ...model.allocator import MemoryMap, Request, place, round_up
from ...model.attention import Attention
from ...model.hardware import SMEM, SWIZZLE_ALIGN
from ...model.plan import Kernel
from ...model.rules import refuse_if_set
from ...model.warps import Role
from ...spec.errors import Fix, Refusal
from ...spec.schema import Backward, Spec
from ..backward import rules
from ..backward.rules import TEAM_WARPS, TEAMS, BackwardPlan, Sizes, scratch
from ..hopper.rules import TEAM_ROWS

STEP_KEYS = 64  # the rows of one wgmma, in dK and dV
BLOCK_COLUMNS = 64
SUM_COLUMNS = 32  # what two quads add at a time
NARROW_HEAD_DIM = 128  # up to here two CTAs share an SM


@dataclass(frozen=True, kw_only=True)
class ScatterPlan(BackwardPlan):
    deterministic: bool = False
    p_source: str = "smem"
    visits_unseeing_rows: bool = True
    ctas_an_sm: int

    @property
    def dq_columns(self) -> int:
        """What a team holds of dQ. Both make the middle block of an odd number."""
        return round_up(self.attention.padded_qk // TEAMS, BLOCK_COLUMNS)

    @property
    def sum_columns(self) -> tuple[int, int]:
        return _sum_columns(self.attention)


def plan_scatter(spec: Spec, attention: Attention) -> ScatterPlan:
    _refuse_keys(spec.backward or Backward())
    is_narrow = max(attention.head_dim_qk, attention.head_dim_v) <= NARROW_HEAD_DIM
    job = "gathers K and V, makes all five products, and adds dK and dV to the sums"
    return ScatterPlan(
        attention=attention,
        tile_q=TEAM_ROWS,
        tile_kv=STEP_KEYS,
        tile_v=attention.head_dim_v,
        ctas_an_sm=2 if is_narrow else 1,
        roles=(Role("derive", 0, TEAM_WARPS, 128 if is_narrow else 255, job),),
        channels=(),
        smem=_smem(attention),
        sizes=tuple(_sizes(attention).items()),
        scratch=(scratch("key_sums", "fp32", "key_rows", sum(_sum_columns(attention))),),
    )


def with_sums(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    return Kernel(name="clear_keys"), *kernels, Kernel(name="round_keys")


def _refuse_keys(asked: Backward) -> None:
    if asked.deterministic:
        message = "the backward of `mask.indices` cannot be deterministic: it adds dK and dV with atomics"
        raise Refusal(("backward", "deterministic"), message, fixes=[Fix(("backward",), {"deterministic": None})])
    refuse_if_set(("backward", "deterministic"), asked.deterministic, "with `mask.indices` the backward never is")
    step = f"with `mask.indices` a step is always {TEAM_ROWS} heads by {STEP_KEYS} keys"
    refuse_if_set(("backward", "tiler", "q"), asked.tiler.q, step)
    refuse_if_set(("backward", "tiler", "kv"), asked.tiler.kv, step)
    refuse_if_set(("backward", "stages"), asked.stages, "with `mask.indices` K and V take turns in one buffer")


def _sum_columns(attention: Attention) -> tuple[int, int]:
    """Of dK, and of dV after it."""
    return round_up(attention.head_dim_qk, SUM_COLUMNS), round_up(attention.head_dim_v, SUM_COLUMNS)


def _smem(attention: Attention) -> MemoryMap:
    elements = {
        "q": TEAM_ROWS * attention.padded_qk,
        "do": TEAM_ROWS * attention.padded_v,
        "kv": STEP_KEYS * max(attention.padded_qk, attention.padded_v),
        "p": TEAM_ROWS * STEP_KEYS,
        "ds": TEAM_ROWS * STEP_KEYS,
    }
    width = attention.element.bytes
    return place(SMEM, [Request(name, n * width, ("backward",), align=SWIZZLE_ALIGN) for name, n in elements.items()])


def _sizes(attention: Attention) -> Sizes:
    return {
        "q_tiles": rules.tile_counts(attention, TEAM_ROWS)["q_tiles"],
        "key_rows": f"heads_kv * {'tokens_k' if attention.packed_keys else 'batch * seq_k'}",
        "counters": "1",  # `prepare_rows` takes them, but no job here waits for another
    }
