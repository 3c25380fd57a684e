"""Rules that both Hopper families share."""

from dataclasses import dataclass

from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N
from ...model.plan import Plan
from ...model.rules import choose, refuse_if_set
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec

TEAM_ROWS = 64  # of one wgmma
MAX_KV_STAGES = 16
WIDEST_V = 512
MLA_QK = 576
HARDWARE_SOFTCAP = 64  # up to this cap, the error of Hopper's tanh moves no logit by 1e-3


@dataclass(frozen=True, kw_only=True)
class HopperPlan(Plan):
    @property
    def moves_registers(self) -> bool:
        """Whether the roles trade registers, with setmaxnreg."""
        return len({role.registers for role in self.roles}) > 1


@dataclass(frozen=True, kw_only=True)
class ForwardPlan(HopperPlan):
    @property
    def gathers(self) -> bool:
        return self.attention.ragged_keys or self.attention.planned or self.attention.mask.indices

    @property
    def hardware_tanh(self) -> bool:
        return self.attention.score is None and (self.attention.softcap or 0) <= HARDWARE_SOFTCAP


def is_wide(attention: Attention) -> bool:
    return attention.widest_head > MMA_MAX_N


def check_head_dims(attention: Attention) -> None:
    if attention.head_dim_qk > MLA_QK or attention.head_dim_v > WIDEST_V:
        raise Refusal(("head_dim",), "sm_90a goes up to head_dim 512, and to {qk: 576, v: 512} where V is K")
    if attention.head_dim_qk > WIDEST_V and not attention.v_is_k:
        message = f"head_dim {attention.head_dim_qk}/{attention.head_dim_v} fits in SMEM only where V is K"
        raise Refusal(("head_dim",), message, fixes=[Fix(("operands",), {"v": "k"})])


def refuse_blackwell_keys(spec: Spec) -> None:
    if spec.tmem.regions:
        raise Refusal(("tmem",), "sm_90a has no TMEM", fixes=[Fix((), {"tmem": None}), Fix((), {"arch": "sm_100a"})])
    refuse_if_set(("tiler", "v"), spec.tiler.v, "sm_90a always covers V whole")
    refuse_if_set(("softmax", "polynomial_exp2"), spec.softmax.polynomial_exp2, "only Blackwell has it")
    refuse_if_set(("schedule", "cta_group"), spec.schedule.cta_group, "only Blackwell pairs CTAs on one MMA")


def cluster_size(spec: Spec, attention: Attention, wanted: int) -> int:
    """Two CTAs can share loads only where both walk the same keys of a dense tensor."""
    if attention.ragged_keys or attention.splits_keys:
        where = "with a ragged batch, a cache, decode or a planned order"
        return choose(("schedule", "cluster"), spec.schedule.cluster, [1], where)[0]
    return choose(("schedule", "cluster"), spec.schedule.cluster, [wanted, 3 - wanted], "on sm_90a")[0]
