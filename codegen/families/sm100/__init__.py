"""Blackwell."""

from ..family import Family, with_helpers
from .planner import plan_sm100

FAMILY = Family(
    name="sm100",
    serves=lambda attention: True,
    kernels=lambda spec, attention: with_helpers(plan_sm100(spec, attention)),
    knobs={
        ("schedule", "cta_group"): (1, 2),
        ("tiler", "q"): (64, 128, 256),
        ("tiler", "kv"): (64, 96, 128, 192),
        ("softmax", "polynomial_exp2"): (0.0, 0.125, 0.25, 0.375),
        ("operands", "p"): ("tmem", "smem"),
        ("operands", "q"): ("tmem",),
        ("tmem", "s", "stages"): (1, 2, 3),
        ("smem", "kv", "stages"): (2, 3, 4, 6, 8),
    },
)
