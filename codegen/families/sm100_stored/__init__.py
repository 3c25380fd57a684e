"""Blackwell's backward above head_dim 128."""

from ..backward.rules import is_narrow, with_small_kernels
from ..family import Family
from .planner import plan_stored

FAMILY = Family(
    name="sm100_stored",
    serves=lambda attention: not is_narrow(attention) and not attention.mask.indices,
    kernels=lambda spec, attention: with_small_kernels(plan_stored(spec, attention), share_rows="runs"),
    knobs={("backward", "stages"): (3, 4), ("backward", "tmem", "sums", "stages"): (1, 2)},
)
