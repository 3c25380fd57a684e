"""Rules that both Hopper families share."""

from dataclasses import dataclass

from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N
from ...model.plan import Plan
from ...model.rules import choose, refuse_if_set
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec

TEAM_ROWS = 64  # of one wgmma


@dataclass(frozen=True, kw_only=True)
class HopperPlan(Plan):
    @property
    def moves_registers(self) -> bool:
        """Whether the roles trade registers, with setmaxnreg."""
        return len({role.registers for role in self.roles}) > 1

    @property
    def starts_early(self) -> bool:
        return self.attention.decode


def is_wide(attention: Attention) -> bool:
    return max(attention.head_dim_qk, attention.head_dim_v) > MMA_MAX_N


def refuse_blackwell_keys(spec: Spec) -> None:
    if spec.tmem.regions:
        raise Refusal(("tmem",), "sm_90a has no TMEM", fixes=[Fix((), {"tmem": None}), Fix((), {"arch": "sm_100a"})])
    refuse_if_set(("tiler", "v"), spec.tiler.v, "sm_90a always covers V whole")
    refuse_if_set(("softmax", "polynomial_exp2"), spec.softmax.polynomial_exp2, "only sm_100a has it")


def cluster_size(spec: Spec, attention: Attention, wanted: int) -> int:
    """Two CTAs can share loads only where both walk the same keys of a dense tensor."""
    if attention.ragged_keys or attention.decode:
        where = "with a ragged batch, a cache or decode"
        return choose(("schedule", "cluster"), spec.schedule.cluster, [1], where)[0]
    return choose(("schedule", "cluster"), spec.schedule.cluster, [wanted, 3 - wanted], "on sm_90a")[0]
