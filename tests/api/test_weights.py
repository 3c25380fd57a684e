"""Loaded kernels with a sigmoid, a ReLU or a fixed maximum."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fmhagen.loading.sources import targets_of
from fmhagen.runtime import loader

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it

WEIGHTS = {
    "function: sigmoid, offset: 8.3": lambda logits: torch.sigmoid(logits - 8.3),
    "function: relu": torch.relu,
    "offset: 8": lambda logits: logits.softmax(-1),
}
SIGMOID = next(iter(WEIGHTS))


@pytest.fixture
def trainable(load, device):
    if loader.arch_of(device) != "sm_90a":
        pytest.skip("only Hopper has a backward")
    return lambda softmax: load(f"mask: causal\nbackward: true\nsoftmax: {{{softmax}}}")


def leaves(device):
    return [torch.randn(2, 70, 2, 128, device=device).bfloat16().requires_grad_() for _ in "qkv"]


def plain(weigh, q, k, v):
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * 128**-0.5
    hidden = torch.ones(70, 70, dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", weigh(logits.masked_fill(hidden, -torch.inf)), v.double())


def directly(kernel, inputs, d_out):
    out = kernel(*inputs)
    return out, *torch.autograd.grad(out, inputs, d_out)


def under_a_mode(kernel, inputs, d_out):
    with FlopCounterMode(display=False) as counter:
        results = directly(kernel, inputs, d_out)
    assert counter.get_total_flops() == 2 * d_out.numel() * 70 * 7
    return results


def compiled(kernel, inputs, d_out):
    torch.compiler.reset()
    return directly(
        torch.compile(lambda *tensors: kernel(*tensors), backend="aot_eager", fullgraph=True), inputs, d_out
    )


def transformed(kernel, inputs, d_out):
    out, pull_back = torch.func.vjp(kernel, *(tensor.detach() for tensor in inputs))
    return out, *pull_back(d_out)


@pytest.mark.parametrize(
    ("softmax", "route"),
    [*((each, directly) for each in WEIGHTS), *((SIGMOID, each) for each in (under_a_mode, compiled, transformed))],
)
def test_the_output_and_its_gradients(softmax, route, trainable, device):
    inputs = leaves(device)
    d_out = torch.randn_like(inputs[0])
    with torch.enable_grad():
        found = route(trainable(softmax), inputs, d_out)
        wanted = directly(lambda *tensors: plain(WEIGHTS[softmax], *tensors), inputs, d_out.double())
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours.double() - exact).norm() < 8e-3 * exact.double().norm()


def test_a_pointwise_call_saves_only_its_inputs(trainable, device):
    inputs = leaves(device)
    with torch.enable_grad():
        out = trainable(SIGMOID)(*inputs)
    assert [tensor.data_ptr() for tensor in out.grad_fn.saved_tensors] == [tensor.data_ptr() for tensor in inputs]


def test_pointwise_weights_have_no_lse(trainable, device):
    with pytest.raises(ValueError, match="`function: sigmoid`, and so no LSE"):
        trainable(SIGMOID)(*leaves(device), return_lse=True)


def test_a_backward_serves_only_the_weights_that_it_differentiates(tmp_path):
    def interfaces(softmax):
        path = tmp_path / "spec.yaml"
        path.write_text(f"arch: sm_90a\ndtype: bf16\nhead_dim: 64\nbackward: true\nsoftmax: {{{softmax}}}\n")
        return [target.module.interface for target in targets_of([str(path)])]

    kinds = {"": 0, "offset: 8": 0, "function: relu": 1, "function: sigmoid": 2, SIGMOID: 3}
    pairs = {softmax: interfaces(softmax) for softmax in kinds}
    for one, (forward, _) in pairs.items():
        for other, (_, backward) in pairs.items():
            assert backward.is_backward_of(forward) == (kinds[one] == kinds[other])
    assert pairs[SIGMOID][1].inputs == ("q", "k", "v", "d_out")


def test_rows_without_keys_are_zero(trainable, device):
    q, k, v = leaves(device)
    with torch.enable_grad():
        out = trainable(SIGMOID)(q, k[:, :0], v[:, :0])
        assert not out.any() and not torch.autograd.grad(out, q, torch.ones_like(out))[0].any()
