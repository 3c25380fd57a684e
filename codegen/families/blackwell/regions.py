"""Places a backward kernel's regions in TMEM, as its spec's `backward.tmem` asks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...model.allocator import ALWAYS, Lifetime, MemoryMap, Request, allocate, place
from ...model.hardware import TMEM, TMEM_ALIGN
from ...model.rules import choose, first_accepted, refuse_if_set
from ...spec.errors import Fix, Refusal
from ...spec.schema import Backward, Spec, TmemRegion
from ..backward.rules import Buffers

KEY = ("backward", "tmem")
TMEM_ADDRESS: Buffers = {"tmem_address": (4, 1, 4)}
EARLIER, LATER = Lifetime(0, 0), Lifetime(1, 1)  # of a host, and of its guests


@dataclass(frozen=True)
class Need:
    columns: int
    live: Lifetime = ALWAYS
    hosts: tuple[str | None, ...] = (None,)  # what it may reuse, the most wanted first
    offset: int | None = None  # where it must lie in its host


def place_regions(spec: Spec, needs: Mapping[str, Need], stages: Sequence[int], where: str) -> MemoryMap:
    """The first layout that fits, or else the refusal of the last. All regions have one number of `stages`."""
    given = (spec.backward or Backward()).tmem.regions
    for name, region in given.items():
        refuse_if_set((*KEY, name), None if name in needs else region, f"{where} the backward has no such region")
        stages = choose((*KEY, name, "stages"), region.stages, stages, where)
        if region.reuses and region.reuses not in needs[name].hosts:
            fixes = [Fix((*KEY, name), {"reuses": host}) for host in needs[name].hosts]
            raise Refusal((*KEY, name, "reuses"), f"{name} cannot reuse {region.reuses} {where}", fixes=fixes)
    fixes = [
        *(Fix((*KEY, name), {"reuses": host}) for name, need in needs.items() for host in need.hosts if host),
        *(Fix((*KEY, name), {"at": None, "stages": None}) for name in given),
        Fix(("backward",), {"tmem": None}),
    ]
    return first_accepted(
        _layouts(given, needs, stages), lambda each: allocate(TMEM, _with_offsets(each, needs), spec.arch, fixes=fixes)
    )


def _layouts(
    given: Mapping[str, TmemRegion], needs: Mapping[str, Need], stages: Sequence[int]
) -> Iterator[list[Request]]:
    """A region that the spec names reuses only what it says."""
    names = list(dict.fromkeys([*given, *needs]))
    options = [[given[name].reuses] if name in given else needs[name].hosts for name in names]
    for count, hosts in itertools.product(stages, itertools.product(*options)):
        requests = []
        for name, host in zip(names, hosts, strict=True):
            guests = sum(needs[guest].columns for guest, its in zip(names, hosts, strict=True) if its == name)
            columns, at = max(needs[name].columns, guests), given.get(name, TmemRegion()).at
            requests.append(Request(name, columns, (*KEY, name), count, TMEM_ALIGN, at, host, needs[name].live))
        yield requests


def _with_offsets(requests: Sequence[Request], needs: Mapping[str, Need]) -> list[Request]:
    hosts = place(TMEM, [request for request in requests if not request.reuses])

    def pinned(request: Request) -> Request:
        if not request.reuses or (offset := needs[request.name].offset) is None:
            return request
        cause = f"inside {request.reuses}, so that each team overwrites only its own scores"
        return replace(
            request, at=choose((*request.key, "at"), request.at, [hosts[request.reuses].start + offset], cause)[0]
        )

    return list(map(pinned, requests))
