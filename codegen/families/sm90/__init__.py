"""Hopper up to head_dim 256."""

from ..family import Family, with_helpers
from ..hopper.rules import is_wide
from .planner import plan_sm90

FAMILY = Family(
    name="sm90",
    serves=lambda attention: not (is_wide(attention) or attention.thin),
    kernels=lambda spec, attention: with_helpers(plan_sm90(spec, attention)),
    knobs={
        ("tiler", "q"): (64, 128, 192, 256),
        ("tiler", "kv"): (64, 80, 96, 128, 160, 192),
        ("schedule", "cluster"): (1, 2),
        ("operands", "q"): ("smem", "rmem"),
        ("operands", "p"): ("rmem", "smem"),
        ("smem", "kv", "stages"): (2, 3, 4, 6, 8),
    },
)
