"""Hopper's backward above head_dim 128."""

from ..backward.rules import fuses, with_small_kernels
from ..family import Family
from .planner import plan_stored

FAMILY = Family(
    name="sm90_stored",
    serves=lambda attention: not fuses(attention) and not attention.mask.indices,
    kernels=lambda spec, attention: with_small_kernels(plan_stored(spec, attention), share_rows="runs"),
    knobs={("backward", "tiler", "kv"): (128, 256), ("backward", "stages"): (3, 4)},
)
