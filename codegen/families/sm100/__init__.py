"""Blackwell."""

from ..family import Family, with_helpers
from .planner import plan_sm100

FAMILY = Family(
    name="sm100",
    serves=lambda attention: True,
    kernels=lambda spec, attention: with_helpers(plan_sm100(spec, attention)),
    knobs={
        ("tiler", "q"): (128, 256),
        ("tiler", "kv"): (64, 128),
        ("softmax", "polynomial_exp2"): (0.0, 0.125, 0.25, 0.375),
        ("operands", "p"): ("tmem", "smem"),
        ("tmem", "s", "stages"): (1, 2),
        ("smem", "kv", "stages"): (2, 3, 4, 6, 8),
    },
)
