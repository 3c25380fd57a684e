"""Warp roles and the channels between them. Arrival counts follow from the roles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .allocator import Request
from .hardware import MBARRIER_BYTES, WARP


@dataclass(frozen=True)
class Role:
    """Consecutive warps that run one function. `registers` is each thread's budget."""

    name: str
    first_warp: int
    warps: int
    registers: int
    job: str

    @property
    def end_warp(self) -> int:
        return self.first_warp + self.warps

    @property
    def threads(self) -> int:
        return self.warps * WARP


@dataclass(frozen=True)
class Party:
    """Who signals one end of a channel, for each use of a slot.

    `each` says who arrives: every thread, one thread of every warp, or one in all (a TMA load or a tcgen05 commit).
    `teams` splits the role into groups that have slots of their own. `ctas` counts the CTAs whose role arrives here,
    and `times` the loads that fill one slot.
    """

    role: Role
    each: Literal["thread", "warp", "role"]
    teams: int = 1
    ctas: int = 1
    times: int = 1

    @property
    def arrivals(self) -> int:
        count = {"thread": self.role.threads, "warp": self.role.warps, "role": self.teams}[self.each]
        return count // self.teams * self.ctas * self.times


@dataclass(frozen=True)
class Channel:
    """A ring of `stages` slots, each with a barrier that says full and one that says empty.

    A landing stands `before` a ring and has no slots of its own, so its consumer signals that ring's full barriers.
    """

    name: str
    stages: int
    producer: Party
    consumer: Party
    before: str | None = None

    @property
    def barriers(self) -> str:
        """The name of its SMEM region."""
        return f"{self.name}_barriers"


def widened_by(widener: Party, ring: Channel) -> tuple[Channel, Channel]:
    """What becomes of a ring whose tiles land as FP8."""
    landing = Channel(f"{ring.name}_landed", ring.stages, ring.producer, widener, before=ring.name)
    return landing, replace(ring, producer=widener)


def barrier_requests(channels: Sequence[Channel]) -> list[Request]:
    return [
        Request(channel.barriers, 2 * channel.stages * MBARRIER_BYTES, ("smem", "kv"), align=MBARRIER_BYTES)
        for channel in channels
    ]
