"""Gradients of every way in, against float64. Those tests that also run on a GPU share six specs."""

import copy
import functools
import itertools
import math
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from fmhagen.runtime import loader
from fmhagen.runtime.call import ops, route
from fmhagen.runtime.call.backward import BackwardKernel
from tests.api.test_attention import meta, random
from tests.api.test_torch_compile import backend_for, opcheck_each_call
from tests.support.fakes import ALIBI

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)

CAUSAL = "mask: causal\nbackward: true"
PARTIAL = "softmax: {normalize: false}\nbackward: true"
V_IS_K = "operands: {v: k}\nbackward: true"
causal = functools.partial(fmhagen.attention, causal=True)


@pytest.fixture(autouse=True)
def _gradients_on(device):
    if loader.arch_of(device) != "sm_90a":
        pytest.skip("only Hopper has a backward")
    with torch.enable_grad():
        yield


def leaves(device, batch=2, seq_q=70, seq_k=90):
    shapes = [(seq_q, 4), (seq_k, 2), (seq_k, 2)]
    return [random(batch, *shape, 128, device=device).requires_grad_() for shape in shapes]


def plain(q, k, v, sinks=None, slope=None, left=math.inf, right=math.inf, softcap=None, scale=128**-0.5):
    """(out, lse)."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    rows, keys = (torch.arange(each.shape[1], device=q.device) for each in (q, k))
    behind = rows[:, None] + len(keys) - len(rows) - keys
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if slope is not None:
        scores = scores + torch.arange(4, device=q.device).view(4, 1, 1) / 8 - slope.view(4, 1, 1) * behind.abs()
    scores = scores.masked_fill((behind > left) | (-behind > right), -math.inf)
    lse = scores.logsumexp(3) if sinks is None else scores.logsumexp(3).logaddexp(sinks[:, None])
    return torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), v), lse


def plain_causal(q, k, v):
    return plain(q, k, v, right=0)[0]


def loss_of(results):
    """Its weights depend only on the shapes, and are exact in any dtype."""
    results = [results] if isinstance(results, torch.Tensor) else results
    weights = (torch.arange(each.numel(), device=each.device).view(each.shape) * 37 % 31 - 15 for each in results)
    return sum((each.float() * (weight / 8)).sum() for each, weight in zip(results, weights, strict=True))


def gradients(function, tensors, loss=loss_of):
    return torch.autograd.grad(loss(function(*tensors)), [each for each in tensors if each.requires_grad])


def assert_near(found, expected):
    """A per-head gradient is a sum whose terms mostly cancel."""
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.double() - exact).norm() <= (8e-3 if ours.dim() > 1 else 3e-2) * exact.double().norm()


def assert_right(function, reference, tensors, loss=loss_of):
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in tensors]
    assert_near(gradients(function, tensors, loss), gradients(reference, exact, loss))


@pytest.fixture(params=["direct", "op"])
def way(request, monkeypatch):
    if request.param == "op":
        monkeypatch.setattr(route, "is_quiet", lambda: False)
    else:
        monkeypatch.delattr(ops, "call_op")
        monkeypatch.delattr("fmhagen.runtime.call.gradients.unpacked")


def featured(q, k, v, sinks, slope):
    options = {"window": (40, 7), "softcap": 2, "score": ALIBI, "scale": 0.125, "return_lse": True}
    return fmhagen.attention(q, k, v, sinks=sinks, parameters={"slope": slope}, **options)


def featured_leaves(device, **sizes):
    per_head = (torch.randn(4, device=device) + 2, torch.rand(4, device=device) / 4)
    return [*leaves(device, **sizes), *(each.requires_grad_() for each in per_head)]


plain_featured = functools.partial(plain, left=40, right=7, softcap=2, scale=0.125)


def test_every_input_through_out_and_lse(way, device):
    for _ in ("cold", "warm"):
        assert_right(featured, plain_featured, featured_leaves(device))


def test_lse_alone_and_only_some_inputs(way, device):
    q, k, v, sinks, slope = featured_leaves(device)
    assert_right(featured, plain_featured, [q.detach(), k, v.detach(), sinks, slope.detach()], lambda r: loss_of(r[1]))


def test_a_sum_gives_an_expanded_gradient(way, load, device):
    for function in (causal, load(CAUSAL)):
        assert_right(function, plain_causal, leaves(device), torch.sum)


def test_a_ragged_batch(way, device):
    rows, keys = [0, 5, 5, 140], [0, 70, 79, 220]
    starts = {f"cu_seqlens_{n}": torch.tensor(at, device=device).int() for n, at in (("q", rows), ("k", keys))}

    def one_by_one(q, k, v):
        spans = zip(itertools.pairwise(rows), itertools.pairwise(keys), strict=True)
        return torch.cat([plain_causal(q[:, a:b], k[:, c:d], v[:, c:d]) for (a, b), (c, d) in spans], 1)

    assert_right(lambda *each: causal(*(t[0] for t in each), **starts)[None], one_by_one, leaves(device, 1, 140, 230))


def test_v_that_is_k(way, load, device):
    for function in (load(V_IS_K), lambda q, k: fmhagen.attention(q, k, k)):
        assert_right(function, lambda q, k: plain(q, k, k)[0], leaves(device)[:2])


def sdpa(q, k, v):
    return fmhagen.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def plain_sdpa(*tensors):
    return plain(*(each.transpose(1, 2) for each in tensors))[0].transpose(1, 2)


def heads_first(tensors):
    return [each.detach().transpose(1, 2).contiguous().requires_grad_() for each in tensors]


def test_sdpa_gives_gradients_that_need_no_copy(way, device):
    tensors = heads_first(leaves(device))
    assert_right(sdpa, plain_sdpa, tensors)
    assert all(gradient.is_contiguous() for gradient in gradients(sdpa, tensors))
    q, k, v = tensors
    assert_right(sdpa, lambda q, k, v: plain_sdpa(q, k.expand(2, -1, -1, -1), v), [q, k[:1], v])


def test_sdpa_under_autocast(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # or autocast would switch itself off
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    tensors = [each.float() for each in heads_first(leaves(device))]
    with torch.autocast("cuda", torch.bfloat16):
        assert_right(sdpa, plain_sdpa, tensors)


def merged(kernel, q, k, v):
    return fmhagen.merge([kernel(q, k[:, keys], v[:, keys]) for keys in (slice(33), slice(0), slice(33, None))])


def test_merged_partials(way, load, device):
    assert_right(functools.partial(merged, load(PARTIAL)), plain, leaves(device))


def test_rows_that_no_part_sees_have_no_gradient(load, device):
    def from_lse(q, k, v):
        """The first 20 rows see nothing, and the next 30 only the first part."""
        parts = [causal(q[:, :50], k[:, :30], v[:, :30], return_lse=True), causal(q, k, v, return_lse=True)]
        (out, lse), pad = parts[0], torch.nn.functional.pad
        parts[0] = pad(out, (0, 0, 0, 0, 0, 20)), pad(lse, (0, 20), value=-math.inf)
        return fmhagen.merge([fmhagen.Partial(out.float(), lse, torch.ones_like(lse)) for out, lse in parts])

    q, k, v = leaves(device, seq_k=50)
    found = gradients(from_lse, [q, k, v])
    assert all(each.isfinite().all() for each in found) and not found[0][:, :20].any() and found[0][:, 21:].any()
    assert not gradients(functools.partial(merged, load(PARTIAL)), [q, k[:, :0], v[:, :0]])[0].any()


@on_cpu
def test_merge_of_parts_made_from_their_lse():
    def function(q, k, v):
        parts = [fmhagen.attention(q, k[:, at], v[:, at], return_lse=True) for at in (slice(33), slice(33, None))]
        return fmhagen.merge([fmhagen.Partial(out.float(), lse, torch.ones_like(lse)) for out, lse in parts])

    assert_right(function, plain, leaves("cpu"))


def keeping_attention(ctx, op, *arguments, **options):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.fmhagen.attend.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, keeping_attention),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_activation_checkpointing(kind, load, device):
    kernel, tensors = load(CAUSAL), leaves(device)
    loss_of(checkpoint(lambda q, k, v: causal(q * 1, k, v) + kernel(q, k, v), *tensors, **CHECKPOINTS[kind])).backward()
    exact = [each.detach().double().requires_grad_() for each in tensors]
    assert_near([each.grad for each in tensors], gradients(lambda *each: 2 * plain_causal(*each), exact))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_length(load, device):
    partial, shared = load(PARTIAL), load(V_IS_K)

    def model(q, k, v, sinks, slope):
        transposed = (each.transpose(1, 2) for each in (q, k, v))
        others = sdpa(*transposed), shared(q, k), *fmhagen.merge([partial(q, k, v)])
        return *checkpoint(featured, q, k, v, sinks, slope, use_reentrant=False), *others

    def reference(q, k, v, sinks, slope):
        out, lse = plain(q, k, v)
        return *plain_featured(q, k, v, sinks, slope), out.transpose(1, 2), plain(q, k, k)[0], out, lse

    compiled = torch.compile(model, backend=backend_for(device), fullgraph=True, dynamic=True)
    for batch, seq_q, seq_k in [(3, 70, 90), (5, 130, 140)]:
        assert_right(compiled, reference, featured_leaves(device, batch=batch, seq_q=seq_q, seq_k=seq_k))


@on_cpu
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_length_that_only_the_values_tell(device):
    def kept(function, q, k, v):
        rows = q[0, :, 0, 0].gt(0).nonzero()[:, 0]
        return function(q[:, rows], k, v).sum(1)

    compiled = torch.compile(functools.partial(kept, causal), backend=backend_for(device), fullgraph=True)
    assert_right(compiled, functools.partial(kept, plain_causal), leaves(device))


@on_cpu
@pytest.mark.parametrize("lines", [None, PARTIAL])
def test_opcheck(lines, load, device, monkeypatch):
    function, tensors = (load(lines), leaves(device)) if lines else (featured, featured_leaves(device))
    opcheck_each_call(monkeypatch, lambda: function(*tensors))


def traced(function, tensors):
    return make_fx(lambda q, k, v: function(q, k, v))(*tensors)


@on_cpu
def test_a_graph_traced_with_no_gradients_still_gives_them(load, device):
    for function in (causal, load(CAUSAL)):
        graph = traced(function, [each.detach() for each in leaves(device)])
        assert_right(graph, plain_causal, leaves(device))


@on_cpu
def test_vmap_and_torch_func(load, device):
    q, k, v = leaves(device)
    queries = torch.stack([q, q * 2])
    for function in (causal, load(CAUSAL)):
        mapped = torch.vmap(function, in_dims=(0, None, None))
        assert_right(mapped, torch.vmap(plain_causal, in_dims=(0, None, None)), [queries, k, v])

        def loss(q, function=function):
            return loss_of(function(q, k, v))

        each_alone = torch.stack([torch.autograd.grad(loss(one), one)[0] for one in queries])
        assert torch.equal(torch.vmap(torch.func.grad(loss))(queries), each_alone)
        assert torch.equal(torch.func.grad(lambda each, loss=loss: torch.vmap(loss)(each).sum())(queries), each_alone)


@on_cpu
@pytest.mark.parametrize("counts_forward", [True, False])
def test_flops_are_counted_as_torch_counts_its_own(counts_forward, device):
    tensors, forward = leaves(device), 2 * 2 * 70 * 4 * 90 * 256
    out = causal(*tensors)
    with FlopCounterMode(display=False) as counter:
        (causal(*tensors) if counts_forward else out).sum().backward()
    assert counter.get_total_flops() == forward * (2.5 + counts_forward)


@on_cpu
@pytest.mark.parametrize(("asked", "setting"), [(None, False), (None, True), (False, True), (True, False)])
def test_deterministic_is_read_when_the_backward_runs(asked, setting, way, device, monkeypatch):
    modes, call = [], BackwardKernel.call
    monkeypatch.setattr(BackwardKernel, "call", lambda *arguments: modes.append(arguments[3]) or call(*arguments))
    out = causal(*leaves(device), deterministic=asked)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: setting)
    out.sum().backward()
    assert modes == [setting if asked is None else asked]


@on_cpu
def test_the_backward_is_loaded_once_and_only_when_needed(load, loads, device):
    for function in (causal, load(CAUSAL)):
        out = function(*leaves(device))
        assert all(target.module.interface.direction == "forward" for target in loads)
        loads.clear()
        out.sum().backward()
        function(*leaves(device, seq_q=9)).sum().backward()
        assert [target.module.interface.direction for target in loads] == ["backward"]
        loads.clear()


@on_cpu
def test_meta_and_fake_tensors_give_shapes_and_load_no_backward(load, loads, device):
    kernel = load(CAUSAL)
    for function in (causal, kernel):
        tensors = [meta(2, 4, 9, 128).transpose(1, 2).requires_grad_() for _ in "qkv"]
        assert [(t.is_meta, t.stride()) for t in gradients(function, tensors)] == [(True, tensors[0].stride())] * 3
        with FakeTensorMode():
            tensors = leaves(device)
            assert [t.shape for t in gradients(function, tensors)] == [t.shape for t in tensors]
    assert len(loads) == 1


@on_cpu
def test_copies_of_a_kernel_are_differentiable(load, device):
    kernel = load(CAUSAL)
    load("mask: causal")  # it has the same forward module
    for twin in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert_right(traced(twin, leaves(device)), plain_causal, leaves(device))


@on_cpu
def test_a_second_derivative_is_an_error(way, load, device):
    for function in (causal, load(CAUSAL)):
        q, k, v = leaves(device)
        (d_q,) = torch.autograd.grad(function(q, k, v).sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match="fmhagen has no second derivative"):
            (d_q.square().sum() + q.sum()).backward()


@on_cpu
def test_what_has_no_gradient_says_why(way, load, device, monkeypatch):
    q, k, v = leaves(device, seq_k=64)
    paged = {"seqlens_k": torch.tensor([5, 5]).int(), "page_table": torch.zeros(2, 1).int()}
    for call, message in [
        (lambda: load("mask: causal")(q, k, v), "q requires grad.*add `backward: true` to its spec"),
        (lambda: load(CAUSAL)(q.detach(), k, v, out=torch.empty_like(q)), "k requires grad.*out="),
        (lambda: load("cache: paged")(q, k, v, **paged), "no gradient through a paged cache"),
        (lambda: causal(q, k, v, **paged), r"(?s)requires grad.*torch\.no_grad.*paged"),
        (lambda: causal(q, k, v, sinks=random(4).requires_grad_()), "sinks is torch.bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    monkeypatch.setattr(loader, "arch_of", lambda device: "sm_100a")
    with pytest.raises(ValueError, match=r"requires grad.*add `backward: true`"):
        load("mask: causal")(q, k, v)


@on_cpu
def test_writing_in_a_saved_tensor_is_noticed(device):
    out = causal(*leaves(device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cuda_graph_replays_a_deterministic_step(device):
    step, tensors = functools.partial(causal, deterministic=True), leaves(device, seq_q=700, seq_k=900)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients(step, tensors)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradients(step, tensors)
    for _ in range(2):
        tensors[0].detach().normal_()
        graph.replay()
        torch.testing.assert_close(replayed, gradients(step, tensors), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_inductor_records_cuda_graphs_of_a_step(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: causal(q, k, v), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records, then replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_right(compiled, plain_causal, leaves(device))
    assert list(torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).get_roots())
