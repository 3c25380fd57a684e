"""The allocator's promises, held against a plain list of the addresses that each region covers."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhagen.codegen.model.allocator import Memory, Request, allocate, place
from fmhagen.codegen.spec.errors import Refusal

MEMORY = Memory("TMEM", "columns", 128)
MAY_REUSE = {("p", "s")}
examples = settings(max_examples=300, deadline=None, derandomize=True)


@st.composite
def requests(draw, pins=True, reuse=True):
    def request(name):
        align = draw(st.sampled_from([1, 4, 16]))
        at = draw(st.none() | st.integers(0, 8).map(lambda n: n * align) | st.integers(0, 128)) if pins else None
        reuses = draw(st.sampled_from([None, "s"])) if reuse and name == "p" else None
        return Request(name, draw(st.integers(1, 24)), ("tmem", name), draw(st.integers(1, 3)), align, at, reuses)

    return [request(name) for name in draw(st.permutations("spoq"))]


def stages_of(region):
    starts = (region.start + stage * region.stride for stage in range(region.stages))
    return [set(range(start, start + region.size)) for start in starts]


@examples
@given(requests())
def test_a_map_honours_every_request_and_only_a_guest_shares_addresses(asked):
    try:
        layout = place(MEMORY, asked, MAY_REUSE)
    except Refusal as refusal:
        culprit = next(request for request in asked if request.key == refusal.key[:2])
        assert culprit.at is not None or culprit.reuses
        return
    for request in asked:
        region = layout[request.name]
        assert region.size == request.size and request.at in (None, region.start)
        assert region.start % request.align == 0
        if request.reuses:
            assert all(guest <= host for guest, host in zip(stages_of(region), stages_of(layout["s"]), strict=True))
        else:
            assert region.stages == request.stages and region.stride % request.align == 0
    apart = [stage for region in layout.regions if not region.reuses for stage in stages_of(region)]
    assert all(one.isdisjoint(other) for one, other in itertools.combinations(apart, 2))
    assert layout.used == max(map(max, apart)) + 1


@examples
@given(requests(pins=False, reuse=False))
def test_an_unpinned_region_takes_the_lowest_free_address(asked):
    layout, taken = place(MEMORY, asked), set()
    for request in asked:
        region = layout[request.name]
        span = region.end - region.start
        free = (start for start in itertools.count(0, request.align) if taken.isdisjoint(range(start, start + span)))
        assert region.start == next(free)
        taken |= set(range(region.start, region.end))


@examples
@given(requests(pins=False, reuse=False))
def test_pinning_a_map_changes_nothing(asked):
    layout = place(MEMORY, asked)
    assert place(MEMORY, [replace(request, at=layout[request.name].start) for request in asked]) == layout


@examples
@given(requests(pins=False, reuse=False))
def test_a_map_is_refused_exactly_when_it_passes_the_capacity(asked):
    used = place(MEMORY, asked).used
    assert allocate(replace(MEMORY, capacity=used), asked, "sm_100a").used == used
    with pytest.raises(Refusal, match=f"needs {used} columns, but sm_100a has {used - 1}"):
        allocate(replace(MEMORY, capacity=used - 1), asked, "sm_100a")


@pytest.mark.parametrize(("guest", "host"), [("o", "s"), ("s", "p"), ("s", "s")])
def test_regions_that_live_at_once_cannot_share(guest, host):
    asked = [Request(name, 8, ("tmem", name), reuses=host if name == guest else None) for name in "spo"]
    with pytest.raises(Refusal, match="needs both at the same time"):
        place(MEMORY, asked, MAY_REUSE)
