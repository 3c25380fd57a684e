"""Torch's own functions on our kernels, against its math backend in float64."""

import functools
import inspect
import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, current_flash_attention_impl, sdpa_kernel
from torch.nn.attention import varlen as torch_varlen
from torch.nn.attention.bias import causal_lower_right

from tests.api.test_attention import random
from tests.api.test_torch_compile import backend_for
from tests.support.activation import (
    OURS,
    TORCHS,
    activated,
    assert_close,
    exact_results,
    only_ours,
    profiled,
    results,
    sdpa,
)

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
with_caches = pytest.mark.skipif(not hasattr(torch_varlen, "varlen_attn_out"), reason="this torch has no caches there")

aten = torch.ops.aten
FLASH = "aten::_scaled_dot_product_flash_attention"
causal = functools.partial(sdpa, is_causal=True, enable_gqa=True)
ROWS, KEYS = [0, 5, 5, 140], [0, 70, 79, 220]


@pytest.fixture
def active(device):
    with activated(device):
        yield


def operands(device, seq_q=70, seq_k=70, heads=(4, 2), dims=(128, 128), batch=(2, 2)):
    q = random(batch[0], heads[0], seq_q, dims[0], device=device)
    return [q, *(random(batch[1], heads[1], seq_k, dim, device=device) for dim in dims)]


def masked(q, k, v, **options):
    rows, keys = (torch.arange(each.shape[-2], device=q.device) for each in (q, k))
    return sdpa(q, k, v, (rows[:, None] + keys) % 3 > 0, enable_gqa=True, **options)


def assert_ours_and_right(function, tensors, reference=None):
    with only_ours(tensors[0].device) as names:
        found = results(function, tensors)
    assert_close(found, exact_results(reference or function, tensors))
    return names


# A call, its operands, and whether it is one for the flash op.
CALLS = {
    "full": (sdpa, {"seq_k": 90, "heads": (2, 2)}, True),
    "causal": (functools.partial(causal, scale=0.05), {}, True),
    "padded head": (causal, {"dims": (124, 124)}, True),
    "wide head": (causal, {"dims": (512, 512)}, True),
    "top left": (causal, {"seq_k": 90}, False),
    "two head dims": (causal, {"dims": (192, 128)}, False),
    "mask": (masked, {}, False),
    "mask and padded heads": (masked, {"dims": (124, 121)}, False),
    "shared keys": (causal, {"batch": (2, 1)}, False),
    "no batch": (lambda *each: causal(*(tensor[0] for tensor in each)), {}, False),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plain_call_runs_our_kernels(name, active, device):
    function, shapes, is_flash = CALLS[name]
    names = assert_ours_and_right(function, operands(device, **shapes))
    assert (FLASH in names) == (f"{FLASH}_backward" in names) == is_flash


def test_a_bias_has_a_gradient(active, device):
    assert_ours_and_right(
        functools.partial(sdpa, enable_gqa=True), [*operands(device), random(4, 1, 70, device=device)]
    )


@pytest.mark.parametrize("function", [causal, masked])
def test_inference_mode_and_autocast(function, active, device):
    tensors = operands(device)
    expected = results(function, tensors)[0]
    with only_ours(device), torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(function(*(each.float() for each in tensors)), expected)


@pytest.mark.parametrize("function", [causal, masked])
def test_compiled(function, active, device):
    compiled = torch.compile(function, backend=backend_for(device), fullgraph=True, dynamic=True)
    for length in (70, 90):
        tensors = operands(device, length, length)
        results(compiled, tensors)
        assert_ours_and_right(compiled, tensors, function)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("plain", [causal, masked])
def test_the_backward_drops_what_the_forward_did(plain, is_compiled, active, device):
    function = functools.partial(plain, dropout_p=0.25)
    function = torch.compile(function, backend=backend_for(device), fullgraph=True) if is_compiled else function
    q, k, v = operands(device, 128, 128)
    eye = torch.eye(128, dtype=v.dtype, device=device).expand_as(v).contiguous()  # as V, it gives the weights

    def seeded(v):
        torch.manual_seed(1)
        return results(function, [q, k, v])

    kept, seen = seeded(eye)[0] != 0, exact_results(plain, [q, k, eye])[0] != 0
    assert abs(kept[seen].float().mean() - 0.75) < 0.01
    assert not torch.equal(results(function, [q, k, eye])[0] != 0, kept)
    with only_ours(device):
        found = seeded(v)

    def reference(q, k, v):
        return plain(q, k, eye.double()) * kept / 0.75 @ v.repeat_interleave(2, 1)

    assert_close(found, exact_results(reference, [q, k, v]))


@on_cpu
@pytest.mark.filterwarnings("ignore:There is a performance drop")  # torch maps the flash op's backward in a loop
@pytest.mark.parametrize("function", [causal, masked])
def test_transforms(function, active, device):
    q, k, v = operands(device)
    mapped = torch.vmap(torch.func.grad(lambda q: function(q, k, v).float().square().sum()))
    with only_ours(device):
        found = mapped(torch.stack([q, -q]))
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(function(q.requires_grad_(), k, v).float().square().sum(), q)
    assert torch.equal(found[0], expected)


LAYOUTS = {
    "heads first": lambda x: x,
    "heads last": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
    "expanded": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)[:1].expand_as(x),
    "columns first": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_are_as_the_meta_functions_promise(layout, active, device):
    def described(tensors):
        q, k, v = tensors
        out, lse, *others, seed, offset, debug = aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)
        found = aten._scaled_dot_product_flash_attention_backward(
            out, *tensors, out, lse, *others, 0, True, seed, offset
        )
        return others, [(t.shape, t.stride(), t.dtype) for t in (out, lse, seed, offset, debug, *found)]

    tensors = [LAYOUTS[layout](each) for each in operands(device)]
    on_meta = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]
    assert described(tensors) == described(on_meta)
    assert_ours_and_right(causal, tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inference_skips_the_op_where_the_result_lies_alike(layout, active, device):
    tensors = [LAYOUTS[layout](each) for each in operands(device)]
    with only_ours(device) as names:
        out = causal(*tensors)
    expected = aten._scaled_dot_product_flash_attention(*tensors, is_causal=True)[0]
    assert torch.equal(out, expected) and out.stride() == expected.stride()
    assert (FLASH not in names) == (layout in ("heads last", "packed"))


def test_the_flash_op_aligns_at_the_bottom_right(active, device):
    q, k, v = operands(device, 90, 70)
    out, lse = aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[:2]
    seen = torch.ones(90, 70, dtype=torch.bool, device=device).tril(-20)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT * 128**-0.5
    torch.testing.assert_close(lse.double(), scores.masked_fill(~seen, -math.inf).logsumexp(3), atol=1e-3, rtol=0)
    assert_close([out], exact_results(functools.partial(sdpa, attn_mask=seen, enable_gqa=True), [q, k, v])[:1])


@on_gpu
def test_a_causal_bias(active, device):
    def function(q, k, v):
        return sdpa(q, k, v, causal_lower_right(70, 90))

    seen = torch.ones(70, 90, dtype=torch.bool, device=device).tril(20)
    assert_ours_and_right(function, operands(device, 70, 90, (2, 2)), functools.partial(sdpa, attn_mask=seen))


def one_by_one(q, k, v, window=(-1, 0), keys=None):
    """Packed sequences, each by torch's dense function."""
    parts, (left, right) = [], (math.inf if size < 0 else size for size in window)
    for (a, b), (c, d) in zip(itertools.pairwise(ROWS), keys or itertools.pairwise(KEYS), strict=True):
        behind = torch.arange(a - b, 0, device=q.device)[:, None] - torch.arange(c - d, 0, device=q.device)
        heads_first = (each.transpose(0, 1) for each in (q[a:b], k[c:d], v[c:d]))
        parts.append(sdpa(*heads_first, (behind <= left) & (-behind <= right), enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def packed(device):
    return [random(tokens, heads, 128, device=device) for tokens, heads in [(140, 4), (220, 2), (220, 2)]]


@pytest.mark.parametrize(("window", "is_compiled"), [((-1, 0), False), ((-1, 0), True), ((20, 3), False)])
def test_varlen_attn(window, is_compiled, active, device):
    starts = integers(ROWS, device), integers(KEYS, device)
    grouping = {"enable_gqa": True} if "enable_gqa" in inspect.signature(torch_varlen.varlen_attn).parameters else {}

    def function(q, k, v):
        return torch_varlen.varlen_attn(q, k, v, *starts, 135, 141, window_size=window, **grouping)

    function = torch.compile(function, backend=backend_for(device), fullgraph=True) if is_compiled else function
    assert_ours_and_right(function, packed(device), functools.partial(one_by_one, window=window))


@with_caches
def test_varlen_attn_on_a_paged_cache_and_into_a_tensor(active, device):
    q, (k, v) = packed(device)[0], random(2, 30, 16, 2, 128, device=device)
    table, lengths = torch.randperm(30, device=device).int().view(3, 10), [70, 9, 141]
    cache = {"seqused_k": integers(lengths, device), "block_table": table, "window_size": (-1, 0), "enable_gqa": True}
    out = torch.full_like(q, math.nan)
    torch_varlen.varlen_attn_out(out, q, k, v, integers(ROWS, device), None, 135, 141, num_splits=1, **cache)
    keys = [(160 * index, 160 * index + length) for index, length in enumerate(lengths)]
    in_order = [each[table.flatten()].flatten(0, 1) for each in (k, v)]
    assert_close([out], exact_results(functools.partial(one_by_one, keys=keys), [q, *in_order])[:1])


def test_seqused_k_shortens_packed_keys(active, device):
    tensors, lengths = packed(device), [33, 9, 140]
    starts, used = (integers(ROWS, device), integers(KEYS, device)), integers(lengths, device)
    out = aten._flash_attention_forward(*tensors, *starts, 135, 141, 0.0, True, False, seqused_k=used)[0]
    keys = [(start, start + length) for start, length in zip(KEYS, lengths, strict=False)]
    assert_close([out], exact_results(functools.partial(one_by_one, keys=keys), tensors)[:1])


@on_gpu
def test_jagged_tensors(active, device):
    def function(*tensors):
        offsets = torch.tensor([0, 5, 140], device=device)
        q, k, v = (torch.nested.nested_tensor_from_jagged(t, offsets, None, 1, 5, 135).transpose(1, 2) for t in tensors)
        return sdpa(q, k, v, is_causal=True).transpose(1, 2).values()

    reference = functools.partial(one_by_one, keys=list(itertools.pairwise(ROWS)))
    assert_ours_and_right(function, list(random(3, 140, 2, 128, device=device)), reference)


@on_cpu
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"return_debug_mask": True}, "return_debug_mask must be False"),
        ({"alibi_slopes": torch.ones(4)}, "alibi_slopes must be None"),
        ({"seqused_k": torch.ones(3).int()}, "seqused_k has no gradient"),
        pytest.param({"block_table": torch.ones(3, 1).int()}, "block_table needs seqused_k", marks=with_caches),
    ],
)
def test_what_cannot_be_honoured_is_named(options, words, active, device):
    q, k, v = (each.requires_grad_() for each in packed(device))
    starts = integers(ROWS, device), integers(KEYS, device)
    with torch.enable_grad(), pytest.raises(ValueError, match=words):
        aten._flash_attention_forward(q, k, v, *starts, 135, 141, 0.0, True, **{"return_debug_mask": False} | options)


@pytest.mark.parametrize(
    ("dtype", "dim", "cause"), [(torch.float32, 64, "query is torch.float32"), (torch.bfloat16, 520, "1 to 512")]
)
def test_what_is_left_to_torch_warns(dtype, dim, cause, device):
    tensors = [each.to(dtype) for each in operands(device, dims=(dim, dim))]
    expected = causal(*tensors)
    with activated(device), pytest.warns(UserWarning, match=f"runs on torch's kernels.*{cause}") as caught:
        assert torch.equal(causal(*tensors), expected)
    assert caught[0].filename == sdpa.__code__.co_filename


def ran_torchs(function, tensors):
    with profiled() as names:
        function(*tensors)
    return any(map(TORCHS.search, names)) and not any(OURS in name or "fmhagen" in name for name in names)


def test_another_backend_can_be_chosen(active, device):
    with sdpa_kernel(SDPBackend.MATH):
        assert ran_torchs(causal, operands(device))


def test_restoring_undoes_everything_and_compiled_functions_follow(device):
    def state():
        names = ["aten::scaled_dot_product_attention", FLASH, "aten::_flash_attention_backward"]
        return [*map(torch._C._dispatch_dump, names), torch.compiler.config.cache_key_tag]

    tensors, before = operands(device), state()
    functions = [causal, torch.compile(masked, backend=backend_for(device), fullgraph=True)]
    for _ in range(2):
        assert all(ran_torchs(function, tensors) for function in functions)
        with activated(device):
            assert current_flash_attention_impl() == "fmhagen"
            assert not any(ran_torchs(function, tensors) for function in functions)
        assert state() == before
