"""The allocator's promises, held against a plain list of the addresses that each region covers."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhagen.codegen.model.allocator import Lifetime, Memory, Request, allocate, place
from fmhagen.codegen.spec.errors import Refusal

MEMORY = Memory("TMEM", "columns", 128)
LIVES = {"s": Lifetime(0, 0), "p": Lifetime(1, 1), "o": Lifetime(0, 2), "q": Lifetime(0, 2)}
examples = settings(max_examples=300, deadline=None, derandomize=True)


@st.composite
def requests(draw, pins=True, reuse=True):
    def request(name):
        align = draw(st.sampled_from([1, 4, 16]))
        at = draw(st.none() | st.integers(0, 8).map(lambda n: n * align) | st.integers(0, 128)) if pins else None
        reuses = draw(st.sampled_from([None, "s"])) if reuse and name == "p" else None
        size, stages = draw(st.integers(1, 24)), draw(st.integers(1, 3))
        return Request(name, size, ("tmem", name), stages, align, at, reuses, LIVES[name])

    return [request(name) for name in draw(st.permutations("spoq"))]


def stages_of(region):
    starts = (region.start + stage * region.stride for stage in range(region.stages))
    return [set(range(start, start + region.size)) for start in starts]


@examples
@given(requests())
def test_a_map_honours_every_request_and_only_a_guest_shares_addresses(asked):
    try:
        layout = place(MEMORY, asked)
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
    asked = [
        Request(name, 8, ("tmem", name), reuses=host if name == guest else None, live=LIVES[name]) for name in "spo"
    ]
    with pytest.raises(Refusal, match="needs both at the same time"):
        place(MEMORY, asked)


def with_two_guests(second, at=None):
    return [
        Request("s", 32, ("tmem", "s"), stages=2, live=LIVES["s"]),
        Request("p", 16, ("tmem", "p"), reuses="s", live=LIVES["p"]),
        Request("ds", 16, ("tmem", "ds"), at=at, reuses="s", live=second),
    ]


@pytest.mark.parametrize(("second", "start"), [(Lifetime(1, 2), 16), (Lifetime(2, 2), 0)])
def test_two_guests_share_addresses_only_if_they_live_apart(second, start):
    layout = place(MEMORY, with_two_guests(second))
    assert (layout["p"].start, layout["ds"].start, layout.used) == (0, start, 64)


def test_guests_that_live_at_once_cannot_be_pinned_together():
    first, guest, other = with_two_guests(Lifetime(1, 2), at=8)
    with pytest.raises(Refusal, match=r"ds \[8, 24\) overlaps p \[0, 16\)"):
        place(MEMORY, [first, replace(guest, at=0), other])
