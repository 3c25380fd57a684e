"""Calls on meta tensors: shapes with no GPU, and a record of the kernels that a GPU would need."""

import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from fmhagen.loading.sources import module_of, path_of
from tests.api.test_attention import CALLS, meta, problem

pytest_plugins = ["tests.support.doubles"]


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("FMHAGEN_RECORD", raising=False)


@pytest.fixture
def record(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path / "record"))
    monkeypatch.setenv("FMHAGEN_ARCH", "sm_90a")
    return lambda: {module_of(spec).digest for spec in (tmp_path / "record").iterdir()}


def on_meta(arguments):
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    shared = arguments["v"].data_ptr() == arguments["k"].data_ptr()
    return moved | {"v": moved["k"][..., : moved["v"].shape[-1]]} if shared else moved


@pytest.mark.parametrize("name", CALLS)
def test_a_meta_call_records_the_kernel_and_gives_the_shapes_of_a_real_one(name, loads, record):
    arguments = problem(name, "cpu")[0] | {"return_lse": True}
    shapes = fmhagen.attention(**on_meta(arguments))
    recorded = record()
    assert not loads and all(tensor.is_meta for tensor in shapes)
    results = fmhagen.attention(**arguments)
    assert [(t.shape, t.stride(), t.dtype) for t in shapes] == [(t.shape, t.stride(), t.dtype) for t in results]
    assert recorded == {loads[0].module.digest}


def test_each_kind_of_call_is_recorded(record, monkeypatch):
    q, k, v = (meta(1, 2, 70, 512) for _ in "qkv")
    fmhagen.scaled_dot_product_attention(q, k, k)
    fmhagen.scaled_dot_product_attention(q, k, v)
    with FlopCounterMode(display=False):
        fmhagen.scaled_dot_product_attention(q, k, v, is_causal=True)
    monkeypatch.setenv("FMHAGEN_ARCH", "sm_100a")
    fmhagen.scaled_dot_product_attention(q, k, v)
    assert len(record()) == 4


def test_shapes_need_no_setting_and_are_checked():
    q, k = meta(2, 9, 4, 192), meta(2, 30, 2, 192)
    assert fmhagen.attention(q, k, meta(2, 30, 2, 128)).shape == (2, 9, 4, 128)
    with pytest.raises(ValueError, match="seq_k is 30 in k"):
        fmhagen.attention(q, k, meta(2, 31, 2, 128))


@pytest.mark.parametrize(("arch", "message"), [("", "set FMHAGEN_ARCH to sm_90a or"), ("sm_80", "is 'sm_80'")])
def test_a_record_needs_its_architecture(arch, message, record, monkeypatch):
    monkeypatch.setenv("FMHAGEN_ARCH", arch)
    with pytest.raises(fmhagen.KernelError, match=message):
        fmhagen.attention(*(meta(1, 9, 2, 64) for _ in "qkv"))


def test_a_model_that_loads_its_kernels_is_recorded_with_no_gpu(record):
    kernel = fmhagen.load("hd256_smemp_unnormalized")
    dtype = torch.bfloat16 if kernel.interface.dtype == "bf16" else torch.float16
    part = kernel(*(meta(1, 9, 2, 256, dtype=dtype) for _ in "qkv"))
    assert [(t.shape, t.is_meta) for t in fmhagen.merge([part])] == [((1, 9, 2, 256), True), ((1, 2, 9), True)]
    assert record() == {module_of("hd256_smemp_unnormalized").digest}
    with pytest.raises(ValueError, match=r"q is on cpu, and .* runs on meta"):
        kernel(*torch.zeros(3, 1, 9, 2, 256, dtype=dtype))


def test_a_pickle_holds_the_text_that_was_loaded(record):
    """Users keep these bytes, so they must always open."""
    text = "arch: sm_90a\ndtype: bf16\nhead_dim: 64\n"
    stored = b"cfmhagen.api.load\nrestore\n(Vmine.yaml\nV%s\nNI00\ntR." % text.replace("\n", "\\u000a").encode()
    kernel = pickle.loads(stored)
    assert (kernel.name, kernel.__reduce__()[1]) == ("mine", ("mine.yaml", text, None, False))
    module = fmhagen.load(path_of("hd64_sm90").parents[1] / "generated" / "hd64_sm90.py")
    assert pickle.loads(pickle.dumps(module)).key == module.key
