"""What a backward over chosen keys has on every architecture."""

from dataclasses import dataclass

from ....model.allocator import MemoryMap, Request, place, round_up
from ....model.arguments import Argument
from ....model.attention import Attention
from ....model.hardware import SMEM, SWIZZLE_ALIGN
from ....model.plan import Kernel
from ....model.rules import refuse_if_set
from ....spec.errors import Fix, Refusal
from ....spec.schema import Backward
from .. import rules
from ..rules import TEAMS, BackwardPlan, Sizes, scratch

JOB_HEADS = 64
STEP_KEYS = 64
BLOCK_COLUMNS = 64
SUM_COLUMNS = 32  # what two quads add at a time
NARROW_HEAD_DIM = 128  # up to here two CTAs share an SM


@dataclass(frozen=True, kw_only=True)
class ScatterPlan(BackwardPlan):
    deterministic: bool = False
    tile_q: int = JOB_HEADS
    tile_kv: int = STEP_KEYS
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


def with_sums(plan: ScatterPlan) -> tuple[Kernel, ...]:
    return Kernel(name="clear_keys"), *rules.with_small_kernels(plan, share_rows="q_tiles"), Kernel(name="round_keys")


def refuse_keys(asked: Backward) -> None:
    if asked.deterministic:
        message = "the backward of `mask.indices` cannot be deterministic: it adds dK and dV with atomics"
        raise Refusal(("backward", "deterministic"), message, fixes=[Fix(("backward",), {"deterministic": None})])
    refuse_if_set(("backward", "deterministic"), asked.deterministic, "with `mask.indices` the backward never is")
    step = f"with `mask.indices` a step is always {JOB_HEADS} heads by {STEP_KEYS} keys"
    refuse_if_set(("backward", "tiler", "q"), asked.tiler.q, step)
    refuse_if_set(("backward", "tiler", "kv"), asked.tiler.kv, step)
    refuse_if_set(("backward", "stages"), asked.stages, "with `mask.indices` K and V take turns in one buffer")


def _sum_columns(attention: Attention) -> tuple[int, int]:
    """Of dK, and of dV after it."""
    return round_up(attention.head_dim_qk, SUM_COLUMNS), round_up(attention.head_dim_v, SUM_COLUMNS)


def scatter_smem(attention: Attention, *others: Request) -> MemoryMap:
    elements = {
        "q": JOB_HEADS * attention.padded_qk,
        "do": JOB_HEADS * attention.padded_v,
        "kv": STEP_KEYS * max(attention.padded_qk, attention.padded_v),
        "p": JOB_HEADS * STEP_KEYS,
        "ds": JOB_HEADS * STEP_KEYS,
    }
    width = attention.element.bytes
    tiles = [Request(name, n * width, ("backward",), align=SWIZZLE_ALIGN) for name, n in elements.items()]
    return place(SMEM, [*tiles, *others])


def scatter_sizes(attention: Attention) -> Sizes:
    return {
        "q_tiles": rules.tile_counts(attention, JOB_HEADS)["q_tiles"],
        "key_rows": f"heads_kv * {'tokens_k' if attention.packed_keys else 'batch * seq_k'}",
        "counters": "1",  # `prepare_rows` takes them, but no job here waits for another
    }


def scatter_scratch(attention: Attention) -> tuple[Argument, ...]:
    return (scratch("key_sums", "fp32", "key_rows", sum(_sum_columns(attention))),)


def ctas_an_sm(attention: Attention) -> int:
    return 2 if attention.widest_head <= NARROW_HEAD_DIM else 1
