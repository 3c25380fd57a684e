"""The backward pass in `fmhagen bench` and in the benchmark, on stand-ins and with a clock that is made up."""

import pytest
import torch

from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, backward_of
from fmhagen.cli import bench
from tests.support.fakes import ALIBI, CAUSAL, PADDED, VARLEN, TorchAttention, TorchBackward, taking

CPU = torch.device("cpu")
PROBLEMS = {
    "causal": ({"mask": CAUSAL}, ()),
    "ragged, with a sink and a score": ({"score": ALIBI, **taking("sinks", "parameter_slope", *VARLEN)}, (40, 90, 7)),
    "padded": (taking(*PADDED), (40, 90, 7)),
}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "compare", lambda contenders, method=None: dict.fromkeys(contenders, 1e-7))


def test_the_backward_has_five_products_to_the_forwards_two():
    forward, backward = (Workload.of(fake().interface, 4096) for fake in (TorchAttention, TorchBackward))
    assert backward.flops == 2.5 * forward.flops
    assert Workload(TorchBackward(head_dim_qk=24).interface, 10, 1, 1, 1).flops == 2 * 100 * (3 * 24 + 2 * 16)


@pytest.mark.parametrize("by_kernel", [False, True])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_checker_passes_right_gradients_and_no_others(problem, by_kernel):
    changes, ragged = PROBLEMS[problem]
    kernel = TorchBackward(**changes).kernel()
    workload = Workload(kernel.interface, 90, 3, 4, 2, ragged)
    inputs = workload.inputs(CPU)
    given = workload.backward_inputs(inputs, TorchAttention(**changes).kernel() if by_kernel else None)
    check, call = workload.backward_checker(inputs, given), backward_of(kernel, given)
    assert check(call) == []
    gradients = call()
    for name in "qkv":
        for head in (0, -1):
            for factor in (1.02, torch.nan):
                broken = gradients | {name: gradients[name].clone()}
                broken[name][..., head, :] *= factor
                assert [miss[:3] for miss in check(broken.copy)] == [f"d_{name}"]


@pytest.mark.parametrize("changes", [{"mask": CAUSAL}, taking(*VARLEN)])
def test_bench_times_a_backward_beside_torchs(changes, clock, capsys):
    kernel = TorchBackward(**changes).kernel()
    workload = Workload(kernel.interface, 100, 3, 4, 2)
    assert bench._report(kernel, workload)
    rate = f"{workload.flops / 1e5:.0f}"
    assert capsys.readouterr().out.split()[-5:] == [rate, "-", rate, "-", "1.00"]
