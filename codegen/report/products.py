"""The five GEMMs of a backward step, which pairs one tile of queries with one of keys."""

from dataclasses import dataclass

from ..families.backward.rules import TEAMS, BackwardPlan
from ..families.hopper.rules import TEAM_ROWS
from ..families.sm90_fused.planner import FusedPlan
from ..families.sm90_scatter.planner import ScatterPlan
from ..families.sm90_stored.planner import StoredPlan


@dataclass(frozen=True)
class Product:
    """It is made in `blocks` of one team's rows by `columns`. The right operand is always read from SMEM."""

    name: str  # a prime marks a transpose
    blocks: int
    columns: int
    depth: int
    left_source: str = "smem"

    @property
    def flops(self) -> int:
        return 2 * self.blocks * TEAM_ROWS * self.columns * self.depth

    @property
    def left_elements(self) -> int:
        return self.blocks * TEAM_ROWS * self.depth

    @property
    def right_elements(self) -> int:
        """Each block reads them afresh."""
        return self.blocks * self.columns * self.depth


def products(plan: BackwardPlan) -> tuple[Product, ...]:
    a, row_blocks, key_blocks = plan.attention, plan.tile_q // TEAM_ROWS, plan.tile_kv // TEAM_ROWS
    if isinstance(plan, FusedPlan):
        return (
            Product("S'", key_blocks, plan.tile_q, a.depth_qk),
            Product("dP'", key_blocks, plan.tile_q, plan.depth_v),
            Product("dV", key_blocks, a.head_dim_v, plan.tile_q, "rmem"),
            Product("dK", key_blocks, a.head_dim_qk, plan.tile_q, "rmem"),
            Product("dQ", row_blocks * plan.padded_qk // TEAM_ROWS, TEAM_ROWS, plan.tile_kv),
        )
    if isinstance(plan, ScatterPlan):
        return (
            Product("S", TEAMS, plan.tile_kv // TEAMS, a.depth_qk),
            Product("dP", TEAMS, plan.tile_kv // TEAMS, plan.depth_v),
            Product("dV", a.padded_v // TEAM_ROWS, TEAM_ROWS, plan.tile_q),
            Product("dK", a.padded_qk // TEAM_ROWS, TEAM_ROWS, plan.tile_q),
            Product("dQ", TEAMS, plan.dq_columns, plan.tile_kv),
        )
    assert isinstance(plan, StoredPlan)
    return (
        Product("S", row_blocks, plan.tile_kv, a.depth_qk),
        Product("dP", row_blocks, plan.tile_kv, plan.depth_v),
        Product("dV", key_blocks * plan.v_slices, plan.tile_v, plan.tile_q),
        Product("dK", key_blocks * plan.slices_qk, plan.slice_qk, plan.tile_q),
        Product("dQ", row_blocks * plan.slices_qk, plan.slice_qk, plan.tile_kv),
    )
