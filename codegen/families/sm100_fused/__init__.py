"""Blackwell's backward up to head_dim 128."""

from ..backward.rules import is_narrow, with_small_kernels
from ..family import Family
from .planner import plan_fused

FAMILY = Family(
    name="sm100_fused",
    serves=lambda attention: is_narrow(attention) and not attention.mask.indices,
    kernels=lambda spec, attention: with_small_kernels(plan_fused(spec, attention), share_rows="k_tiles"),
    knobs={
        ("backward", "stages"): (2, 3, 4),
        ("backward", "tmem", "p", "reuses"): ("s",),
        ("backward", "tmem", "dq", "reuses"): ("dp",),
    },
)
