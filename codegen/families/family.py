"""What the registry knows of a family: kernels that share one barrier protocol, and so one set of templates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..model.attention import Attention
from ..model.plan import Kernel, Plan
from ..spec.errors import Key
from ..spec.schema import Spec

Knobs = Mapping[Key, tuple[object, ...]]


@dataclass(frozen=True)
class Family:
    name: str  # of its folder
    serves: Callable[[Attention], bool]
    kernels: Callable[[Spec, Attention], tuple[Kernel, ...]]  # plans them, or raises a Refusal
    knobs: Knobs  # what `tune` tries: keys that change how a kernel works, and not what it is given or returns


def with_helpers(plan: Plan) -> tuple[Kernel, ...]:
    """A forward kernel, after the one that orders a ragged batch and before the one that merges decode's splits."""
    sort, combine = Kernel(name="sort_sequences"), Kernel(name="combine")
    return (*[sort] * plan.attention.varlen, plan, *[combine] * plan.attention.decode)
