"""Rules that both Hopper families share."""

from dataclasses import dataclass

from ...model.allocator import Request
from ...model.attention import Attention
from ...model.hardware import MMA_MAX_N
from ...model.plan import Plan
from ...model.rules import choose, refuse_if_set
from ...model.warps import Channel, Party, Role
from ...spec.errors import Fix, Refusal
from ...spec.schema import Spec

TEAM_ROWS = 64  # of one wgmma
JOB_STAGES = 8  # enough for tiles of one step each to fill the rings
HARDWARE_SOFTCAP = 64  # up to this cap, the error of Hopper's tanh moves no logit by 1e-3


@dataclass(frozen=True, kw_only=True)
class HopperPlan(Plan):
    @property
    def moves_registers(self) -> bool:
        """Whether the roles trade registers, with setmaxnreg."""
        return len({role.registers for role in self.roles}) > 1

    @property
    def starts_early(self) -> bool:
        return self.attention.decode or self.attention.order != "static"


@dataclass(frozen=True, kw_only=True)
class ForwardPlan(HopperPlan):
    @property
    def gathers(self) -> bool:
        return self.attention.ragged_keys or self.attention.planned or self.attention.mask.indices

    @property
    def hardware_tanh(self) -> bool:
        return self.attention.score is None and (self.attention.softcap or 0) <= HARDWARE_SOFTCAP


def is_wide(attention: Attention) -> bool:
    return max(attention.head_dim_qk, attention.head_dim_v) > MMA_MAX_N


def refuse_blackwell_keys(spec: Spec) -> None:
    if spec.tmem.regions:
        raise Refusal(("tmem",), "sm_90a has no TMEM", fixes=[Fix((), {"tmem": None}), Fix((), {"arch": "sm_100a"})])
    refuse_if_set(("tiler", "v"), spec.tiler.v, "sm_90a always covers V whole")
    refuse_if_set(("softmax", "polynomial_exp2"), spec.softmax.polynomial_exp2, "only sm_100a has it")


def cluster_size(spec: Spec, attention: Attention, wanted: int) -> int:
    """Two CTAs can share loads only where both walk the same keys of a dense tensor."""
    if attention.ragged_keys or attention.splits_keys:
        where = "with a ragged batch, a cache, decode or a planned order"
        return choose(("schedule", "cluster"), spec.schedule.cluster, [1], where)[0]
    return choose(("schedule", "cluster"), spec.schedule.cluster, [wanted, 3 - wanted], "on sm_90a")[0]


def dealing_channels(attention: Attention, roles: tuple[Role, ...], load_warps: int, cluster: int) -> list[Channel]:
    """A warp of the load role posts each tile to `load_warps` others and to every later role.

    Where it draws its jobs, `due` tells it when, and `ticket` passes them to the second CTA of a cluster.
    """
    load, one = roles[0], Party(roles[0], "role")
    readers = Role("all", 0, load_warps + roles[-1].end_warp - load.end_warp, 0, "")
    drawn = attention.order != "static"
    return [
        Channel("job", JOB_STAGES, one, Party(readers, "warp")),
        *[Channel("due", JOB_STAGES, one, one)] * drawn,
        *[Channel("ticket", 1, one, one)] * (drawn and cluster > 1),
    ]


def job_words(attention: Attention) -> int:
    """Room for a tile and its sequence."""
    return 12 + attention.listed


def board_request(attention: Attention) -> Request:
    """The tiles that are posted, and a last word for a cluster's ticket."""
    return Request("board", 4 * (JOB_STAGES * job_words(attention) + 1), ("smem", "kv"), align=16)
