"""The kernel families. Their planners decide every number and every rule, and their templates only write it down."""

from collections.abc import Callable

from ..model.arguments import Argument, backward_arguments, forward_arguments
from ..model.attention import Attention, read_attention, read_differentiated
from ..model.program import Direction, Program
from ..spec.schema import Arch, Spec
from . import (
    sm90,
    sm90_fused,
    sm90_scatter,
    sm90_stored,
    sm90_thin,
    sm90_wide,
    sm100,
    sm100_fused,
    sm100_scatter,
    sm100_stored,
)
from .family import Family

_BLACKWELL_BACKWARD = (sm100_fused.FAMILY, sm100_stored.FAMILY, sm100_scatter.FAMILY)

# Of each list, exactly one serves a given attention.
FAMILIES: dict[tuple[Arch, Direction], tuple[Family, ...]] = {
    ("sm_90a", "forward"): (sm90.FAMILY, sm90_wide.FAMILY, sm90_thin.FAMILY),
    ("sm_90a", "backward"): (sm90_fused.FAMILY, sm90_stored.FAMILY, sm90_scatter.FAMILY),
    ("sm_100a", "forward"): (sm100.FAMILY,),
    ("sm_100a", "backward"): _BLACKWELL_BACKWARD,
    ("sm_103a", "forward"): (sm100.FAMILY,),
    ("sm_103a", "backward"): _BLACKWELL_BACKWARD,
}
READERS: dict[Direction, Callable[[Spec], Attention]] = {"forward": read_attention, "backward": read_differentiated}
ARGUMENTS: dict[Direction, Callable[[Attention], tuple[Argument, ...]]] = {
    "forward": forward_arguments,
    "backward": backward_arguments,
}


def family_of(attention: Attention, direction: Direction) -> Family:
    (family,) = (each for each in FAMILIES[attention.arch, direction] if each.serves(attention))
    return family


def make_program(spec: Spec, direction: Direction = "forward") -> Program:
    """The program for `spec`, or a `Refusal`."""
    attention = READERS[direction](spec)
    family = family_of(attention, direction)
    kernels = family.kernels(spec, attention)
    scratch = (argument for kernel in kernels for argument in kernel.scratch)
    return Program(attention, direction, family.name, (*ARGUMENTS[direction](attention), *scratch), kernels)


def make_programs(spec: Spec) -> tuple[Program, ...]:
    """All that `spec` asks for, the forward first."""
    forward = make_program(spec)
    return (forward, make_program(spec, "backward")) if spec.backward else (forward,)
