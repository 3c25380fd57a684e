"""Hopper, for a few rows against an FP8 cache."""

from ..family import Family, with_helpers
from .planner import plan_thin

FAMILY = Family(
    name="sm90_thin",
    serves=lambda attention: attention.thin,
    kernels=lambda spec, attention: with_helpers(plan_thin(spec, attention)),
    knobs={("tiler", "q"): (16, 64), ("tiler", "kv"): (32, 64, 128, 256), ("smem", "kv", "stages"): (2, 4, 6, 8)},
)
