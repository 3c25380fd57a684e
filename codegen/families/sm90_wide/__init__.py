"""Hopper at head_dim 512."""

from ..family import Family, with_helpers
from ..hopper.rules import is_wide
from .planner import plan_wide

FAMILY = Family(
    name="sm90_wide",
    serves=lambda attention: is_wide(attention) and not attention.thin,
    kernels=lambda spec, attention: with_helpers(plan_wide(spec, attention)),
    knobs={("schedule", "cluster"): (1, 2), ("smem", "kv", "stages"): (2, 3)},
)
