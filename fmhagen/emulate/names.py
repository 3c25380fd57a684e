"""What a kernel calls its warps and barriers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

_MBARRIER_BYTES = 8
_WARP = 32
_WARPGROUP = 4


@dataclass(frozen=True)
class Names:
    roles: Mapping[str, Sequence[int]] = field(default_factory=dict)
    barriers: Mapping[int, str] = field(default_factory=dict)  # by offset in SMEM

    def role(self, warp: int) -> str:
        return next((f" ({role})" for role, warps in self.roles.items() if warp in warps), "")

    def barrier(self, offset: int) -> str:
        name = self.barriers.get(offset)
        return f"mbarrier {name}" if name else f"the mbarrier at SMEM byte {offset}"


def names_in(constants: Mapping[str, int]) -> Names:
    """From a generated module's constants: each role's first warp, and the SMEM map."""
    return Names(_roles(constants), _barriers(constants))


def _roles(constants: Mapping[str, int]) -> dict[str, Sequence[int]]:
    starts = sorted((first, name) for name, first in constants.items() if name.endswith("_WARP"))
    roles: dict[str, Sequence[int]] = {}
    last = starts[-1][0] if starts else 0
    # A role that starts a warpgroup fills the CTA. Any other is one warp, with idle ones after it.
    after = last + 1 if last % _WARPGROUP else constants.get("THREADS", 0) // _WARP
    for (first, name), (end, _) in pairwise([*starts, (after, "")]):
        role, teams = name.removesuffix("_WARP").lower(), range(first, end, _WARPGROUP)
        for team, warp in enumerate(teams):
            roles[f"{role} {team}" if len(teams) > 1 else role] = range(warp, min(warp + _WARPGROUP, end))
    return roles


def _barriers(constants: Mapping[str, int]) -> dict[int, str]:
    regions = sorted((offset, name) for name, offset in constants.items() if name.startswith("SMEM_"))
    barriers: dict[int, str] = {}
    for (start, name), (end, _) in pairwise(regions):
        if name.endswith("_BARRIERS"):
            channel = name.removeprefix("SMEM_").removesuffix("_BARRIERS").lower()
            stages = range((end - start) // (2 * _MBARRIER_BYTES))
            labels = [f"{channel}.{side}[{stage}]" for side in ("full", "empty") for stage in stages]
            barriers |= {start + i * _MBARRIER_BYTES: label for i, label in enumerate(labels)}
    return barriers
