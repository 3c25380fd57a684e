"""These need a GPU. On a host with no DSL, FMHAGEN_BUNDLE names a bundle made as docs/verification.md shows."""

import math
import re

import pytest
import torch

import fmhagen
from fmhagen.cli import main
from fmhagen.loading.sources import module_of, shipped_specs, targets_of
from fmhagen.runtime.loader import load_target, open_library
from fmhagen.verify.gradient_trial import GradientTrial
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.judge import Expected
from tests.support import programs, sweep

pytestmark = pytest.mark.gpu


@pytest.fixture
def native_spec(arch):
    return programs.MODULES[arch].stem


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", generator=torch.Generator("cuda").manual_seed(1))


def verify(spec, arch):
    if arch == "sm_100a" and module_of(spec).interface.arch == "sm_90a":
        pytest.skip("a Hopper kernel needs a Hopper GPU")
    return main(["verify", spec, *["--emulate"] * (arch == "sm_90a")])


@pytest.mark.parametrize("name", shipped_specs())
def test_shipped_kernel_passes_verify(name, arch):
    assert verify(name, arch) == 0


@pytest.mark.parametrize(
    "name", [*sweep.specs(), *sweep.mask_specs(), *sweep.weight_specs(), *sweep.call_specs(), *sweep.fp8_specs()]
)
def test_sweep_kernel_passes_verify(name, arch, tmp_path):
    assert verify(str(sweep.write(name, tmp_path)), arch) == 0


@pytest.mark.parametrize("name", sweep.backward_specs())
def test_backward_sweep_kernel_passes_verify(name, arch, tmp_path):
    assert verify(str(sweep.write(name, tmp_path)), arch) == 0


@pytest.fixture(params=["sweep_gradients_05", "sweep_gradients_12"], ids=["fused", "stored"])
def gradient_trial(request, arch, tmp_path):
    """For sizes that take too much memory to be cases of `verify`."""
    if arch != "sm_90a":
        pytest.skip("only Hopper has a backward")
    forward, backward = (load_target(target) for target in targets_of([str(sweep.write(request.param, tmp_path))]))
    yield (trial := GradientTrial(backward, forward))
    trial.close()


def test_gradients_whose_offsets_pass_2_to_the_31(gradient_trial):
    """Every sequence is a view of the same one, so only the gradients and the scratch take memory: about 25 GB."""
    trial = gradient_trial
    inputs = trial.inputs(128, 128, heads=(2, 2))
    arguments = trial.lay_out(inputs, spare=0)
    expected = trial.pose(inputs, arguments)
    batch = 2**31 // inputs.q.numel() + 3
    many = {name: t if name == "sinks" else t.expand(batch, *t.shape[1:]) for name, t in arguments.items()}
    found = trial.gradients(many, deterministic=False)
    for name in "qkv":
        assert found[name].amax().isfinite()
        for index in (0, batch // 2 + 1, batch - 1):
            assert expected[name].judge(f"d_{name}", found[name][index, None])[1] is None
    assert trial.guards_hold()


def test_gradients_of_rows_that_see_more_keys_than_a_chunk_holds(gradient_trial):
    trial = gradient_trial
    trial.check(trial.inputs(3, 2**19 + 2**8 + 77, heads=(2, 1)))
    assert trial.misses == []


def test_compiler_canary(arch, tmp_path):
    canary = open_library(programs.library("canary", arch, tmp_path))
    a, b = random(2, 16, 16).float()
    products = torch.full((4, 16, 16), math.nan, device="cuda")
    canary(a, b, products)
    torch.testing.assert_close(products.double(), (a.double() @ b.double().T).expand(4, 16, 16), rtol=0, atol=1e-5)


def test_module_runs_without_the_runtime(arch, tmp_path):
    kernel = open_library(programs.library("standalone", arch, tmp_path))
    q, (k, v) = random(2, 300, 4, 128), random(2, 2, 777, 2, 128)
    out, lse = torch.full_like(q, math.nan), torch.full((2, 4, 300), math.nan, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    kernel(q, k, v, out, lse, 0.125, 7, stream.cuda_stream)
    stream.synchronize()
    interface = module_of(programs.MODULES[arch]).interface
    assert list(Expected.of(Inputs(q, k, v), interface, 0.125).misses(out, lse)) == []


@pytest.mark.parametrize("keys", [100, 4096])
@pytest.mark.parametrize("splits", [1, 16])
def test_decode_waits_for_the_call_that_writes_its_queries(keys, splits, arch):
    """Decode's kernels start before their predecessors end. In a graph no launch gap hides a missing wait."""
    kernel = fmhagen.load({"sm_90a": "llama3_decode", "sm_100a": "llama3_paged_decode_sm100"}[arch])
    first, (k, v) = random(2, 1, 8, 128), 4 * random(2, 2, 4096, 2, 128)
    lengths = torch.full((2,), keys, dtype=torch.int32, device="cuda")
    table = torch.arange(2, dtype=torch.int32, device="cuda").unsqueeze(1)

    def chain(between_calls):
        queries = [first.clone()]
        for _ in range(8):
            queries.append(kernel(queries[-1], k, v, seqlens_k=lengths, page_table=table, num_splits=splits))
            between_calls()
        return queries[1:]

    expected = torch.stack(chain(torch.cuda.synchronize))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = chain(lambda: None)
    for _ in range(20):
        for out in outputs:
            out.fill_(math.nan)
        graph.replay()
        assert torch.equal(torch.stack(outputs), expected)


def test_call_takes_no_memory_but_its_results(native_spec):
    kernel = fmhagen.load(native_spec)
    q, k, v = random(3, 1, 8192, 4, 128)
    torch.cuda.reset_peak_memory_stats()
    out, lse = kernel(q, k, v, return_lse=True)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert (out.shape, lse.shape) == (q.shape, (1, 4, 8192))


def test_tensors_that_require_grad_run_without_gradients(native_spec):
    kernel = fmhagen.load(native_spec)
    q, k, v = random(3, 1, 200, 2, 128)
    with torch.no_grad():
        assert torch.equal(kernel(q.clone().requires_grad_(), k, v), kernel(q, k, v))


def test_the_other_architecture_is_refused(arch):
    (other,) = (module.stem for name, module in programs.MODULES.items() if name != arch)
    with pytest.raises(fmhagen.KernelError, match=f"use a spec with `arch: {arch}`"):
        fmhagen.load(other)


def test_bench_times_ours_beside_cudnn(native_spec, capsys):
    assert main(["bench", native_spec, "--seq", "1024", "--heads", "8/2"]) == 0
    assert re.search(r"batch 32, seq 1024, heads 8/2 +\d+ +\d+ ", capsys.readouterr().out)
