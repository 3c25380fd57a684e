"""Hopper's backward over chosen keys."""

from ..backward.rules import with_small_kernels
from ..family import Family
from .planner import plan_scatter, with_sums

FAMILY = Family(
    name="sm90_scatter",
    serves=lambda attention: attention.mask.indices,
    kernels=lambda spec, attention: with_sums(with_small_kernels(plan_scatter(spec, attention), share_rows="q_tiles")),
    knobs={},
)
