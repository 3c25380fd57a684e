"""The custom ops: opcheck, tracing with dynamic lengths, export and CUDA graphs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fmhagen
from fmhagen.runtime.call import ops, route
from tests.api.test_attention import CALLS, problem, random

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it


def backend_for(device):
    """On the CPU, Inductor would only add a C++ compilation."""
    torch.compiler.reset()
    return "inductor" if device.type == "cuda" else "aot_eager"


def opcheck_each_call(monkeypatch, call):
    """Run `call` as if it were being traced, and check the op on the very arguments that it gets."""
    checked, call_op = [], ops.call_op

    def checking(op, *arguments, **options):
        def check(*given, **named):
            checked.append(torch.library.opcheck(op.default, given, named))
            return op(*given, **named)

        return call_op(check, *arguments, **options)

    monkeypatch.setattr(route, "is_quiet", lambda: False)
    monkeypatch.setattr(ops, "call_op", checking)
    call()
    assert checked and all(set(outcome.values()) == {"SUCCESS"} for outcome in checked)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "paged MLA"])  # opcheck's copies part V from K
def test_opcheck_of_attention(name, device, monkeypatch):
    arguments, _ = problem(name, device)
    arguments["k"].nan_to_num_(), arguments["v"].nan_to_num_()  # opcheck compares the inputs before and after
    opcheck_each_call(monkeypatch, lambda: fmhagen.attention(**arguments, return_lse=name == "two-sided window"))


@pytest.mark.parametrize("lines", ["mask: causal", "softmax: {normalize: false}"])
def test_opcheck_of_a_loaded_kernel(lines, load, device, monkeypatch):
    kernel, inputs = load(lines), [random(2, 70, 2, 128, device=device) for _ in "qkv"]
    opcheck_each_call(monkeypatch, lambda: kernel(*inputs, return_lse=kernel.interface.normalized))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length(load, device):
    causal, partial = load("mask: causal"), load("softmax: {normalize: false}")

    def model(q, k, v, out):
        heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return (
            fmhagen.attention(q + q, k, v, causal=True, scale=0.05),
            fmhagen.scaled_dot_product_attention(*heads_first, enable_gqa=True),
            causal(q, k, v, out=out, return_lse=True),
            partial(q, k, v),
        )

    compiled = torch.compile(model, backend=backend_for(device), fullgraph=True, dynamic=True)
    for batch, seq_q, seq_k in [(3, 200, 333), (2, 3, 777), (5, 129, 40)]:
        q, k, v = (random(batch, seq, heads, 128, device=device) for seq, heads in [(seq_q, 4), *[(seq_k, 2)] * 2])
        out = torch.empty_like(q)
        results, expected = compiled(q, k, v, out), model(q, k, v, torch.empty_like(q))
        torch.testing.assert_close((results, out), (expected, expected[2][0]), rtol=0, atol=0)
        assert isinstance(results[3], fmhagen.Partial)


@pytest.mark.parametrize("name", ["two-sided window", "ragged", "paged MLA"])
def test_every_argument_reaches_the_kernel_through_a_graph(name, device):
    arguments = problem(name, device)[0] | {"return_lse": name == "two-sided window"}
    compiled = torch.compile(fmhagen.attention, backend=backend_for(device), fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(**arguments), fmhagen.attention(**arguments), rtol=0, atol=0)


def test_export(device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return fmhagen.attention(q, k, v, causal=True)

    short, long = (tuple(random(2, seq, 2, 128, device=device) for _ in "qkv") for seq in (70, 300))
    program = torch.export.export(Layer(), short, dynamic_shapes=[{1: torch.export.Dim("seq")}] * 3)
    assert torch.equal(program.module()(*long), Layer()(*long))


def test_inductor_takes_a_score_of_several_lines_as_text(device):
    arguments, _ = problem("two-sided window", device)
    arguments |= {"score": arguments["score"].replace(" - slope", "\n\t- slope"), "return_lse": True}
    torch.compiler.reset()
    compiled = torch.compile(fmhagen.attention, fullgraph=True)
    torch.testing.assert_close(compiled(**arguments), fmhagen.attention(**arguments), rtol=0, atol=0)
    with pytest.raises(fmhagen.SpecError, match='score"'):
        compiled(**arguments | {"score": 'score"); \\\nraise SystemExit'})


class Layers(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, q, k, v):
        return fmhagen.scaled_dot_product_attention(q, k, v), self.kernel(q, k, v, return_lse=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # torch's own, as it packages
@pytest.mark.parametrize("way", ["cpp_wrapper", "AOTInductor"])
def test_inductors_cpp_code_calls_the_ops(way, load, device, tmp_path):
    model, inputs = Layers(load("mask: causal")), tuple(random(1, 2, 70, 128, device=device) for _ in "qkv")
    if way == "cpp_wrapper":
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, options={"cpp_wrapper": True})
    else:
        program, package = torch.export.export(model, inputs), str(tmp_path / "model.pt2")
        compiled = torch._inductor.aoti_load_package(
            torch._inductor.aoti_compile_and_package(program, package_path=package)
        )
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0)


def test_fake_tensors_load_nothing(loads):
    with FakeTensorMode():
        out, lse = fmhagen.attention(*random(2, 1, 9, 2, 192), random(1, 9, 2, 128), return_lse=True)
    assert (out.shape, lse.shape, lse.dtype, loads) == ((1, 9, 2, 128), (1, 2, 9), torch.float32, [])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_kernel_with_no_backward_says_so_in_a_graph_too(load, device):
    kernel, (q, k, v) = load("mask: causal"), (random(1, 9, 2, 128) for _ in "qkv")
    compiled = torch.compile(lambda *each: kernel(*each), backend=backend_for(device))
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"k requires grad.*add `backward: true`"):
        compiled(q, k.requires_grad_(), v)


def test_a_graph_whose_kernel_is_not_loaded():
    options = {"scale": None, "return_lse": False, "num_splits": None}
    with pytest.raises(fmhagen.KernelError, match=r"call fmhagen\.load"):
        torch.ops.fmhagen.launch(list(random(3, 1, 9, 2, 64)), "q|k|v", key="0" * 32, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_cuda_graph_replays_with_new_values_and_lengths(name):
    arguments = problem(name, "cuda")[0] | {"return_lse": name == "two-sided window"}
    fmhagen.attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = fmhagen.attention(**arguments)
    for _ in range(2):
        arguments["q"].normal_()
        if "seqlens_k" in arguments:
            arguments["seqlens_k"].sub_(9)
        graph.replay()
        torch.testing.assert_close(replayed, fmhagen.attention(**arguments), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_inductor_records_cuda_graphs(load, device):
    kernel = load("mask: causal")

    def model(q, k, v):
        return fmhagen.attention(kernel(q, k, v), k, v, causal=True)

    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records, then replays
        inputs = [random(2, 200, 2, 128, device=device) for _ in "qkv"]
        assert torch.equal(compiled(*inputs), model(*inputs))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None
