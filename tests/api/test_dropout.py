"""Dropout: its mask, and how it draws from torch's generator."""

import functools
import math

import pytest
import torch
import yaml
from torch.utils.checkpoint import checkpoint

import fmhagen
from fmhagen.runtime.call import dropout
from tests.api.test_attention import meta, random
from tests.api.test_autograd import assert_near, gradients, leaves
from tests.api.test_torch_compile import backend_for, opcheck_each_call

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it

dropping = functools.partial(fmhagen.attention, causal=True, dropout_p=0.3)


def mask_of(p, *extents, seed=0):
    torch.manual_seed(seed)
    places = (torch.arange(n).view(-1, *[1] * (3 - i)) for i, n in enumerate(extents))
    return dropout.factors(dropout.draw(p, torch.device("cpu")), *places)


def shown_weights(function, q, k):
    """As (batch, heads, rows, keys), from a V that gives each key a column."""
    one_hot = torch.eye(k.shape[1], 128, dtype=q.dtype, device=q.device)[None, :, None].expand_as(k)
    return function(q, k, one_hot)[..., : k.shape[1]].transpose(1, 2)


@pytest.mark.parametrize("p", [0.0, 0.01, 0.1, 0.5, 0.9, 1.0])
def test_share_that_is_kept_and_its_factor(p):
    factors = mask_of(p, 2, 4, 300, 400)
    assert (factors > 0).double().mean() == pytest.approx(1 - p, abs=4 * math.sqrt(p * (1 - p) / factors.numel()))
    assert factors.unique().tolist() == pytest.approx([0] * (p > 0) + [1 / (1 - p)] if p < 1 else [0], rel=2e-4)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_two_weights_at_any_distance_are_related(p):
    """In units of the standard error, the largest of a million correlations is about 5."""
    kept = (mask_of(p, 4, 4, 256, 256) > 0).double()
    spectrum = torch.fft.fftn((kept - kept.mean()) / kept.std())
    correlations = torch.fft.ifftn(spectrum.abs().square()).real.flatten()[1:] / math.sqrt(kept.numel())
    assert correlations.abs().max() < 6.5 and correlations.std() == pytest.approx(1, abs=0.03)
    for dim in (2, 3):
        assert kept.sum(dim).var() == pytest.approx(256 * p * (1 - p), rel=0.1)


def test_other_seeds_and_other_shards_drop_other_weights():
    first, second = (mask_of(0.5, 1, 1, 200, 200, seed=seed) > 0 for seed in (1, 2))
    assert (first == second).double().mean() == pytest.approx(0.5, abs=0.02)
    state, places = dropout.draw(0.5, torch.device("cpu")), torch.arange(200)
    masks = [
        dropout.factors(dropout.for_shard(state, n), places[0], places[0], places[:, None], places) for n in (0, 1)
    ]
    assert (masks[0] == masks[1]).double().mean() == pytest.approx(0.5, abs=0.02) and masks[1].max() == 2


def test_backward_uses_the_forward_mask(device):
    with torch.enable_grad():
        tensors = q, k, v = leaves(device)
        torch.manual_seed(1)
        kept = shown_weights(dropping, q, k) != 0
        seen = torch.ones(70, 90, dtype=torch.bool, device=device).tril(20)
        assert kept[..., seen].double().mean().item() == pytest.approx(0.7, abs=0.01)

        def plain(q, k, v):
            k, v = (each.repeat_interleave(2, 2) for each in (k, v))
            scores = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(~seen, -math.inf) * 128**-0.5
            return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3) * kept / 0.7, v)

        exact = [each.detach().double().requires_grad_() for each in tensors]
        torch.manual_seed(1)
        assert_near([dropping(q, k, v)], [plain(*exact)])
        torch.manual_seed(1)
        assert_near(gradients(dropping, tensors), gradients(plain, exact))


def test_every_way_in_repeats_under_a_seed(device, load):
    q, k, v = leaves(device)
    kernel = load("mask: {right: 0, align: top_left}\nsoftmax: {dropout: true}")
    views = [each.transpose(1, 2) for each in (q, k, v)]
    ways = [
        lambda: dropping(q, k, v, align="top_left"),
        lambda: kernel(q, k, v, dropout_p=0.3),
        lambda: fmhagen.scaled_dot_product_attention(*views, None, 0.3, True, enable_gqa=True).transpose(1, 2),
    ]
    torch.manual_seed(5)
    first = ways[0]()
    for way in ways:
        torch.manual_seed(5)
        assert_near([way()], [first])
        assert (way() - first).norm() > 0.3 * first.norm()
    assert_near([kernel(q, k, v)], [fmhagen.attention(q, k, v, causal=True, align="top_left")])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(device, reentrant):
    found = []
    with torch.enable_grad():
        for function in (dropping, functools.partial(checkpoint, dropping, use_reentrant=reentrant)):
            torch.manual_seed(2)
            tensors = leaves(device)
            function(*tensors).float().square().sum().backward()
            found.append([each.grad for each in tensors])
    assert_near(*found)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_backward_has_the_mask_of_its_forward(device, checkpointed):
    """The output is linear in V, so the loss is V times its gradient, and only under the same mask."""
    function = functools.partial(checkpoint, dropping, use_reentrant=False) if checkpointed else dropping
    compiled = torch.compile(lambda *tensors: function(*tensors), backend=backend_for(device), fullgraph=True)
    with torch.enable_grad():
        q, k, v = leaves(device)
        outs = [compiled(q, k, v) for _ in range(2)]
        (d_v,) = torch.autograd.grad(outs[0], v, outs[0].detach())
    assert (d_v.float() * v).sum().item() == pytest.approx(outs[0].float().square().sum().item(), rel=5e-3)
    assert (outs[0] - outs[1]).norm() > 0.3 * outs[0].norm()


def test_opcheck(device, monkeypatch):
    with torch.enable_grad():
        opcheck_each_call(monkeypatch, lambda: dropping(*leaves(device), deterministic=True))


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_new_mask():
    q, k, v = leaves("cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.autograd.grad(dropping(q, k, v).sum(), v)
    with torch.cuda.graph(graph, stream=side):
        out = dropping(q, k, v)
        (d_v,) = torch.autograd.grad(out, v, out.detach())
    outs = []
    for seed in (3, None, 3):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        outs.append(out.detach().clone())
        assert (d_v.float() * v).sum().item() == pytest.approx(out.float().square().sum().item(), rel=5e-3)
    assert torch.equal(outs[0], outs[2]) and (outs[0] - outs[1]).norm() > 0.3 * outs[0].norm()


def test_one_kernel_serves_every_probability(loads):
    q = random(1, 9, 2, 64)
    outs = [fmhagen.attention(q, q + 1, q + 2, dropout_p=p) for p in (0.1, 0.2, 1)]
    assert len(loads) == 1 and outs[0].any() and not outs[2].any()
    spec = yaml.safe_load(fmhagen.spec_for(*(meta(1, 9, 2, 64) for _ in "qkv"), dropout_p=0.1, arch="sm_90a"))
    assert spec["softmax"]["dropout"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": -0.1}, "dropout_p is -0.1, and must be from 0 to 1"),
        ({"dropout_p": math.nan}, "dropout_p is nan"),
        ({"dropout_p": "0.1"}, "dropout_p must be a number, not str"),
        ({"dropout_p": 0.1, "indices": torch.zeros(1, 9, 4).int()}, "dropout_p cannot be used with indices"),
    ],
)
def test_refusals(loads, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fmhagen.attention(*random(3, 1, 9, 2, 64), **options)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_kernel_without_dropout_refuses_it(device, load):
    with pytest.raises(TypeError, match=r"takes no dropout_p: that needs a spec with `softmax: \{dropout"):
        load("")(*random(3, 1, 9, 2, 128), dropout_p=0.1)
