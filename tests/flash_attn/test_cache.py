"""`flash_attn_with_kvcache`."""

import math

import pytest
import torch

from fmhagen.flash_attn import flash_attn_with_kvcache
from tests.api.test_attention import random
from tests.api.test_autograd import assert_near
from tests.api.test_torch_compile import backend_for
from tests.flash_attn import plain

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it

LENGTHS, SLOTS, STARTS, PAGES = [90, 7], [3, 1], [33, 0], [[2, 0, 5], [1, 4, 3]]
LAYOUTS = {
    "padded": {},
    "slots": {"cache_batch_idx": SLOTS},
    "left padding": {"cache_leftpad": STARTS},
    "both": {"cache_batch_idx": SLOTS, "cache_leftpad": STARTS},
    "paged": {"block_table": PAGES},
}


def step(device, layout, head_dim=64, rows=3, new=2, pairs=0):
    """A call's tensors. The cache holds NaN wherever no sequence has a key."""
    places = {"cache_seqlens": LENGTHS, **LAYOUTS[layout]}
    given = {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in places.items()}
    given["q"] = random(2, rows, 4, head_dim, device=device)
    for name in "kv":
        given[f"{name}_cache"] = given["q"].new_full((6, 32 if layout == "paged" else 96, 2, head_dim), math.nan)
        for index, length in enumerate(LENGTHS):
            place = rows_of(given, index, length)
            given[f"{name}_cache"][place] = random(len(place[1]), 2, head_dim, device=device)
        if new:
            given[name] = random(2, new, 2, head_dim, device=device)
    if pairs:
        angles = random(96, pairs, device=device)
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return given


def rows_of(given, index, end):
    rows = torch.arange(STARTS[index] * ("cache_leftpad" in given), end)
    if "block_table" in given:
        return torch.tensor(PAGES[index])[rows // 32], rows % 32
    return torch.full_like(rows, SLOTS[index] if "cache_batch_idx" in given else index), rows


def assert_step_is_right(given, function=flash_attn_with_kvcache, rotary_interleaved=True, **options):
    caches, outs, lses = {name: given[f"{name}_cache"].clone() for name in "kv"}, [], []
    for index, length in enumerate(LENGTHS):
        q, new = given["q"][index], {name: given[name][index] for name in "kv" if name in given}
        if "rotary_cos" in given:
            angles = [given[name][length:] for name in ("rotary_cos", "rotary_sin")]
            moves = options.get("causal") or "window_size" in options
            q = plain.rotated(q, *(each[: len(q) if moves else 1] for each in angles), rotary_interleaved)
            new["k"] = plain.rotated(new["k"], *(each[: len(new["k"])] for each in angles), rotary_interleaved)
        slots, rows = rows_of(given, index, length + len(new.get("k", ())))
        for name, values in new.items():
            caches[name][slots[-len(values) :], rows[-len(values) :]] = values
        slopes = given["alibi_slopes"][index] if "alibi_slopes" in given else None
        out, lse = plain.attention(q, caches["k"][slots, rows], caches["v"][slots, rows], slopes=slopes, **options)
        outs.append(out), lses.append(lse)

    found = function(**given, **options, rotary_interleaved=rotary_interleaved, return_softmax_lse=True)
    assert_near(found, [torch.stack(outs), torch.stack(lses)])
    torch.testing.assert_close(given["k_cache"], caches["k"], rtol=2**-7, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(given["v_cache"], caches["v"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("new", "pairs"), [(0, 0), (2, 0), (3, 32)])
def test_each_layout_reads_appends_and_rotates(device, layout, new, pairs):
    assert_step_is_right(step(device, layout, new=new, pairs=pairs), causal=True)


@pytest.mark.parametrize("options", [{}, {"window_size": (20, 1), "softcap": 5.0}])
def test_queries_move_only_under_a_mask(device, options):
    given = step(device, "both", pairs=16) | {"alibi_slopes": torch.rand(2, 4, device=device) / 8}
    assert_step_is_right(given, rotary_interleaved=False, **options)


def test_an_odd_head_dim_is_written_back(device):
    assert_step_is_right(step(device, "paged", head_dim=59, pairs=24), causal=True)


def test_a_step_that_only_reads_is_still_translated_once_its_kind_is_warm(loads):
    given = step("cpu", "padded", new=0)
    fitting = given | {name: given[name][:2] for name in ("k_cache", "v_cache")}
    for each in (fitting, given, step("cpu", "padded", head_dim=59, new=0), step("cpu", "paged", new=0)) * 3:
        assert_step_is_right(each, causal=True)
    assert not flash_attn_with_kvcache(**fitting | {"q": given["q"].clone().requires_grad_()}).requires_grad
    with pytest.raises(ValueError, match="cache_seqlens"):
        flash_attn_with_kvcache(**fitting | {"cache_seqlens": given["cache_seqlens"][:1]}, causal=True)
    with pytest.raises(TypeError, match="softmax_scale"):
        flash_attn_with_kvcache(**fitting, softmax_scale="1", causal=True)


def test_lengths_may_be_one_number_or_none(device):
    q, (k, v) = random(2, 1, 4, 64, device=device), random(2, 3, 96, 2, 64, device=device)
    slots = torch.tensor([0, 1], dtype=torch.int32, device=device)
    for options, end in [({"cache_seqlens": 40, "num_splits": 2}, 40), ({}, 96), ({"cache_batch_idx": slots}, 96)]:
        expected = [plain.attention(q[i], k[i, :end], v[i, :end])[0] for i in range(2)]
        assert_near([flash_attn_with_kvcache(q, k, v, causal=True, **options)], [torch.stack(expected)])


def test_a_compiled_step_writes_the_cache(device):
    compiled = torch.compile(flash_attn_with_kvcache, backend=backend_for(device), fullgraph=True)
    assert_step_is_right(step(device, "paged", new=3, pairs=32), compiled, causal=True)


def test_the_result_has_no_gradient_and_autograd_sees_the_write(device):
    given = step(device, "padded")
    with torch.enable_grad():
        weight = torch.ones((), device=device, requires_grad=True)
        saved = (given["k_cache"] * weight).sum()
        assert not flash_attn_with_kvcache(**given | {"q": given["q"] * weight}, causal=True).requires_grad
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()


@pytest.mark.gpu
def test_a_graph_appends_where_the_lengths_now_say():
    given = step("cuda", "paged", rows=1, new=1, pairs=32)
    eager = {name: tensor.clone() for name, tensor in given.items()}
    flash_attn_with_kvcache(**eager, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(**given, causal=True)
        given["cache_seqlens"] += 1
    for _ in range(4):
        graph.replay()
        assert torch.equal(out, flash_attn_with_kvcache(**eager, causal=True)) and out.isfinite().all()
        eager["cache_seqlens"] += 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"v": None}, "pass all of k, v and cache_seqlens"),
        (lambda given: {"cache_seqlens": None}, "pass all of k, v and cache_seqlens"),
        (lambda given: {"k": None, "v": None}, "pass all of rotary_cos, rotary_sin, k and v"),
        (lambda given: {"cache_seqlens": given["cache_seqlens"].long()}, "cache_seqlens is torch.int64"),
        (lambda given: {"cache_leftpad": given["cache_seqlens"]}, "block_table cannot be used with"),
        (lambda given: {"block_table": given["block_table"][:1]}, r"block_table has shape \(1, 3\)"),
        (lambda given: {"k": given["k"][:, :, :1]}, "^k has shape .* heads_kv is 2 in k_cache"),
        (lambda given: {name: given[name][:, :0] for name in "kv"}, "^k is empty"),
        (lambda given: {"k_cache": given["k_cache"][0]}, "k_cache has shape .* four dimensions"),
        (lambda given: {"v_cache": given["v_cache"].mT.contiguous().mT}, "v_cache cannot be written in place"),
        (lambda given: {"v_cache": given["v_cache"][:1].expand(6, -1, -1, -1)}, "v_cache overlaps itself"),
        (lambda given: {"rotary_cos": given["rotary_cos"][:50]}, "a row for each of the cache's 96 positions"),
        (lambda given: {name: given[name][:, :4] for name in ("rotary_cos", "rotary_sin")}, "a multiple of 8"),
        (lambda given: {"rotary_sin": given["rotary_sin"].float()}, "rotary_sin is torch.float32"),
        (lambda given: {"num_splits": -1}, "num_splits is -1"),
    ],
)
def test_an_error_names_the_argument_and_leaves_the_cache(loads, change, message):
    given = step("cpu", "paged", pairs=16)
    flash_attn_with_kvcache(**step("cpu", "paged", pairs=16))  # so that the kind of call is known
    before = given["k_cache"].clone()
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(**given | change(given))
    assert torch.equal(before.nan_to_num(), given["k_cache"].nan_to_num())
