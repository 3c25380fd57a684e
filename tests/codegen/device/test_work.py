"""The integer arithmetic of generated modules, on plain numbers: every tile is taken once, and sees the right keys."""

import collections
import functools
import itertools
import sys
import types
from unittest import mock

import cutlass
import numpy as np
import pytest
from cutlass import cute
from hypothesis import given, settings
from hypothesis import strategies as st

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.device.common import order
from fmhagen.codegen.device.masks import band, ranking
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec.document import parse_document

ORDERS = [
    order.even_order,
    order.folded_order,
    ranking.ranked_order,
    functools.partial(ranking.ranked_order, abreast=4),
]


class Divisor(int):
    """`divmod` by a plain number does what the fast divisor does on the GPU."""

    @property
    def divisor(self):
        return int(self)

    def __rdivmod__(self, dividend):
        return divmod(int(dividend), int(self))


@pytest.fixture(scope="module", autouse=True)
def plain_numbers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cute, "FastDivmodDivisorV2", lambda value: Divisor(int(value)))
        patch.setattr(cute, "ceil_div", lambda a, b: -(-int(a) // int(b)))
        patch.setattr(cute.math, "floordiv", lambda a, b: int(a) // int(b))
        patch.setattr(cutlass, "select_", lambda condition, a, b: a if condition else b)
        patch.setattr(cutlass, "min", lambda *values: min(map(int, values)))
        patch.setattr(cutlass, "max", lambda *values: max(map(int, values)))
        patch.setattr(cute.arch, "make_warp_uniform", cutlass.Int32)
        yield


def cursors(tiles, worker):
    cursor = tiles.start(worker)
    while tiles.has(cursor):
        yield cursor
        cursor = int(tiles.after(cursor))


def shares(tiles):
    return [[tuple(map(int, tiles.locate(c))) for c in cursors(tiles, w)] for w in range(int(tiles.workers))]


@pytest.mark.parametrize("make", ORDERS)
@settings(deadline=None, max_examples=60)
@given(q_tiles=st.integers(1, 24), heads=st.integers(1, 30), workers=st.integers(1, 140))
def test_every_tile_is_taken_once_and_no_worker_is_idle(make, q_tiles, heads, workers):
    taken = shares(make(q_tiles, heads, workers))
    assert sorted(tile for share in taken for tile in share) == [(h, t) for h in range(heads) for t in range(q_tiles)]
    assert all(taken) and len(taken) <= workers


@pytest.mark.parametrize("make", ORDERS)
@settings(deadline=None, max_examples=30)
@given(q_tiles=st.integers(1, 24), heads=st.integers(1, 30), workers=st.integers(1, 140))
def test_the_tickets_between_them_stand_for_every_tile_once(make, q_tiles, heads, workers):
    tiles = make(q_tiles, heads, workers)
    starts = [int(tiles.start(ticket)) for ticket in range(int(tiles.jobs))]
    taken = [tuple(map(int, tiles.locate(start + i))) for start in starts for i in range(int(tiles.tiles_from(start)))]
    assert sorted(taken) == [(h, t) for h in range(heads) for t in range(q_tiles)]


@pytest.mark.parametrize(("q_tiles", "heads"), [(8, 512), (32, 128), (128, 16), (23, 100)])
def test_folding_levels_the_work_of_a_causal_mask(q_tiles, heads):
    steps = [sum(tile + 1 for _, tile in share) for share in shares(order.folded_order(q_tiles, heads, 132))]
    assert sum(steps) / len(steps) >= 0.97 * max(steps)


@functools.cache
def generated(keys, direction="forward"):
    document = parse_document(f"{{arch: sm_90a, dtype: bf16, head_dim: 128, {keys}}}", "spec")
    text = render(plan_document(document, direction))
    module = sys.modules.setdefault("generated_under_test", types.ModuleType("generated_under_test"))
    namespace = {"__name__": module.__name__}
    exec(text.replace("@cute.jit", "").replace("@cute.kernel", ""), namespace)
    return types.SimpleNamespace(**namespace)


def tensor(*shape):
    return types.SimpleNamespace(shape=shape)


def visible(mask, token, seqlen_q, seqlen_k):
    diagonal = token + (seqlen_k - seqlen_q) * (mask["align"] == "bottom_right")
    left, right = (10**9 if mask[side] is None else mask[side] for side in ("left", "right"))
    return range(max(diagonal - left, 0), min(diagonal + right + 1, seqlen_k))


class Line:
    """A row or a column of scores, which remembers what a mask leaves of it."""

    def __init__(self, length):
        self.kept = range(length)

    def keep_before(self, end):
        self.keep_between(0, end)

    def keep_between(self, start, end):
        self.kept = range(max(int(start), self.kept.start), min(int(end), self.kept.stop))


MASKS = [
    "none",
    "causal",
    "{right: 0, align: top_left}",
    "{left: 0, right: 0}",
    "{left: 100, right: 7}",
    "{left: 200, align: top_left}",
]


def walk(module, work, tiles):
    """The keys that each token and head sees, and how often each place is written."""
    seen, writes = collections.defaultdict(list), collections.Counter()
    for tile in tiles:
        assert tile.steps >= 1 and tile.first_key(tile.steps - 1) >= 0
        loaded = range(int(tile.first_key(tile.steps - 1)), int(tile.first_key(0)) + module.TILE_KV)
        for row in range(int(tile.first_row), int(tile.first_row + 64 * tile.teams)):
            place = work.place(tile, cutlass.Int32(row))
            if place.exists:
                tile.seq.mask().apply(line := Line(len(loaded)), row, loaded.start)
                seen[int(place.token), int(place.head)] += [loaded.start + column for column in line.kept]
                writes[int(place.batch), int(place.token), int(place.head)] += 1
    return {place: sorted(keys) for place, keys in seen.items()}, writes


def visible_by_place(module, seqlen_q, seqlen_k, heads):
    places = itertools.product(range(seqlen_q), range(heads))
    return {(token, head): list(visible(module.INTERFACE["mask"], token, seqlen_q, seqlen_k)) for token, head in places}


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("mask", MASKS)
@settings(deadline=None, max_examples=8)
@given(seqlen_q=st.integers(1, 420), seqlen_k=st.integers(1, 900), group=st.sampled_from([1, 3]), data=st.data())
def test_each_output_row_sees_exactly_its_keys(mask, decode, seqlen_q, seqlen_k, group, data):
    module = generated(f"mask: {mask}, decode: {decode}")
    seqlen_q, splits = (seqlen_q // 20 + 1, data.draw(st.integers(1, 9))) if decode else (seqlen_q, 1)
    shapes = [tensor(1, seqlen_q, group, 128), tensor(1, seqlen_k, 1, 128), *[tensor(splits)] * decode]
    work = module.divide_work(*shapes, 5)
    taken = (cursor for worker in range(int(work.order.workers)) for cursor in cursors(work.order, worker))
    seen, writes = walk(module, work, map(work.tile, taken))
    assert writes == {(s, t, h): 1 for s in range(splits) for t in range(seqlen_q) for h in range(group)}
    assert seen == visible_by_place(module, seqlen_q, seqlen_k, group)


@pytest.mark.parametrize("mask", MASKS)
@settings(deadline=None, max_examples=6, derandomize=True)
@given(
    lengths=st.tuples(st.integers(1, 100), st.integers(1, 900)), group=st.sampled_from([1, 7]), splits=st.integers(1, 3)
)
def test_a_planned_sequence_sees_its_keys_and_fills_its_own_partial_rows(mask, lengths, group, splits):
    module, (seqlen_q, seqlen_k), heads = generated(f"mask: {mask}, schedule: {{order: planned}}"), lengths, 2 * group
    table = np.array([[0, 0, 0, splits, 11 if splits > 1 else -1, *lengths]] * 2, dtype=object)
    work = module.divide_work(tensor(1, seqlen_q, heads, 128), tensor(1, seqlen_k, 2, 128), table, 5)
    jobs = splits * 2 * -(-seqlen_q * group // module.TILE_Q)
    seen, writes = walk(module, work, (work.tile(0, cutlass.Int32(index)) for index in range(jobs)))
    assert seen == visible_by_place(module, seqlen_q, seqlen_k, heads)
    assert list(writes.values()) == [1] * (splits * seqlen_q * heads)
    assert {batch for batch, _, _ in writes} == (set(range(11, 11 + len(writes))) if splits > 1 else {0})


@pytest.mark.parametrize("kind", [band.FullMask, band.CausalMask, band.LeftMask, band.WindowMask])
@settings(deadline=None, max_examples=40, derandomize=True)
@given(lengths=st.tuples(*[st.integers(1, 40)] * 2), sides=st.tuples(*[st.integers(0, 12)] * 2), top_left=st.booleans())
def test_the_walk_from_the_keys_meets_the_same_pairs_in_no_more_tiles(kind, lengths, sides, top_left):
    (seqlen_q, seqlen_k), (left, right), tile_q, tile_kv = lengths, sides, 4, 8
    meaning = {
        "left": left if issubclass(kind, band.LeftMask) else None,
        "right": right if issubclass(kind, band.RightEdge) else None,
        "align": "top_left" if top_left else "bottom_right",
    }
    wanted = {(row, key) for row in range(seqlen_q) for key in visible(meaning, row, seqlen_q, seqlen_k)}
    shift = 0 if top_left else seqlen_k - seqlen_q
    mask = kind(types.SimpleNamespace(seqlen_q=seqlen_q, seqlen_k=seqlen_k, diagonal=lambda row: row + shift))
    met, tiles = set(), set()
    with mock.patch.multiple(band, TILE_KV=tile_kv, WINDOW_LEFT=left, WINDOW_RIGHT=right):
        for first_key in range(0, seqlen_k, tile_kv):
            first, steps = map(int, mask.q_span(first_key // tile_kv, tile_kv, tile_q))
            for q_tile, key in itertools.product(range(first, first + steps), range(first_key, first_key + tile_kv)):
                mask.apply_to_key(line := Line(tile_q), key, q_tile * tile_q)
                met |= {(q_tile * tile_q + row, key) for row in line.kept}
                tiles.add((q_tile, key // tile_kv))
        spans = [map(int, mask.kv_span(q_tile, tile_q, tile_kv)) for q_tile in range(-(-seqlen_q // tile_q))]
    assert met == wanted
    assert tiles == {(row // tile_q, key // tile_kv) for row, key in wanted}
    assert tiles == {(q_tile, first + i) for q_tile, (first, count) in enumerate(spans) for i in range(count)}


@pytest.mark.parametrize("mask", MASKS)
@settings(deadline=None, max_examples=10, derandomize=True)
@given(
    lengths=st.tuples(st.integers(1, 400), st.integers(1, 700)),
    counts=st.tuples(st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 3, 4])),
    workers=st.sampled_from([1, 5, 132]),
    deterministic=st.integers(0, 1),
)
def test_the_fused_backward_takes_a_q_tiles_keys_once_and_in_order(mask, lengths, counts, workers, deterministic):
    """A job waits only for earlier key tiles, so their earlier tickets are what rules out a deadlock."""
    module = generated(f"mask: {mask}, backward: true", "backward")
    (seqlen_q, seqlen_k), (batch, kv_heads, group) = lengths, counts
    work = module.describe_work(tensor(batch, seqlen_q, kv_heads * group, 128), tensor(batch, seqlen_k, kv_heads, 128))
    scratch = types.SimpleNamespace(mKeySums=tensor(3 * workers + 1))
    jobs = module.make_order(work, scratch, workers, deterministic)

    visits = collections.defaultdict(list)
    for job in itertools.takewhile(lambda job: job.heads > 0, (jobs.job(work, ticket) for ticket in itertools.count())):
        for step in range(int(job.steps)):
            visit = (int(job.k_tile), bool(step < job.opening), bool(step >= job.closing))
            visits[int(job.seq.index), *map(int, job.rows_of(step))].append(visit)

    seen = collections.defaultdict(set)
    for row in range(seqlen_q):
        keys = visible(module.INTERFACE["mask"], row, seqlen_q, seqlen_k)
        seen[row // module.TILE_Q] |= {key // module.TILE_KV for key in keys}
    assert visits == {
        (index, head, q_tile): [(tile, tile == min(tiles), tile == max(tiles)) for tile in sorted(tiles)]
        for index, head, (q_tile, tiles) in itertools.product(range(batch), range(kv_heads * group), seen.items())
        if tiles
    }
