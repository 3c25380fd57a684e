"""The kernel families. Their planners decide every number and every rule, and their templates only write it down."""

from collections.abc import Callable

from ..model.arguments import Argument, backward_arguments, forward_arguments
from ..model.attention import Attention, read_attention, read_differentiated
from ..model.program import Direction, Program
from ..spec.errors import Fix, Refusal
from ..spec.schema import Arch, Spec
from . import sm90, sm90_fused, sm90_scatter, sm90_stored, sm90_wide, sm100
from .family import Family

# Of each list that is not empty, exactly one serves a given attention.
FAMILIES: dict[tuple[Arch, Direction], tuple[Family, ...]] = {
    ("sm_90a", "forward"): (sm90.FAMILY, sm90_wide.FAMILY),
    ("sm_90a", "backward"): (sm90_fused.FAMILY, sm90_stored.FAMILY, sm90_scatter.FAMILY),
    ("sm_100a", "forward"): (sm100.FAMILY,),
    ("sm_100a", "backward"): (),
    ("sm_103a", "forward"): (sm100.FAMILY,),
    ("sm_103a", "backward"): (),
}
READERS: dict[Direction, Callable[[Spec], Attention]] = {"forward": read_attention, "backward": read_differentiated}
ARGUMENTS: dict[Direction, Callable[[Attention], tuple[Argument, ...]]] = {
    "forward": forward_arguments,
    "backward": backward_arguments,
}


def family_of(attention: Attention, direction: Direction) -> Family:
    if not (families := FAMILIES[attention.arch, direction]):
        raise Refusal((direction,), f"{attention.arch} has no {direction} yet", fixes=[Fix((), {direction: None})])
    (family,) = (each for each in families if each.serves(attention))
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
