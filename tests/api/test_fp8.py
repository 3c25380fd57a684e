"""FP8 tensors and their scales, through `attention`, a loaded kernel and the drop-ins."""

import itertools
import math

import pytest
import torch
import yaml
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from fmhagen.flash_attn import flash_attn_func, flash_attn_with_kvcache
from fmhagen.integrations import sdpa
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.verify.judge import RELATIVE_L2
from tests.api.test_attention import meta
from tests.api.test_torch_compile import backend_for
from tests.support.activation import activated

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it

BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
FNUZ = torch.float8_e4m3fnuz


def random(*shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def dense(device, q_dtype=BF16):
    q = random(2, 200, 4, 128, dtype=q_dtype, device=device)
    return {"q": q} | {name: random(2, 333, 2, 128, dtype=E4M3, device=device) for name in "kv"}


def scales_for(call, make=lambda heads: 0.5 + torch.rand(heads)):
    stored = (name for name in "qkv" if call[name].itemsize == 1)
    return {f"{name}_scale": make(call[name].shape[-2]).to(call["q"].device) for name in stored}


def exact(q, k, v, q_scale=None, k_scale=None, v_scale=None):
    """Causal attention in float64, on the values that the tensors stand for."""
    pairs = zip((q, k, v), (q_scale, k_scale, v_scale), strict=True)
    q, k, v = (each.double() * (1 if scale is None else scale.double().reshape(-1, 1)) for each, scale in pairs)
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    hidden = torch.ones_like(logits, dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
    return torch.einsum("bhqk,bkhd->bqhd", logits.masked_fill(hidden, -math.inf).softmax(3), v)


def assert_right(out, expected, dtype=BF16):
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert (out - expected).norm() <= RELATIVE_L2[dtype] * expected.norm()


@pytest.mark.parametrize("q_dtype", [BF16, E4M3])
def test_a_scale_is_one_number_or_one_a_head_or_left_out(q_dtype, device):
    call = dense(device, q_dtype)
    by_head, single = scales_for(call), scales_for(call, lambda heads: 0.5 + torch.rand(()))
    for scales in (
        {},
        by_head,
        single,
        {"v_scale": by_head["v_scale"]},
        {name: scale[None] for name, scale in single.items()},
        {name: scale.expand(by_head[name].shape) for name, scale in single.items()},
        {name: scale.repeat_interleave(2)[::2] for name, scale in by_head.items()},
    ):
        assert_right(fmhagen.attention(**call, **scales, causal=True), exact(**call, **scales))


def test_one_kernel_serves_all_scales_and_none_is_made_or_copied(loads):
    call, scale = dense("cpu"), torch.ones(1).expand(2)
    for scales in ({}, scales_for(call), {"k_scale": scale}):
        fmhagen.attention(**call, **scales)
    assert len(loads) == 1
    launches, interface = [], loads[0].module.interface
    kernel = Kernel("spy", interface, lambda *each: launches.append(each), {scale.device: 1})
    kernel(**call, k_scale=scale, out=torch.empty_like(call["q"]))
    passed = dict(zip(interface.tensors, launches[0][1:], strict=False))
    assert passed["k"] is call["k"] and passed["k_scale"] is scale and passed["v_scale"] is None


def test_an_fp8_q_gives_fp16_in_an_out_of_that_type_also_in_a_graph(device):
    call = dense(device, E4M3)
    call |= scales_for(call)
    compiled = torch.compile(fmhagen.attention, backend=backend_for(device), fullgraph=True)
    for function in (fmhagen.attention, compiled):
        out = torch.zeros_like(call["q"], dtype=FP16)
        function(**call, causal=True, out=out)
        assert_right(out, exact(**call), FP16)


@pytest.mark.parametrize("q_dtype", [BF16, E4M3])
def test_a_compiled_call_has_the_bits_of_a_plain_one(q_dtype, device):
    def model(call):
        return fmhagen.attention(**call, causal=True) * 2

    call = dense(device, q_dtype)
    compiled = torch.compile(model, backend=backend_for(device), fullgraph=True, dynamic=True)
    for scales in (scales_for(call), {"k_scale": torch.tensor(0.7, device=device)}):
        out = compiled(call | scales)
        assert torch.equal(out, model(call | scales))
        assert_right(out / 2, exact(**call, **scales))


@pytest.mark.gpu
def test_a_replay_sees_changed_scales():
    call = dense("cuda")
    call |= scales_for(call)
    fmhagen.attention(**call, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fmhagen.attention(**call, causal=True)
    for _ in range(2):
        call["k_scale"].mul_(1.3), call["v_scale"].mul_(-3)
        graph.replay()
        assert_right(out, exact(**call))


def mixed_step(device, pages):
    """A prefill, a chunk and two decodes."""
    queries, keys = [150, 40, 1, 1], [150, 300, 700, 33]
    call = {"q": random(sum(queries), 4, 128, dtype=FP16, device=device)}
    call |= {name: random(pages, 16, 2, 128, dtype=E5M2, device=device) for name in "kv"}
    integers = {"cu_seqlens_q": [0, *itertools.accumulate(queries)], "seqlens_k": keys}
    places = {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in integers.items()}
    return call, scales_for(call), places | {"page_table": torch.randperm(pages, device=device)[:176].int().view(4, 44)}


def test_a_mixed_step_on_pages(device):
    call, scales, places = mixed_step(device, 200)
    out = fmhagen.attention(**call, **scales, **places, causal=True)
    spans = itertools.starmap(slice, itertools.pairwise(places["cu_seqlens_q"].tolist()))
    for rows, length, pages in zip(spans, places["seqlens_k"], places["page_table"], strict=True):
        k, v = (call[name].float()[pages].flatten(0, 1)[None, :length] for name in "kv")
        assert_right(out[None, rows], exact(call["q"][None, rows], k, v, **scales), FP16)


@pytest.mark.gpu
def test_nothing_the_size_of_the_cache_is_allocated():
    call, scales, places = mixed_step("cuda", 2**16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fmhagen.attention(**call, **scales, **places, causal=True)
    assert torch.cuda.max_memory_allocated() - before < call["k"].nbytes / 4


def test_a_loaded_kernel_takes_scales_plainly_and_as_an_op(load, device):
    kernel, call = load("kv_dtype: e4m3\nq_dtype: e4m3\nmask: causal\noperands: {v: k}"), dense(device, E4M3)
    scales, q, k = scales_for(call), call["q"], call["k"]
    compiled = torch.compile(lambda **named: kernel(q, k, **named), backend=backend_for(device), fullgraph=True)
    for named in (scales, {}):
        out = kernel(q, k, **named)
        assert torch.equal(out, compiled(**named))
        assert_right(out, exact(q, k, k, **named))


def test_vmap_maps_a_scale_and_flops_are_counted(loads):
    call, scales = dense("cpu", E4M3), 0.5 + torch.rand(2, 2)
    twice = torch.vmap(lambda scale: fmhagen.attention(**call, k_scale=scale, causal=True))(scales)
    assert_right(twice, torch.stack([exact(**call, k_scale=scale) for scale in scales]))
    with FlopCounterMode(display=False) as counter:
        fmhagen.attention(**call, **scales_for(call))
    assert counter.get_total_flops() == 4 * call["q"].numel() * 333


@pytest.mark.parametrize(
    ("q", "kv", "out", "types"),
    [
        (FP16, E5M2, None, {"dtype": "fp16", "kv_dtype": "e5m2"}),
        (E4M3, E4M3, None, {"dtype": "bf16", "kv_dtype": "e4m3", "q_dtype": "e4m3"}),
        (E4M3, E4M3, FP16, {"dtype": "fp16", "kv_dtype": "e4m3", "q_dtype": "e4m3"}),
    ],
)
def test_types_of_the_spec_and_of_meta_and_fake_results(q, kv, out, types):
    def call():
        operands = {name: meta(2, 90, 4, 64, dtype=dtype) for name, dtype in zip("qkv", (q, kv, kv), strict=True)}
        return operands | {"k_scale": meta(4, dtype=FP32), "out": out and meta(2, 90, 4, 64, dtype=out)}

    spec = yaml.safe_load(fmhagen.spec_for(**call(), arch="sm_90a"))
    assert {key: value for key, value in spec.items() if key.endswith("dtype")} == types
    with FakeTensorMode():
        fake = fmhagen.attention(**call())
    assert fake.dtype == fmhagen.attention(**call()).dtype == {"bf16": BF16, "fp16": FP16}[types["dtype"]]


def zeros(dtype, columns=128):
    return torch.zeros(2, 9, 2, columns, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_scale": torch.ones(3)}, r"k_scale has shape \(3,\), and must be \(\) or \(1,\), or \(2,\) for k's heads"),
        ({"v_scale": torch.ones(1, 1)}, r"v_scale has shape \(1, 1\)"),
        ({"v_scale": torch.ones(0)}, r"v_scale has shape \(0,\)"),
        ({"k_scale": torch.ones(2, dtype=BF16)}, "k_scale is torch.bfloat16, and this kernel needs torch.float32"),
        ({"k_scale": meta(2, dtype=FP32)}, "k_scale is on meta, and q is on cpu"),
        ({"k_scale": 0.5}, "k_scale must be a torch.Tensor, not float"),
        ({"q_scale": torch.ones(2)}, "q_scale is given, and q is torch.bfloat16: only an FP8 tensor has a scale"),
        ({"k": zeros(BF16), "v": zeros(BF16), "k_scale": torch.ones(2)}, "k_scale is given, and k is torch.bfloat16"),
        ({"v": zeros(E5M2)}, "v is torch.float8_e5m2, and must be torch.float8_e4m3fn, as k is"),
        ({"k": zeros(BF16)}, "v is torch.float8_e4m3fn, and must be torch.bfloat16, as k is"),
        ({"q": zeros(E4M3), "k": zeros(BF16)}, "k is torch.bfloat16, and must be torch.float8_e4m3fn, as q is"),
        ({"q": zeros(E4M3), "k": zeros(E5M2)}, "k is torch.float8_e5m2, and must be torch.float8_e4m3fn, as q is"),
        ({"q": zeros(E5M2)}, "q is torch.float8_e5m2, and in 8 bits must be torch.float8_e4m3fn"),
        ({"k": zeros(FNUZ)}, "k is torch.float8_e4m3fnuz, and in 8 bits must be torch.float8_e4m3fn or"),
        ({"q": zeros(E4M3), "out": zeros(E4M3)}, "out is torch.float8_e4m3fn, and this kernel needs torch.bfloat16"),
        ({"v": zeros(E4M3, 72)}, "v has a head dim of 72, which in FP8 must be a multiple of 16"),
        ({"k": zeros(E4M3, 136)[..., :128]}, "k cannot be read in place, and an FP8 cache is never copied: its last"),
        ({"v": zeros(E4M3, 144)[..., 8:136]}, "v cannot be read in place"),
        ({"q": zeros(BF16).requires_grad_()}, "q requires grad, and there is no gradient through FP8"),
        ({"v": zeros(E4M3).requires_grad_()}, "v requires grad, and there is no gradient through FP8"),
        ({"k_scale": torch.ones(2).requires_grad_()}, "k_scale requires grad, and there is no gradient through FP8"),
        ({"sinks": torch.ones(2).requires_grad_()}, "sinks requires grad, and there is no gradient through FP8"),
    ],
)
def test_a_wrong_argument_is_named(changes, message, loads):
    call = {"q": zeros(BF16), "k": zeros(E4M3), "v": zeros(E4M3)}
    fmhagen.attention(**call)
    with pytest.raises((TypeError, ValueError), match=message):
        fmhagen.attention(**call | changes)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_loaded_kernel_and_a_transform_name_their_faults(load):
    kernel, q, k, scale = load("kv_dtype: e4m3"), zeros(BF16), zeros(E4M3), torch.ones(2)
    with pytest.raises(TypeError, match="takes no q_scale: that needs a spec with `q_dtype`"):
        kernel(q, k, k, q_scale=scale)
    with pytest.raises(TypeError, match="takes no v_scale: that needs a spec with `kv_dtype`"):
        load("")(q, q, q, v_scale=scale)
    for function in (kernel, fmhagen.attention):
        with pytest.raises(ValueError, match="k_scale requires grad, and there is no gradient through FP8"):
            torch.func.grad(lambda scale, function=function: function(q, k, k, k_scale=scale).sum())(scale)


def test_the_drop_ins_read_fp8_with_scales_of_one(loads, monkeypatch):
    q, k, v = (call := dense("cpu")).values()
    lengths = torch.full((2,), 333, dtype=torch.int32)
    assert_right(flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True), exact(**call))
    out, _, weights = flash_attn_func(q.to(E4M3), k, v, 0.5, return_attn_probs=True)
    assert out.dtype == weights.dtype == BF16 and (weights < 0).any()
    heads_first = (each[:, :200].transpose(1, 2) for each in (q, k, v))
    out = fmhagen.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert_right(out.transpose(1, 2), exact(q, k[:, :200], v[:, :200]))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: True)
    assert [each.dtype for each in sdpa.autocast(q.float(), k, v)] == [torch.get_autocast_dtype("cuda"), E4M3, E4M3]


def test_the_drop_ins_never_write_or_copy_an_fp8_cache(loads):
    q, k = zeros(BF16), zeros(E4M3)
    with pytest.raises(ValueError, match=r"^k cannot be appended to an FP8 cache"):
        flash_attn_with_kvcache(q, k, k, q[:, :1], q[:, :1], cache_seqlens=3)
    with pytest.raises(ValueError, match="k_cache has a head dim of 60, which in FP8 must be a multiple of 16"):
        flash_attn_with_kvcache(q[..., :60], k[..., :60], k[..., :60])
    with pytest.raises(ValueError, match="key is in FP8, so nothing may broadcast"):
        fmhagen.scaled_dot_product_attention(q, k[:1], k[:1])


def test_torchs_function_and_transformers_refuse_an_fp8_cache():
    q, k = zeros(BF16), zeros(E4M3)
    warns = pytest.warns(UserWarning, match="not on fmhagen's: value is torch.float8_e4m3fn")
    with activated(q.device), warns, pytest.raises(RuntimeError, match="same dtype"):
        torch.nn.functional.scaled_dot_product_attention(q, k, k)
    pytest.importorskip("transformers")
    from fmhagen.integrations.transformers.backend import attend

    with pytest.raises(ValueError, match=r"key is torch\.float8_e4m3fn, and a layer passes no scales"):
        attend(torch.nn.Identity(), q, k, k, None)
