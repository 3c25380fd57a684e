"""Places regions in a memory: SMEM by bytes, TMEM by columns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ..spec.errors import Fix, Key, Refusal


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Memory:
    name: str
    unit: str
    capacity: int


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

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.end and other.start < self.end

    def __str__(self) -> str:
        return f"{self.name} [{self.start}, {self.end})"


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


def place(memory: Memory, requests: Sequence[Request], may_reuse: Collection[tuple[str, str]] = ()) -> MemoryMap:
    """Pinned regions go where they ask; the rest take the lowest free address, in order. The map may not fit.

    Two regions share addresses only as (guest, host) in `may_reuse`: the pairs whose lifetimes the kernel's barriers
    keep apart. A guest has one stage inside each stage of its host.
    """
    for request in requests:
        _check(memory, request, may_reuse)
    placed: dict[str, Region] = {}
    for request in sorted((request for request in requests if not request.reuses), key=lambda r: r.at is None):
        placed[request.name] = _place_apart(memory, request, list(placed.values()), may_reuse)
    guests = [_place_inside(memory, request, placed[request.reuses]) for request in requests if request.reuses]
    return MemoryMap(memory, tuple(sorted([*placed.values(), *guests], key=lambda region: region.start)))


def allocate(
    memory: Memory,
    requests: Sequence[Request],
    arch: str,
    *,
    may_reuse: Collection[tuple[str, str]] = (),
    fixes: Sequence[Fix] = (),
) -> MemoryMap:
    """`place`, refusing a map that does not fit. `fixes` are the edits to try then, the most wanted first."""
    layout = place(memory, requests, may_reuse)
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
        measure=lambda plan: f"{getattr(plan, memory.name.lower()).used} {memory.unit}",
    )


def _past_the_end(layout: MemoryMap) -> Region:
    return next(region for region in layout.regions if region.end > layout.memory.capacity)


def _check(memory: Memory, request: Request, may_reuse: Collection[tuple[str, str]]) -> None:
    if request.reuses and (request.name, request.reuses) not in may_reuse:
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


def _place_apart(
    memory: Memory, request: Request, placed: Sequence[Region], may_reuse: Collection[tuple[str, str]]
) -> Region:
    for region in _candidates(request, placed):
        clashes = [other for other in placed if region.overlaps(other)]
        if not clashes:
            return region
    other = clashes[0]
    reuse = [
        Fix((*request.key[:-1], guest), {"reuses": host})
        for guest, host in may_reuse
        if {guest, host} == {request.name, other.name}
    ]
    raise Refusal(
        (*request.key, "at"),
        f"{region} overlaps {other} in {memory.name}",
        fixes=[*reuse, Fix(request.key, {"at": round_up(other.end, request.align)}), Fix(request.key, {"at": None})],
    )


def _candidates(request: Request, placed: Sequence[Region]) -> Iterator[Region]:
    free = sorted({0, *(round_up(region.end, request.align) for region in placed)})
    for start in free if request.at is None else [request.at]:
        yield Region(request.name, start, request.size, request.stages, round_up(request.size, request.align))


def _place_inside(memory: Memory, request: Request, host: Region) -> Region:
    start = round_up(host.start, request.align) if request.at is None else request.at
    if start < host.start or start + request.size > host.start + host.size:
        raise Refusal(
            (*request.key, "at"),
            f"{request.name} [{start}, {start + request.size}) must lie inside the {memory.unit} that it reuses, "
            f"{host.name} [{host.start}, {host.start + host.size})",
            fixes=[Fix(request.key, {"at": None}), Fix(request.key, {"reuses": None})],
        )
    return Region(request.name, start, request.size, host.stages, host.stride, host.name)
