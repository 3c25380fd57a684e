"""Which unit of an SM bounds a step: its work over its peak rate. Waits and the ends of tiles are left out."""

from dataclasses import dataclass

from ..families.backward.fused.rules import FusedPlan
from ..families.backward.rules import TEAMS, BackwardPlan
from ..families.backward.scatter.rules import ScatterPlan
from ..model.hardware import ARCHITECTURES, MMA_MAX_N
from ..model.plan import Plan
from ..spec.expressions import Apply, Expression
from .products import products

_SPECIAL_FUNCTIONS = {"exp": 1, "log": 1, "sqrt": 1, "/": 1, "tanh": 2}  # and their uses of the exp2 unit
_WEIGHTS = {"exp": 1, "sigmoid": 2, "relu": 0}  # likewise
_L2_ADD_BYTES = 14  # an SM's share of the fp32 additions that L2 does in a cycle


@dataclass(frozen=True)
class Estimate:
    cycles: dict[str, int]  # by unit
    useful_cycles: float  # of the tensor cores, less padding and the products that V's slices repeat

    @property
    def bounds(self) -> list[str]:
        """The busiest unit, and any that ties with it."""
        return [unit for unit, cycles in self.cycles.items() if cycles == max(self.cycles.values())]

    @property
    def share_of_peak(self) -> float:
        return self.useful_cycles / max(self.cycles.values())


def estimate(plan: Plan) -> Estimate:
    return _backward(plan) if isinstance(plan, BackwardPlan) else _forward(plan)


def _forward(plan: Plan) -> Estimate:
    a, rates, scores = plan.attention, ARCHITECTURES[plan.attention.arch].rates, plan.tile_q * plan.tile_kv
    stored, v_columns = a.kv_element.bytes, plan.pv_columns * plan.loads_v
    qk_rate, pv_rate = 1 + plan.fp8_qk, 1 + plan.fp8_pv
    loaded = stored * plan.tile_kv * (a.head_dim_qk + min(plan.tile_v, a.head_dim_v) * plan.loads_v)
    filled = stored * plan.tile_kv * (plan.qk_columns + v_columns)  # with zeros too
    if plan.widens_in_smem:  # what is widened or transposed is read, and written again
        moved = plan.tile_kv * (plan.qk_columns * (not plan.fp8_qk) + v_columns)
        filled += (stored + a.element.bytes // pv_rate) * moved
    cycles = {
        "tensor cores": 2 * scores * (plan.qk_columns / qk_rate + plan.pv_columns / pv_rate) / rates.flops,
        "exponentials": scores * (_exponentials(plan) - plan.polynomial_exp2) / rates.exponentials,
        "SMEM": (filled / plan.cta_group + _operand_bytes(plan)) / rates.smem_bytes,
        "L2": loaded / plan.cluster / rates.l2_bytes,
    }
    if a.decode:  # no other CTA has brought these keys into L2
        cycles["DRAM"] = loaded / rates.dram_bytes
    slices = -(-a.head_dim_v // plan.tile_v)
    useful = 2 * scores * (a.head_dim_qk / qk_rate + a.head_dim_v / pv_rate) / slices / rates.flops
    return Estimate({unit: round(count) for unit, count in cycles.items()}, useful)


def _backward(plan: BackwardPlan) -> Estimate:
    a, rates, scores = plan.attention, ARCHITECTURES[plan.attention.arch].rates, plan.tile_q * plan.tile_kv
    gemms, width = products(plan), a.element.bytes
    operands = width * sum(each.right_elements + each.left_elements * (each.left_source == "smem") for each in gemms)
    if isinstance(plan, FusedPlan):  # K and V stay, dS passes through SMEM, and on Hopper so does dQ, in fp32
        loaded, stored = width * plan.tile_q * (a.head_dim_qk + a.head_dim_v), 4 * plan.tile_q * plan.padded_qk
        staged, others = width * scores + 2 * stored * (not plan.tmem), {}
    elif isinstance(plan, ScatterPlan):  # Q and dO stay, P and dS pass through SMEM, and dK and dV leave from registers
        loaded, stored = width * plan.tile_kv * (a.head_dim_qk + a.head_dim_v), 4 * plan.tile_kv * sum(plan.sum_columns)
        staged, others = 2 * width * scores, {"additions in L2": stored / _L2_ADD_BYTES}
    else:  # every operand is loaded, the right one once for both teams. A chunk's P and dS are too large for L2
        loaded = width * sum(each.left_elements + each.right_elements // (1 if plan.tmem else TEAMS) for each in gemms)
        stored = 2 * width * scores
        staged, others = 2 * stored, {"DRAM": (stored + 3 * width * scores) / rates.dram_bytes}
    cycles = {
        "tensor cores": sum(each.flops for each in gemms) / rates.flops,
        "exponentials": scores * _exponentials(plan) / rates.exponentials,
        "SMEM": (loaded + operands + staged) / rates.smem_bytes,
        "L2": (loaded + stored) / rates.l2_bytes,
        **others,
    }
    useful = 2 * scores * (3 * a.head_dim_qk + 2 * a.head_dim_v) / rates.flops
    return Estimate({unit: round(count) for unit, count in cycles.items()}, useful)


def _exponentials(plan: Plan) -> int:
    """For each score."""
    a, tanh = plan.attention, 1 if plan.hardware_tanh else _SPECIAL_FUNCTIONS["tanh"]
    return _WEIGHTS[a.function] + tanh * bool(a.softcap) + _special_functions(a.score)


def _operand_bytes(plan: Plan) -> int:
    """What the MMAs read from SMEM. A P there is written once, and read by each MMA that it takes to cover V."""
    head_dim = plan.qk_columns // (2 if plan.fp8_qk else 1)  # in 16-bit columns
    mmas = -(-plan.tile_q // ARCHITECTURES[plan.attention.arch].mma_rows)  # each reads K and V afresh
    kv = mmas * plan.tile_kv * (head_dim + plan.pv_columns // (1 + plan.fp8_pv)) // plan.cta_group
    q = plan.tile_q * head_dim * (plan.q_source == "smem")
    p = plan.tile_q * plan.tile_kv * (1 + -(-plan.pv_columns // MMA_MAX_N)) * (plan.p_source == "smem")
    return plan.attention.element.bytes * (kv + q + p)


def _special_functions(score: Expression | None) -> int:
    if not isinstance(score, Apply):
        return 0
    return _SPECIAL_FUNCTIONS.get(score.operation, 0) + sum(map(_special_functions, score.arguments))
