"""Places regions in a memory: SMEM by bytes, TMEM by columns."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..spec.errors import Fix, Key, Refusal


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Memory:
    name: str
    unit: str
    capacity: int


class Lifetime(NamedTuple):
    """The first and last phase of a step in which a region is in use. The kernel's barriers keep phases in order."""

    first: int
    last: int

    def follows(self, other: "Lifetime") -> bool:
        return self.first > other.last

    def meets(self, other: "Lifetime") -> bool:
        return not (self.follows(other) or other.follows(self))


ALWAYS = Lifetime(0, sys.maxsize)


@dataclass(frozen=True)
class Request:
    """`stages` buffers of `size` each. `key` is where in the spec a refusal points."""

    name: str
    size: int
    key: Key
    stages: int = 1
    align: int = 1
    at: int | None = None
    reuses: str | None = None
    live: Lifetime = ALWAYS


@dataclass(frozen=True)
class Region:
    """Stage i is `[start + i * stride, start + i * stride + size)`."""

    name: str
    start: int
    size: int
    stages: int
    stride: int
    reuses: str | None = None

    @property
    def end(self) -> int:
        return self.start + (self.stages - 1) * self.stride + self.size

    @property
    def span(self) -> str:
        """For people. The stages of a region inside another lie apart."""
        if not self.reuses:
            return f"[{self.start}, {self.end})"
        return " and ".join(f"[{start}, {start + self.size})" for start in range(self.start, self.end, self.stride))

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.end and other.start < self.end

    def __str__(self) -> str:
        return f"{self.name} {self.span}"


@dataclass(frozen=True)
class MemoryMap:
    memory: Memory
    regions: tuple[Region, ...]  # by address

    def __getitem__(self, name: str) -> Region:
        return {region.name: region for region in self.regions}[name]

    def __contains__(self, name: str) -> bool:
        return any(region.name == name for region in self.regions)

    @property
    def used(self) -> int:
        return max(region.end for region in self.regions)

    @property
    def fits(self) -> bool:
        return self.used <= self.memory.capacity


def place(memory: Memory, requests: Sequence[Request]) -> MemoryMap:
    """Pinned regions go where they ask; the rest take the lowest free address, in order. The map may not fit.

    A guest, which `reuses` a host, must live after it, and has one stage inside each of the host's. Guests share
    addresses with each other only if their lifetimes do not meet. Nothing else is shared.
    """
    asked = {request.name: request for request in requests}
    for request in requests:
        _check(memory, request, asked)
    placed: dict[str, Region] = {}
    for request in sorted((request for request in requests if not request.reuses), key=lambda r: r.at is None):
        placed[request.name] = _place_apart(memory, request, list(placed.values()), asked)
    for request in sorted((request for request in requests if request.reuses), key=lambda r: r.at is None):
        rivals = [region for region in placed.values() if region.reuses and asked[region.name].live.meets(request.live)]
        placed[request.name] = _place_inside(memory, request, placed[str(request.reuses)], rivals)
    return MemoryMap(memory, tuple(sorted(placed.values(), key=lambda region: region.start)))


def allocate(memory: Memory, requests: Sequence[Request], arch: str, *, fixes: Sequence[Fix] = ()) -> MemoryMap:
    """`place`, refusing a map that does not fit. `fixes` are the edits to try then, the most wanted first."""
    layout = place(memory, requests)
    if not layout.fits:
        culprit = _past_the_end(layout).name
        check_fit(layout, next(request.key for request in requests if request.name == culprit), arch, fixes)
    return layout


def check_fit(layout: MemoryMap, key: Key, arch: str, fixes: Sequence[Fix] = ()) -> None:
    if layout.fits:
        return
    memory = layout.memory
    raise Refusal(
        key,
        f"{memory.name} needs {layout.used} {memory.unit}, but {arch} has {memory.capacity}",
        label=f"ends {_past_the_end(layout).end - memory.capacity} {memory.unit} past the limit",
        notes=["   ".join(str(region) for region in layout.regions if region.size > memory.capacity // 100)],
        fixes=fixes,
        memory=memory.name,
    )


def _past_the_end(layout: MemoryMap) -> Region:
    return next(region for region in layout.regions if region.end > layout.memory.capacity)


def _may_reuse(guest: Request, host: Request | None) -> bool:
    return host is not None and not host.reuses and guest.live.follows(host.live)


def _check(memory: Memory, request: Request, asked: Mapping[str, Request]) -> None:
    if request.reuses and not _may_reuse(request, asked.get(request.reuses)):
        raise Refusal(
            (*request.key, "reuses"),
            f"{request.name} cannot reuse {request.reuses}: the kernel needs both at the same time",
            fixes=[Fix(request.key, {"reuses": None}), Fix(request.key, {"reuses": None, "at": None})],
        )
    if request.at is not None and request.at % request.align:
        raise Refusal(
            (*request.key, "at"),
            f"{request.name} must start at a multiple of {request.align} {memory.unit}",
            fixes=[Fix(request.key, {"at": round_up(request.at, request.align)}), Fix(request.key, {"at": None})],
        )


def _place_apart(memory: Memory, request: Request, placed: Sequence[Region], asked: Mapping[str, Request]) -> Region:
    stride = round_up(request.size, request.align)
    for start in _starts(request, 0, placed):
        region = Region(request.name, start, request.size, request.stages, stride)
        if not (clashes := [other for other in placed if region.overlaps(other)]):
            return region
    other = asked[clashes[0].name]
    pairs = [pair for pair in ((request, other), (other, request)) if _may_reuse(*pair)]
    raise _overlap(
        memory, request, region, clashes[0], [Fix(guest.key, {"reuses": host.name}) for guest, host in pairs]
    )


def _place_inside(memory: Memory, request: Request, host: Region, rivals: Sequence[Region]) -> Region:
    """`rivals` are the guests that live at the same time. What holds for the first stage holds for all."""
    taken = [replace(rival, stages=1) for rival in rivals if rival.reuses == host.name]
    for start in _starts(request, host.start, taken):
        region = Region(request.name, start, request.size, 1, host.stride, host.name)
        if not (clashes := [other for other in taken if region.overlaps(other)]):
            break
    else:
        raise _overlap(memory, request, region, clashes[0], [])
    if start < host.start or region.end > host.start + host.size:
        raise Refusal(
            (*request.key, "at"),
            f"{region} must lie inside the {memory.unit} that it reuses, {replace(host, stages=1)}",
            fixes=[Fix(request.key, {"at": None}), Fix(request.key, {"reuses": None})],
        )
    return replace(region, stages=host.stages)


def _starts(request: Request, lowest: int, placed: Sequence[Region]) -> list[int]:
    """Where the request may start, the lowest first. Unless it is pinned, the last is free."""
    if request.at is not None:
        return [request.at]
    return sorted({round_up(address, request.align) for address in (lowest, *(region.end for region in placed))})


def _overlap(memory: Memory, request: Request, region: Region, other: Region, fixes: Sequence[Fix]) -> Refusal:
    return Refusal(
        (*request.key, "at"),
        f"{region} overlaps {other} in {memory.name}",
        fixes=[*fixes, Fix(request.key, {"at": round_up(other.end, request.align)}), Fix(request.key, {"at": None})],
    )
