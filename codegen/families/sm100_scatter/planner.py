"""Blackwell's backward over chosen keys: eight warps in lockstep, of which the first also issues the MMAs."""

from dataclasses import dataclass

from ...model.allocator import Request
from ...model.attention import Attention
from ...model.warps import Channel, Party, Role, barrier_requests
from ...spec.schema import Backward, Spec
from ..backward.rules import TEAM_WARPS
from ..backward.scatter import rules
from ..backward.scatter.rules import STEP_KEYS, ScatterPlan
from ..blackwell.regions import Need, place_regions
from ..sm100.shapes import WS_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Sm100ScatterPlan(ScatterPlan):
    @property
    def dq_columns(self) -> int:
        """Those of one MMA."""
        return next(columns for columns in WS_COLUMNS if self.attention.padded_qk % columns == 0)


def plan_scatter(spec: Spec, attention: Attention) -> ScatterPlan:
    rules.refuse_keys(spec.backward or Backward())
    ctas, job = rules.ctas_an_sm(attention), "gathers K and V, makes P and dS, and adds dK and dV to the sums"
    derive = Role("derive", 0, TEAM_WARPS, 128 if ctas > 1 else 255, job)
    channels = (Channel("product", 1, Party(derive, "role"), Party(derive, "thread")),)
    # With 64 rows, an accumulator takes half as many columns as it has.
    columns = {"dq": attention.padded_qk // 2, "s": STEP_KEYS // 2, "dp": STEP_KEYS // 2, "sums": STEP_KEYS}
    address = Request("tmem_address", 4, ("backward",), align=4)
    return Sm100ScatterPlan(
        attention=attention,
        tile_v=attention.head_dim_v,
        ctas_an_sm=ctas,
        roles=(derive,),
        channels=channels,
        smem=rules.scatter_smem(attention, *barrier_requests(channels), address),
        tmem=place_regions(spec, {name: Need(count) for name, count in columns.items()}, [1], "with `mask.indices`"),
        sizes=tuple(rules.scatter_sizes(attention).items()),
        scratch=rules.scatter_scratch(attention),
    )
