"""Conditions, mask tensors and chosen keys, by every way in. Those tests that also run on a GPU share eight kernels."""

import functools
import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import fmhagen
from fmhagen.runtime import loader
from tests.api.test_attention import random
from tests.api.test_autograd import assert_near, assert_right, gradients, leaves, loss_of, on_cpu, way  # noqa: F401
from tests.api.test_torch_compile import backend_for, opcheck_each_call

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it
sdpa = fmhagen.scaled_dot_product_attention

DOCUMENTS = "doc[q_pos] == doc[k_pos] or k_pos < head"
SHAPES = [(), (90,), (70, 1), (70, 90), (4, 1, 90), (2, 1, 70, 90), (1, 4, 70, 90), (2, 4, 70, 90), (2, 1, 1, 1)]


@pytest.fixture
def training(device):
    if loader.arch_of(device) != "sm_90a":
        pytest.skip("only Hopper has a backward")
    with torch.enable_grad():
        yield


def plain(q, k, v, bias):
    """In float64. A row that sees no key gives 0."""
    q, k, v = (each.double().repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (q, k, v))
    bias = bias if bias.is_floating_point() else bias.double().log()
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 128**-0.5 + bias
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3).nan_to_num(), v)


def biased(q, k, v, bias):
    return fmhagen.attention(q, k, v, attn_mask=bias)


def seen(device, *shape):
    return torch.rand(shape, device=device) < 0.7 if shape else torch.tensor(True, device=device)


def bias_leaf(device, *shape):
    return torch.randn(shape, device=device).bfloat16().requires_grad_()


def documents(device, batch=2, seq_q=70, seq_k=90):
    """The options of a call, and the keys that its rows see."""
    doc = (torch.rand(batch, seq_k, device=device) < 0.05).cumsum(1).int()
    keys, heads = torch.arange(seq_k, device=device), torch.arange(4, device=device).view(4, 1, 1)
    visible = (doc[:, None, -seq_q:, None] == doc[:, None, None]) | (keys < heads)
    return {"where": DOCUMENTS, "labels": {"doc": doc}, "causal": True}, visible & (keys <= keys[-seq_q:, None])


def chosen(device, count=24):
    """Some are none, and some are listed twice."""
    indices = torch.randint(-9, 99, (2, 70, count), device=device, dtype=torch.int32)
    return {"indices": indices}, (indices[:, None, ..., None] == torch.arange(90, device=device)).sum(3)


def test_a_mask_broadcasts_from_any_rank_and_is_read_through_any_strides(device):
    q, k, v = leaves(device)
    masks = [seen(device, *shape) for shape in SHAPES]
    masks += [mask.expand(2, 4, 70, 90) for mask in masks] + [seen(device, 90, 70).T, seen(device, 70, 93)[:, 3:]]
    for mask in masks:
        assert_near([biased(q, k, v, mask)], [plain(q, k, v, mask)])


def test_a_mask_that_is_written_in_place_gives_its_new_result(device):
    (q, k, v), mask = leaves(device), seen(device, 70, 90)
    for _ in range(3):
        assert_near([biased(q, k, v, mask.copy_(seen(device, 70, 90)))], [plain(q, k, v, mask)])


@pytest.mark.usefixtures("training", "way")
@pytest.mark.parametrize("shape", [(90,), (4, 70, 90), (2, 1, 70, 90), (2, 4, 70, 90)])
def test_a_bias_gets_its_gradient(shape, device):
    assert_right(biased, plain, [*leaves(device), bias_leaf(device, *shape)])


@pytest.mark.usefixtures("training")
def test_a_bias_alone_or_expanded_gets_its_gradient_and_a_constant_one_none(device):
    tensors, bias = leaves(device), bias_leaf(device, 70, 90)
    assert_right(biased, plain, [*tensors, bias.detach()])
    assert_right(lambda *each: biased(*each[:3], each[3].expand(2, 4, -1, -1)), plain, [*tensors, bias])
    assert_right(biased, plain, [*(each.detach() for each in tensors), bias])


@pytest.mark.usefixtures("training", "way")
@pytest.mark.parametrize("pattern", [documents, chosen])
def test_a_condition_and_chosen_keys_with_their_gradients(pattern, device):
    (options, visible), tensors = pattern(device), leaves(device)
    ours, exact = functools.partial(fmhagen.attention, **options), functools.partial(plain, bias=visible)
    assert_near([ours(*tensors)], [exact(*tensors)])
    assert_right(ours, exact, tensors)


@pytest.mark.usefixtures("training")
def test_no_keys_give_the_result_of_no_keys(device):
    tensors = leaves(device)
    out, lse = fmhagen.attention(*tensors, **chosen(device, 0)[0], return_lse=True)
    assert not out.any() and lse.isneginf().all()
    assert not any(each.any() for each in torch.autograd.grad(out.sum(), tensors))
    tensors = [*leaves(device, seq_k=0), bias_leaf(device, 70, 1)]
    found = gradients(biased, tensors)
    assert [each.shape for each in found] == [each.shape for each in tensors] and not any(map(torch.any, found))


@pytest.mark.usefixtures("training")
def test_chosen_keys_refuse_to_be_deterministic(device):
    tensors, call = leaves(device), functools.partial(fmhagen.attention, **chosen(device)[0])
    with pytest.raises(RuntimeError, match="`indices` are summed in no fixed order"):
        call(*tensors, deterministic=True)
    expected, losses = gradients(call, tensors), [call(*tensors, deterministic=mode) for mode in (None, False, None)]
    losses = [loss_of(out) for out in losses]
    try:
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="`indices` are summed in no fixed order"):
            torch.autograd.grad(losses[0], tensors)
        assert_near(torch.autograd.grad(losses[1], tensors), expected)
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="`indices` are summed in no fixed order"):
            assert_near(torch.autograd.grad(losses[2], tensors), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@on_cpu
@pytest.mark.usefixtures("training", "way")
def test_a_loaded_kernel_gives_a_bias_its_gradient_only_if_its_spec_asks(load, device):
    tensors = [*leaves(device), bias_leaf(device, 1, 4, 70, 90)]
    able, unable = (load(f"mask: {{tensor: bf16}}\nbackward: {each}") for each in ("{bias: true}", "true"))
    assert_right(lambda q, k, v, bias: able(q, k, v, attn_mask=bias), plain, tensors)
    for kernel in (able, unable):
        assert_right(lambda q, k, v, b, f=kernel: f(q, k, v, attn_mask=b), plain, [*tensors[:3], tensors[3].detach()])
    with pytest.raises(ValueError, match=r"attn_mask requires grad.* add `backward: \{bias: true\}`"):
        unable(*tensors[:3], attn_mask=tensors[3])


@pytest.mark.usefixtures("training")
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length(device):
    def model(q, k, v, bias, doc):
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        by_document = fmhagen.attention(q, k, v, causal=True, where=DOCUMENTS, labels={"doc": doc})
        return by_document, sdpa(*heads_first, bias, enable_gqa=True)

    compiled = torch.compile(model, backend=backend_for(device), fullgraph=True, dynamic=True)
    for sizes in [(3, 70, 90), (5, 33, 41)]:
        doc = documents(device, *sizes)[0]["labels"]["doc"]
        tensors = [*leaves(device, *sizes), bias_leaf(device, 4, *sizes[1:]), doc]
        assert_near(gradients(compiled, tensors), gradients(model, tensors))


@on_cpu
@pytest.mark.usefixtures("training")
def test_opcheck_with_a_bias_and_sinks(device, monkeypatch):
    options = {"attn_mask": bias_leaf(device, 4, 1, 9), "sinks": torch.randn(4, requires_grad=True)}
    opcheck_each_call(monkeypatch, lambda: fmhagen.attention(*leaves(device, 2, 5, 9), **options))


@on_cpu
@pytest.mark.usefixtures("training")
def test_transforms_and_a_graph_that_was_traced_with_no_gradients(device):
    (q, k, v), biases = (each.detach() for each in leaves(device)), bias_leaf(device, 2, 70, 90)
    expected = torch.stack([gradients(biased, [q, k, v, bias])[0] for bias in biases])
    assert_near([torch.vmap(torch.func.grad(lambda bias: loss_of(biased(q, k, v, bias))))(biases)], [expected])
    mapped = torch.vmap(functools.partial(biased, q, k, v))
    assert_near(gradients(mapped, [biases], lambda outs: sum(map(loss_of, outs))), [expected])
    graph = make_fx(biased)(q, k, v, biases[0].detach())
    assert_near(gradients(graph, [q, k, v, biases[0]]), expected[:1])


@on_cpu
def test_an_exported_program_keeps_its_condition(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, doc):
            return fmhagen.attention(q, k, v, where=DOCUMENTS, labels={"doc": doc}, causal=True)

    (options, visible), tensors = documents(device), [each.detach() for each in leaves(device)]
    arguments = (*tensors, options["labels"]["doc"])
    assert_near([torch.export.export(Model(), arguments).module()(*arguments)], [plain(*tensors, visible)])


def assert_as_torch(q, k, v, mask, **options):
    exact = (each.double() if each.is_floating_point() else each for each in (q, k, v, mask))
    found, expected = sdpa(q, k, v, mask, **options), torch_sdpa(*exact, **options)
    assert found.shape == expected.shape
    assert_near([found], [expected])


def test_sdpa_broadcasts_its_mask_as_torch_does(device):
    for leading, leading_k in [((), ()), ((3,), (3,)), ((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 2, 3), (2, 1, 3))]:
        q, (k, v) = random(*leading, 20, 128, device=device), random(2, *leading_k, 30, 128, device=device)
        for kept in range(len(leading) + 1):
            for shape in itertools.product(*((1, size) for size in leading[kept:])):
                assert_as_torch(q, k, v, seen(device, *shape, 20, 30))


@on_cpu
def test_sdpa_with_a_bias_a_causal_mask_and_autocast(device):
    q, (k, v), bias = random(2, 4, 20, 128), random(2, 2, 4, 30, 128), torch.randn(2, 1, 20, 30)
    for each in (bias, bias.bfloat16()):
        assert_as_torch(q, k, v, each)
    lower = torch.ones(20, 30, dtype=torch.bool)
    assert_near([sdpa(q, k, v, bias, is_causal=True)], [sdpa(q, k, v, bias.masked_fill(~lower.tril(), -math.inf))])
    for causal, diagonal in ((causal_upper_left, 0), (causal_lower_right, 10)):
        assert_near([sdpa(q, k, v, causal(20, 30))], [sdpa(q, k, v, lower.tril(diagonal))])
    with pytest.raises(TypeError, match="attn_mask is a CausalBias"):
        fmhagen.attention(q, q, q, attn_mask=causal_upper_left(4, 4))
    expected = sdpa(q, k, v, bias.half().bfloat16())
    torch.set_autocast_enabled("cuda", True)
    dtype = torch.get_autocast_dtype("cuda")
    try:
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        assert torch.equal(sdpa(q.float(), k, v, bias.half().expand(2, 4, 20, 30)), expected)
    finally:
        torch.set_autocast_dtype("cuda", dtype)
        torch.set_autocast_enabled("cuda", False)
