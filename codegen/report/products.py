"""The five GEMMs of a backward step, which pairs one tile of queries with one of keys."""

import functools
from dataclasses import dataclass

from ..families.backward.fused.rules import FusedPlan
from ..families.backward.rules import TEAMS, BackwardPlan
from ..families.backward.scatter.rules import ScatterPlan
from ..families.backward.stored.rules import StoredPlan
from ..families.hopper.rules import TEAM_ROWS
from ..model.hardware import TMEM_LANES


@dataclass(frozen=True)
class Product:
    """It is made in `blocks` of `rows` by `columns`. The right operand is always read from SMEM."""

    name: str  # a prime marks a transpose
    blocks: int
    columns: int
    depth: int
    left_source: str = "smem"
    rows: int = TEAM_ROWS

    @property
    def flops(self) -> int:
        return 2 * self.blocks * self.rows * self.columns * self.depth

    @property
    def left_elements(self) -> int:
        return self.blocks * self.rows * self.depth

    @property
    def right_elements(self) -> int:
        """Each block reads them afresh."""
        return self.blocks * self.columns * self.depth


def products(plan: BackwardPlan) -> tuple[Product, ...]:
    return _on_blackwell(plan) if plan.tmem else _on_hopper(plan)


def _on_blackwell(plan: BackwardPlan) -> tuple[Product, ...]:
    a, whole = plan.attention, functools.partial(Product, rows=TMEM_LANES)
    if isinstance(plan, FusedPlan):
        return (
            whole("S'", 1, plan.tile_q, a.depth_qk),
            whole("dP'", 1, plan.tile_q, plan.depth_v),
            whole("dV", 1, plan.depth_v, plan.tile_q, "tmem"),
            whole("dK", 1, a.depth_qk, plan.tile_q),
            whole("dQ", 1, a.depth_qk, plan.tile_kv),
        )
    if isinstance(plan, ScatterPlan):
        return (
            Product("S", 1, plan.tile_kv, a.depth_qk),
            Product("dP", 1, plan.tile_kv, plan.depth_v),
            whole("dV'", -(-a.head_dim_v // TMEM_LANES), plan.tile_kv, plan.tile_q),
            whole("dK'", -(-a.head_dim_qk // TMEM_LANES), plan.tile_kv, plan.tile_q),
            Product("dQ", a.padded_qk // plan.dq_columns, plan.dq_columns, plan.tile_kv),
        )
    assert isinstance(plan, StoredPlan)
    return (
        whole("S", 1, plan.tile_kv, a.padded_qk),
        whole("dP", 1, plan.tile_kv, a.padded_v),
        whole("dV", plan.v_slices, plan.tile_v, plan.tile_q),
        whole("dK", plan.slices_qk, plan.slice_qk, plan.tile_q),
        whole("dQ", plan.slices_qk, plan.slice_qk, plan.tile_kv),
    )


def _on_hopper(plan: BackwardPlan) -> tuple[Product, ...]:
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
