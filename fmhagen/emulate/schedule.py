"""The orders in which the emulator lets a kernel's warps and MMAs run. One library serves them all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fmhagen.emulate.names import names_in


@dataclass(frozen=True)
class Schedule:
    name: str
    late_mma: bool = False  # an MMA runs only when no warp can move without it; otherwise as soon as it is issued
    held_warps: tuple[int, ...] = ()  # after each wait and signal, these move only when nothing else can


EAGER = Schedule("eager")
LATE = Schedule("late", late_mma=True)

current: ContextVar[Schedule] = ContextVar("schedule", default=EAGER)


def schedules(roles: Mapping[str, Sequence[int]]) -> list[Schedule]:
    """Eager MMAs, late MMAs, and each warp role held back in turn."""
    return [EAGER, LATE, *(Schedule(f"{role} held", held_warps=tuple(warps)) for role, warps in roles.items())]


def schedules_for(constants: Mapping[str, int]) -> list[Schedule]:
    return schedules(names_in(constants).roles)


@contextmanager
def under(schedule: Schedule) -> Iterator[None]:
    """Run the emulated launches of a block under this schedule."""
    token = current.set(schedule)
    try:
        yield
    finally:
        current.reset(token)
