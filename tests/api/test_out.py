"""`attention(..., out=)`. With the `device` fixture a test runs on the CPU, and again, marked `gpu`, on a GPU."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from tests.api.test_attention import CALLS, meta, problem, random
from tests.api.test_torch_compile import backend_for

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it


@pytest.mark.parametrize("name", CALLS)
def test_out_is_written_in_place_and_returned(name, device):
    arguments = problem(name, device)[0] | {"return_lse": name == "two-sided window"}
    expected = fmhagen.attention(**arguments)
    like = expected[0] if arguments["return_lse"] else expected
    for _ in ("cold", "warm"):
        memory = like.new_full((*like.shape[:-1], like.shape[-1] + 8), 7)
        out = memory[..., :-8]
        result = fmhagen.attention(**arguments, out=out)
        assert (result[0] if arguments["return_lse"] else result) is out and (memory[..., -8:] == 7).all()
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_out_takes_no_memory_for_a_result():
    q, k, v, out = random(4, 2, 4096, 8, 128, device="cuda")
    expected = fmhagen.attention(q, k, v, causal=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fmhagen.attention(q, k, v, causal=True, out=out)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes and torch.equal(out, expected)


Q, K, V = (random(2, 9, 2, 64) for _ in "qkv")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out": [0.0]}, TypeError, "out must be a torch.Tensor, not list"),
        ({"out": Q.float()}, ValueError, "out is torch.float32"),
        ({"out": Q.to("meta")}, ValueError, "out is on meta, and q is on cpu"),
        ({"out": Q[:, :8].clone()}, ValueError, r"out has shape \(2, 8, 2, 64\), .* seq_q is 9 in q"),
        ({"out": V}, ValueError, "out overlaps the memory that v spans"),
        ({"out": Q[:1].clone().expand_as(Q)}, ValueError, "out overlaps itself"),
        ({"out": random(2, 9, 2, 65)[..., :64]}, ValueError, "out cannot be written in place"),
        ({"k": K.clone().requires_grad_()}, ValueError, "k requires grad, and a call with out= has no gradient"),
        ({"out": Q.clone().requires_grad_()}, ValueError, "out requires grad, and a call with out= has no gradient"),
    ],
)
def test_a_wrong_out_is_refused(changes, error, message, loads):
    good = {"q": Q, "k": K, "v": V, "out": torch.empty_like(Q)}
    for _ in ("cold", "after a good call"):
        with pytest.raises(error, match=message):
            fmhagen.attention(**good | changes)
        fmhagen.attention(**good)


def test_out_in_a_graph_and_under_a_dispatch_mode(device):
    def model(q, k, v, out):
        return fmhagen.attention(q, k, v, causal=True, return_lse=True, out=out)

    def counted(*tensors):
        with FlopCounterMode(display=False):
            return model(*tensors)

    compiled = torch.compile(model, backend=backend_for(device), fullgraph=True, dynamic=True)
    for function, seq in [(compiled, 70), (compiled, 33), (counted, 70)]:
        q, k, v, out = (random(2, seq, 4, 128, device=device) for _ in range(4))
        results = function(q, k, v, out)
        assert results[0] is out
        torch.testing.assert_close(results, model(q, k, v, None), rtol=0, atol=0)
    with torch.enable_grad(), pytest.raises(ValueError, match="q requires grad, and a call with out="):
        counted(q.requires_grad_(), k, v, out)


def test_out_on_meta_and_in_spec_for():
    q, k, v, out = (meta(2, 9, 4, 64) for _ in range(4))
    assert fmhagen.attention(q, k, v, out=out) is out
    with pytest.raises(ValueError, match="out has shape"):
        fmhagen.attention(q, k, v, out=out[:1])
    assert fmhagen.spec_for(q, k, v, out=out, arch="sm_90a") == fmhagen.spec_for(q, k, v, arch="sm_90a")
    with pytest.raises(ValueError, match="q requires grad, and a call with out="):
        fmhagen.spec_for(q.requires_grad_(), k, v, out=out, arch="sm_90a")
