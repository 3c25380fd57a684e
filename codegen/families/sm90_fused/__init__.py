"""Hopper's backward up to head_dim 128."""

from ..backward.rules import fuses, with_small_kernels
from ..family import Family
from .planner import plan_fused

FAMILY = Family(
    name="sm90_fused",
    serves=lambda attention: fuses(attention) and not attention.mask.indices,
    kernels=lambda spec, attention: with_small_kernels(plan_fused(spec, attention), share_rows="k_tiles"),
    knobs={("backward", "tiler", "q"): (64, 128), ("backward", "stages"): (2, 3)},
)
