"""Hopper's backward over chosen keys: two teams in lockstep, with dQ in their registers."""

from ...model.attention import Attention
from ...model.warps import Role
from ...spec.schema import Spec
from ..backward.rules import TEAM_WARPS, asked_of_hopper
from ..backward.scatter import rules
from ..backward.scatter.rules import ScatterPlan


def plan_scatter(spec: Spec, attention: Attention) -> ScatterPlan:
    rules.refuse_keys(asked_of_hopper(spec))
    ctas, job = rules.ctas_an_sm(attention), "gathers K and V, makes all five products, and adds dK and dV to the sums"
    return ScatterPlan(
        attention=attention,
        tile_v=attention.head_dim_v,
        ctas_an_sm=ctas,
        roles=(Role("derive", 0, TEAM_WARPS, 128 if ctas > 1 else 255, job),),
        channels=(),
        smem=rules.scatter_smem(attention),
        sizes=tuple(rules.scatter_sizes(attention).items()),
        scratch=rules.scatter_scratch(attention),
    )
