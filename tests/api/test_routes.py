"""Whatever is not a plain call on plain memory gives torch's result, or an error with the cause. A warm call too."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from fmhagen.runtime.call import ops
from tests.api.test_attention import problem, random

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def inputs(request, device):
    batches = (2, 1, 1) if "broadcasting sdpa" in request.node.name else (2, 2, 2)
    return lambda: [random(batch, 10, 10, 128, device=device) for batch in batches]


@pytest.fixture(params=["attention", "sdpa", "broadcasting sdpa", "loaded kernel"])
def call(request, load, inputs):
    """Each way in, already warm."""
    function = fmhagen.attention if request.param == "attention" else fmhagen.scaled_dot_product_attention
    function = load("mask: causal") if request.param == "loaded kernel" else function
    function(*inputs())
    return function


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_plain_call_skips_the_op(mode, call, inputs, monkeypatch):
    monkeypatch.delattr(ops, "call_op")
    outside = inputs()
    with mode(), torch.autocast("cpu"):
        assert call(*inputs()).shape == call(torch.nn.Parameter(outside[0], False), *outside[1:]).shape


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("index", range(3))
def test_a_freed_storage_is_refused(index, kept, call, inputs):
    tensors = inputs()
    tensors[index].untyped_storage().resize_(int(kept * tensors[index].nbytes))
    with pytest.raises(ValueError, match=f"{'qkv'[index]} has no memory"):
        call(*tensors)


def test_a_freed_storage_is_refused_on_a_first_call_and_as_out(load, inputs):
    (q, k, v), out = inputs(), inputs()[0]
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="out has no memory"):
        load("mask: causal")(q, k, v, out=out)
    with pytest.raises(ValueError, match="q has no memory"):
        fmhagen.scaled_dot_product_attention(out, k, v)


def test_a_subclass_that_wraps_tensors_unwraps_them(call, inputs):
    first, second = inputs(), inputs()
    wrapped = list(map(TwoTensor, first, second))
    out = call(*wrapped)
    assert torch.equal(out.a, call(*first)) and torch.equal(out.b, call(*second))


def test_a_wrapper_that_does_not_unwrap_is_refused(inputs):
    fmhagen.attention(*inputs())
    wrapped = list(map(TwoTensor, inputs(), inputs()))
    with no_dispatch(), pytest.raises(ValueError, match="q has no memory"):
        fmhagen.attention(*wrapped)


def test_a_subclass_with_its_own_memory_stays_itself(call, inputs):
    class Marked(torch.Tensor):
        pass

    q, k, v = inputs()
    out = call(q.as_subclass(Marked), k, v)
    assert type(out) is Marked and torch.equal(out, call(q, k, v))


def test_values_that_torch_only_pretends_to_have(call, inputs):
    q, k, v = inputs()
    assert torch.equal(call(q, k, torch._neg_view(v)), call(q, k, -v))
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype, device=q.device)
    assert torch.equal(call(zeros, k, v), call(torch.zeros_like(q), k, v))


TRACERS = {
    "make_fx": lambda function, example: make_fx(function)(*example),
    "make_fx before dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(*example),
    "make_fx on symbols": lambda function, example: make_fx(function, tracing_mode="symbolic")(*example),
    **({"jit.trace": torch.jit.trace} if hasattr(torch.jit, "trace") else {}),  # which torch 2.16 has dropped
    "functionalize": lambda function, example: torch.func.functionalize(function),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_call_and_not_its_result(tracer, call, inputs):
    traced, others = TRACERS[tracer](lambda q, k, v: call(q, k, v) * 1, inputs()), inputs()
    assert torch.equal(traced(*others), call(*others))


@pytest.mark.parametrize("hidden_from_guards", [False, True])
def test_a_dispatch_mode_sees_the_call(hidden_from_guards, call, inputs):
    class Watching(TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda cls: hidden_from_guards)

        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.append(op.namespace)
            return op(*arguments, **options or {})

    seen, tensors = [], inputs()
    with Watching():
        out = call(*tensors)
    assert seen.count("fmhagen") == 1 and torch.equal(out, call(*tensors))


def test_vmap(call, inputs):
    (q, k, v), (other_q, _, other_v) = inputs(), inputs()
    out = torch.vmap(call, in_dims=(0, None, 4))(torch.stack([q, other_q]), k, torch.stack([v, other_v], 4))
    assert torch.equal(out, torch.stack([call(q, k, v), call(other_q, k, other_v)]))


def test_tangents_are_refused_by_name(call, inputs):
    q, k, v = inputs()
    with forward_ad.dual_level():
        assert torch.equal(call(q, k, v), call(q, k, v))
        with pytest.raises(ValueError, match=r"k has a tangent.* forward mode"):
            call(q, forward_ad.make_dual(k, k), v)
        graph = make_fx(lambda q, k, v: call(q, k, v))(q, k, v)
        with pytest.raises(ValueError, match="forward mode"):
            graph(q, forward_ad.make_dual(k, k), v)
    for function in (call, lambda *each: torch.vmap(call)(*(tensor[None] for tensor in each))):
        with pytest.raises(ValueError, match="forward mode"):
            torch.func.jvp(function, (q, k, v), (q, k, v))


def test_autograd_sees_that_out_was_written(load, inputs):
    kernel, out = load("mask: causal"), inputs()[0]
    with torch.enable_grad():
        for _ in ("cold", "warm"):
            loss = (torch.ones_like(out, requires_grad=True) * out).sum()
            kernel(*inputs(), out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_flops_are_counted_as_torch_counts_its_own(device):
    q, (k, v) = random(2, 4, 70, 64, device=device), random(2, 2, 4, 90, 64, device=device)
    with FlopCounterMode(display=False) as ours:
        fmhagen.scaled_dot_product_attention(q, k, v)
    with FlopCounterMode(display=False) as torchs:
        F.scaled_dot_product_attention(*(tensor.to("meta") for tensor in (q, k, v)))
    assert ours.get_total_flops() == torchs.get_total_flops() == 12_902_400


@pytest.mark.parametrize(("name", "flops"), [("ragged", 305 * 127 * 256), ("paged MLA", 2 * 720 * 1088)])
def test_flops_of_lengths_that_only_the_gpu_knows(name, flops, loads):
    arguments, _ = problem(name, "cpu")
    with FlopCounterMode(display=False) as counter:
        fmhagen.attention(**arguments)
    assert counter.get_total_flops() == 2 * 4 * flops


def test_a_model_with_a_kernel_is_copied_and_saved(load, inputs, tmp_path):
    model, tensors, file = torch.nn.Module(), inputs(), io.BytesIO()
    model.kernel = load("mask: causal")
    torch.save(model, file)
    (tmp_path / "traced.yaml").unlink()
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin.kernel(*tensors), model.kernel(*tensors))
