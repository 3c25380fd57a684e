"""Blackwell's backward over chosen keys."""

from ..backward.scatter.rules import with_sums
from ..family import Family
from .planner import plan_scatter

FAMILY = Family(
    name="sm100_scatter",
    serves=lambda attention: attention.mask.indices,
    kernels=lambda spec, attention: with_sums(plan_scatter(spec, attention)),
    knobs={},
)
