"""The kernel families. Their planners decide every number and every rule, and their templates only write it down."""

from collections.abc import Callable

from ..model.arguments import Argument, forward_arguments
from ..model.attention import Attention, read_attention
from ..model.program import Direction, Program
from ..spec.schema import Arch, Spec
from . import sm90, sm90_wide, sm100
from .family import Family

# Of each list, exactly one serves a given attention.
FAMILIES: dict[tuple[Arch, Direction], tuple[Family, ...]] = {
    ("sm_90a", "forward"): (sm90.FAMILY, sm90_wide.FAMILY),
    ("sm_100a", "forward"): (sm100.FAMILY,),
}
ARGUMENTS: dict[Direction, Callable[[Attention], tuple[Argument, ...]]] = {"forward": forward_arguments}


def family_of(attention: Attention, direction: Direction) -> Family:
    (family,) = (each for each in FAMILIES[attention.arch, direction] if each.serves(attention))
    return family


def make_program(spec: Spec, direction: Direction = "forward") -> Program:
    """The program for `spec`, or a `Refusal`."""
    attention = read_attention(spec)
    family = family_of(attention, direction)
    return Program(attention, direction, family.name, ARGUMENTS[direction](attention), family.kernels(spec, attention))
