"""`attention`, `spec_for` and `scaled_dot_product_attention`."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

import fmhagen
from fmhagen.api.kernels import forget_kernels
from fmhagen.loading.sources import module_of
from fmhagen.runtime.call import allocation
from fmhagen.runtime.interface import Mask
from fmhagen.verify.inputs import Inputs, keywords, lay_out
from fmhagen.verify.judge import Expected
from tests.support import fakes

pytest_plugins = ["tests.support.doubles"]

D128 = {"head_dim_qk": 128, "head_dim_v": 128}
# The options of a call, the interface that they stand for, and the queries and keys of each sequence.
CALLS = {
    "causal": ({"causal": True}, D128 | {"mask": fakes.CAUSAL}, [200, 200], [333, 333]),
    "two-sided window": (
        {"window": (40, 7), "align": "top_left", "softcap": 2, "score": fakes.ALIBI},
        {"dtype": "fp16", "head_dim_qk": 192, "head_dim_v": 128, "softcap": 2.0, "score": fakes.ALIBI}
        | {"mask": Mask(left=40, right=7, align="top_left")}
        | fakes.taking("sinks", "parameter_slope"),
        [200],
        [333],
    ),
    "ragged": (
        {"causal": True},
        D128 | {"mask": fakes.CAUSAL} | fakes.taking(*fakes.VARLEN),
        [5, 0, 300],
        [70, 9, 300],
    ),
    "padded cache": ({"num_splits": 3}, D128 | fakes.taking(*fakes.PADDED), [1, 1], [700, 33]),
    "paged MLA": (
        {},
        {"head_dim_qk": 576, "head_dim_v": 512, "page": 16, "tensors": ("q", "k", *fakes.PAGED, "out")},
        [1, 1],
        [700, 33],
    ),
}


def random(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype)


def problem(name, device):
    options, changes, rows, keys = CALLS[name]
    interface = fakes.interface(**changes)
    inputs = Inputs.random(interface, torch.Generator(device).manual_seed(0), rows, keys, heads=(4, 2))
    arguments = keywords(lay_out(inputs, interface), interface)
    arguments.setdefault("v", arguments["k"][..., : interface.head_dim_v])
    return arguments | options, Expected.of(inputs, interface)


@pytest.mark.parametrize("name", CALLS)
def test_attention_is_right(name, device):
    arguments, expected = problem(name, device)
    results = fmhagen.attention(**arguments, return_lse=name == "two-sided window")
    results = results if isinstance(results, tuple) else (results,)
    assert list(expected.misses(*(tensor[None] if name == "ragged" else tensor for tensor in results))) == []


@pytest.mark.parametrize("name", CALLS)
def test_saved_spec_is_the_kernel_that_attention_uses(name, loads, tmp_path):
    arguments, _ = problem(name, "cpu")
    fmhagen.attention(**arguments)
    (tmp_path / "saved.yaml").write_text(fmhagen.spec_for(**arguments, arch="sm_90a"))
    assert module_of(tmp_path / "saved.yaml").digest == loads[0].module.digest


@pytest.mark.parametrize(
    ("seq", "options", "spec"),
    [
        (9, {}, {}),
        (9, {"causal": True, "scale": 0.5}, {"mask": "causal"}),
        (9, {"align": "top_left"}, {}),
        (9, {"causal": True, "window": 128}, {"mask": {"left": 127, "right": 0}}),
        (9, {"causal": True, "window": [5, 5]}, {"mask": {"left": 5, "right": 0}}),
        (9, {"window": 128}, {"mask": {"left": 127, "right": 127}}),
        (9, {"window": (None, 3), "align": "top_left"}, {"mask": {"right": 3, "align": "top_left"}}),
        (9, {"window": (1, 2**31 - 1)}, {"mask": {"left": 1}}),
        (9, {"window": (2**63, 2**30)}, {"mask": {"right": 2**30}}),
        (9, {"causal": True, "window": 2**31 - 1}, {"mask": "causal"}),
        (9, {"window": np.int64(16)}, {"mask": {"left": 15, "right": 15}}),
        (9, {"window": (np.int32(3), np.uint8(0))}, {"mask": {"left": 3, "right": 0}}),
        (9, {"softcap": 0.0}, {}),
        (9, {"softcap": np.float32(30)}, {"softmax": {"softcap": 30.0}}),
        (9, {"sinks": meta(4), "softcap": 30}, {"softmax": {"sink": True, "softcap": 30.0}}),
        (4, {}, {"decode": True}),
        (9, {"seqlens_k": meta(2)}, {"cache": "padded"}),
    ],
)
def test_spec_from_meta_tensors(seq, options, spec):
    """test_choice.py has the schedules."""
    q, k, v = meta(2, seq, 4, 128), meta(2, 96, 4, 128), meta(2, 96, 4, 128)
    values = yaml.safe_load(fmhagen.spec_for(q, k, v, arch="sm_90a", return_lse=True, **options))
    del values["schedule"]
    assert values == {"arch": "sm_90a", "dtype": "bf16", "head_dim": 128} | spec


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (24, 1), (16, 16), (96, 32), (256, 64)])
def test_pages_of_any_size_are_read_in_the_largest_pieces_that_fit(size, rows):
    q, k, v = meta(2, 9, 4, 64), meta(2, size, 4, 64), meta(2, size, 4, 64)
    values = yaml.safe_load(fmhagen.spec_for(q, k, v, arch="sm_90a", seqlens_k=meta(2), page_table=meta(2, 1)))
    assert (values["cache"], values["tiler"]) == ("paged", {"page": rows})


def test_spec_sees_that_v_is_k_and_leaves_out_an_unwanted_lse():
    q, k = meta(1, 9, 4, 576), meta(1, 9, 1, 576)
    spec = yaml.safe_load(fmhagen.spec_for(q, k, k[..., :512], arch="sm_90a"))
    assert (spec["head_dim"], spec["operands"], spec["softmax"]) == ({"qk": 576, "v": 512}, {"v": "k"}, {"lse": False})
    q, k, v = meta(1, 9, 3, 4, 128).unbind(2)
    assert "operands" not in yaml.safe_load(fmhagen.spec_for(q, k, v, arch="sm_100a"))


def test_spec_for_refuses_what_attention_would(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    q, k, v = (meta(1, 9, 4, 60) for _ in range(3))
    with pytest.raises(ValueError, match="pass arch="):
        fmhagen.spec_for(q, k, v)
    with pytest.raises(fmhagen.SpecError, match="must be a multiple of 8, not 60"):
        fmhagen.spec_for(q, k, v, arch="sm_90a")
    with pytest.raises(TypeError, match=r"spec_for.*'casual'"):
        fmhagen.spec_for(q, k, v, arch="sm_90a", casual=True)


def test_a_kernel_is_loaded_once_for_all_shapes_and_scales(loads):
    for batch, seq, heads, scale in [(1, 9, 2, None), (2, 40, 4, 0.5), (3, 7, 6, 1)]:
        fmhagen.attention(random(batch, seq, heads, 64), *random(2, batch, 33, 2, 64), causal=True, scale=scale)
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a torch.Tensor, not list"),
        ({"v": None}, TypeError, "v must be a torch.Tensor, not NoneType"),
        ({"q": random(9, 64)}, ValueError, r"q has shape \(9, 64\)"),
        ({"q": random(9, 2, 64)}, ValueError, r"q has shape \(9, 2, 64\)"),
        ({"q": random(1, 9, 2, 64).float()}, ValueError, "q is torch.float32, and must be torch.bfloat16 or"),
        ({"k": random(1, 9, 2, 64).half()}, ValueError, "k is torch.float16"),
        ({"window": (-1, 0)}, ValueError, "or None for no limit"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": True}, ValueError, "window is True"),
        ({"window": (1.5, 0)}, ValueError, "window is"),
        ({"align": "left"}, ValueError, "align is 'left'"),
        ({"deterministic": "no"}, TypeError, "deterministic must be None, True or False"),
        ({"softcap": "30"}, TypeError, "softcap must be a number"),
        ({"softcap": -1.0}, fmhagen.SpecError, "softcap"),
        ({"score": "score\narch: x"}, fmhagen.SpecError, "score"),
        ({"parameters": [random(2)]}, TypeError, "parameters must be a dict"),
        ({"sinks": random(3).float()}, ValueError, "sinks has shape"),
        ({"cu_seqlens_q": [0, 9]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"cu_seqlens_k": torch.tensor([0, 9]).int()}, TypeError, "cu_seqlens_k"),
        ({"page_table": torch.zeros(1, 1).int()}, TypeError, "also needs seqlens_k"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_compiled(changes, error, message, loads):
    with pytest.raises(error, match=message):
        fmhagen.attention(**dict(zip("qkv", random(3, 1, 9, 2, 64), strict=True)) | changes)
    assert not loads


@pytest.mark.parametrize(
    ("good", "bad"), [({"softcap": 1}, {"softcap": True}), ({"num_splits": 1}, {"num_splits": 1.0})]
)
def test_a_good_call_does_not_let_an_equal_bad_one_through(good, bad, loads):
    tensors = random(3, 1, 9, 2, 64)
    fmhagen.attention(*tensors, **good)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        fmhagen.attention(*tensors, **bad)


def test_a_call_whose_v_is_k_does_not_serve_one_whose_v_is_not(loads):
    q, k, v = random(3, 1, 9, 2, 512)
    shared, own = fmhagen.attention(q, k, k), fmhagen.attention(q, k, v)
    assert [target.module.interface.v_is_k for target in loads] == [True, False]
    assert not torch.equal(shared, own)


def test_a_k_that_is_the_front_of_v_is_read_as_a_copy_would_be(device):
    q, v = random(1, 70, 2, 64, device=device), random(1, 90, 2, 128, device=device)
    assert torch.equal(fmhagen.attention(q, v[..., :64], v), fmhagen.attention(q, v[..., :64].clone(), v))


def test_a_v_that_must_be_k_and_is_not(loads):
    q, k = random(2, 1, 9, 1, 576)
    with pytest.raises(fmhagen.SpecError, match=r"v must be the view k\[..., :512\].* slice v inside it"):
        fmhagen.attention(q, k, k[..., :512].clone())


def test_numbers_of_numpy_and_torch_are_numbers(device):
    q, k, v = random(3, 1, 2, 70, 128, device=device)
    expected = fmhagen.scaled_dot_product_attention(q, k, v, scale=0.25)
    for scale in (torch.tensor(0.25), torch.tensor(0.25, device=device), np.float32(0.25)):
        assert torch.equal(fmhagen.scaled_dot_product_attention(q, k, v, scale=scale), expected)
    arguments, _ = problem("padded cache", device)
    expected = fmhagen.attention(**arguments | {"scale": 0.25})
    assert torch.equal(
        fmhagen.attention(**arguments | {"num_splits": np.int64(3), "scale": torch.tensor(0.25)}), expected
    )


def test_a_torch_for_an_old_cuda_is_refused_before_any_library_is_opened(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    with pytest.raises(fmhagen.KernelError, match=r"built for CUDA 12\.6, and fmhagen's kernels need 12\.8 or later"):
        fmhagen.load("hd128_causal_sm90")


def test_tensors_off_the_gpu_are_refused():
    with pytest.raises(ValueError, match="q is on cpu, and fmhagen's kernels run on"):
        fmhagen.attention(*random(3, 1, 9, 2, 64))


def test_threads_load_and_call_at_once(device):
    forget_kernels()
    problems = [problem(name, device) for name in ("causal", "padded cache")] * 4
    together = threading.Barrier(len(problems))

    def misses(arguments, expected):
        stream = torch.cuda.Stream() if device.type == "cuda" else None
        together.wait()
        with torch.cuda.stream(stream):
            return [miss for _ in range(3) for miss in expected.misses(fmhagen.attention(**arguments))]

    if device.type == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(problems)) as pool:
        assert list(pool.map(misses, *zip(*problems, strict=True))) == [[]] * len(problems)


@pytest.mark.parametrize("current", [0, 1])
def test_results_are_allocated_on_the_tensors_gpu(current, monkeypatch):
    monkeypatch.setattr(allocation, "_current_gpu", lambda: current)
    monkeypatch.setattr(allocation, "_ON_CURRENT_GPU", lambda *layout: torch.device("cuda", current))
    monkeypatch.setattr(torch, "empty_strided", lambda *layout, dtype, device: device)
    gpu = torch.device("cuda", 1)
    assert allocation.allocator_on(gpu)((1,), (1,), torch.float32) == gpu


@pytest.mark.gpu
def test_the_path_for_another_gpu_gives_the_same_bits(monkeypatch):
    arguments, _ = problem("padded cache", torch.device("cuda"))
    out = fmhagen.attention(**arguments)
    monkeypatch.setattr(allocation, "_current_gpu", lambda: out.device.index + 1)
    assert torch.equal(fmhagen.attention(**arguments), out)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("current", "other"), [(0, 1), (1, 0)])
def test_tensors_on_a_gpu_that_is_not_the_current_one(current, other):
    arguments, expected = problem("causal", torch.device("cuda", other))
    with torch.cuda.device(current):
        out = fmhagen.attention(**arguments)
        assert (torch.cuda.current_device(), out.device.index) == (current, other)
    assert list(expected.misses(out)) == []


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "options"),
    [
        ((2, 4, 70), (2, 4, 200), {"is_causal": True}),
        ((2, 4, 200), (2, 2, 70), {"is_causal": True, "enable_gqa": True, "scale": 0.05}),
        ((2, 4, 70), (1, 1, 90), {"is_causal": True}),
        ((4, 70), (4, 90), {"is_causal": True}),
        ((70,), (90,), {"is_causal": True}),
        ((2, 3, 4, 70), (3, 2, 90), {"is_causal": True, "enable_gqa": True}),
        ((2, 4, 70), (2, 4, 200), {}),
    ],
)
def test_sdpa_agrees_with_torch(q_shape, kv_shape, options, device):
    query, (key, value) = random(*q_shape, 128, device=device), random(2, *kv_shape, 128, device=device)
    out = fmhagen.scaled_dot_product_attention(query, key, value, **options)
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), **options)
    assert (out.shape, out.dtype) == (exact.shape, query.dtype)
    assert (out - exact).norm() <= 5e-3 * exact.norm()


@pytest.mark.parametrize("heads", [(4, 2, 1), (4, 1, 4), (6, 2, 3)])
def test_sdpa_groups_keys_and_values_separately(heads, device):
    tensors = [random(2, count, 70, 128, device=device) for count in heads]
    out = fmhagen.scaled_dot_product_attention(*tensors, enable_gqa=True)
    exact = F.scaled_dot_product_attention(*(tensor.double() for tensor in tensors), enable_gqa=True)
    assert (out - exact).norm() <= 5e-3 * exact.norm()


def test_sdpa_reads_each_calls_own_tensors_whatever_their_layout(device):
    """Only the first call of a kind makes views, so the second shows whether what it kept is right."""
    layouts = [
        lambda seq: random(2, 4, seq, 128, device=device),
        lambda seq: random(2, seq, 4, 128, device=device).transpose(1, 2),
        lambda seq: random(2, 4, 128, seq, device=device).mT,  # TMA cannot address it
    ]
    for layout, seq_q in itertools.product(layouts * 2, (70, 1)):
        query, key, value = layout(seq_q), layout(90), layout(90)
        out = fmhagen.scaled_dot_product_attention(query, key, value)
        exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
        assert (out - exact).norm() <= 5e-3 * exact.norm()
        assert out.transpose(1, 2).is_contiguous()


def test_sdpa_follows_autocast(device):
    inputs = random(3, 1, 2, 70, 128, device=device)
    torch.set_autocast_enabled("cuda", True)  # torch.autocast declines where there is no GPU
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        out = fmhagen.scaled_dot_product_attention(*inputs.float())
        for dtype in (torch.float64, torch.int32):
            with pytest.raises(ValueError, match=f"q is {dtype}"):
                fmhagen.scaled_dot_product_attention(*inputs.to(dtype))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    assert torch.equal(out, fmhagen.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_mask": torch.full((9, 8), -math.inf)}, "must broadcast to"),
        ({"dropout_p": 1.1}, "dropout_p is 1.1, and must be from 0 to 1"),
        ({"query": random(1, 4, 9, 64)}, "pass enable_gqa=True"),
        ({"query": random(1, 3, 9, 64), "enable_gqa": True}, "3 heads, which is no multiple of k's 2"),
        ({"value": random(1, 3, 9, 64), "enable_gqa": True}, "2 heads, which key's 2 and value's 3 must both divide"),
        ({"key": random(1, 2, 9, 64).to_sparse()}, "key is a sparse or nested tensor"),
        ({"query": random(64)}, "need 2 dimensions or more"),
    ],
)
def test_sdpa_refuses_what_it_cannot_do(changes, message, loads):
    arguments = dict(zip(("query", "key", "value"), random(3, 1, 2, 9, 64), strict=True))
    with pytest.raises(ValueError, match=message):
        fmhagen.scaled_dot_product_attention(**arguments | changes)


def test_sdpa_names_what_is_no_tensor():
    with pytest.raises(TypeError, match=r"value must be a torch\.Tensor, not list"):
        fmhagen.scaled_dot_product_attention(*random(2, 1, 2, 9, 64), [1.0])
