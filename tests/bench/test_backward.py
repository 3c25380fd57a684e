"""The backward pass in `fmhagen bench` and in the benchmark, on stand-ins and with a clock that is made up."""

import functools
import os
import re
import time

import pytest
import torch
from torch.nn.attention import SDPBackend

from benchmarks import measure, report
from benchmarks.__main__ import main as benchmarks
from benchmarks.backward import measure as backward
from benchmarks.backward import peers, shelter
from benchmarks.features import WINDOW
from benchmarks.grid import BACKWARD_ROWS, CUDNN, FA4, FFPA, GEMM, OURS, Row
from benchmarks.results import Measurement, Results, Timing
from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, backward_of, sdpa_backward
from fmhagen.cli import bench
from tests.support import ROOT
from tests.support.fakes import ALIBI, CAUSAL, PADDED, V_IS_K, VARLEN, TorchAttention, TorchBackward, taking

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.usefixtures("loads")  # for its one thread

PUBLISHED = ROOT / "benchmarks" / "h100_backward.json"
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


def no_results():
    return Results(direction="backward", gpu="H100", versions={"torch": "2"}, gemm_tflops=[], rows={})


@pytest.fixture
def measured(clock, monkeypatch, tmp_path):
    """`measured(row, **changes)`, where the peers have no libraries and torch's plain backend stands for cuDNN."""
    monkeypatch.setattr(measure, "GPU", CPU)
    monkeypatch.setattr(measure, "GEMM_SIZE", 8)
    monkeypatch.setattr(backward, "sdpa_backward", lambda _, *others: sdpa_backward(SDPBackend.MATH, *others))

    def measure_row(row, **changes):
        ours, results = TorchBackward(**changes), no_results()
        monkeypatch.setattr(backward, "_load", lambda *_: (TorchAttention(**changes).kernel(), ours.kernel()))
        backward._Bench(backward._spec_paths([row], [], tmp_path), tmp_path).row(row, results)
        assert ours.scalars["deterministic"] == row.deterministic
        return results.rows[row.label]

    return measure_row


def test_a_row_outlives_a_peer_that_fails_and_has_no_ratio(measured):
    row = measured(Row(16, True, 50, 2, 4, 2), mask=CAUSAL)
    assert list(row.tflops) == [OURS, CUDNN] and not row.misses and row.ratio is None
    assert "run the prepare step" in row.errors[FA4]


@pytest.mark.parametrize(("scale", "misses"), [(None, []), (0.26, [FA4])])
def test_a_peer_is_held_to_our_gradients(scale, misses, measured, monkeypatch):
    peer = TorchBackward().kernel()
    monkeypatch.setattr(peers, "contender", lambda *given: functools.partial(peer.call, given[-1], scale, False))
    row = measured(Row(16, False, 50, 2, 2, 2, deterministic=True))
    assert list(row.tflops) == [OURS, FA4] and list(row.misses) == misses and not row.errors


def test_where_v_is_k_the_gemm_is_the_yardstick(measured):
    row = measured(Row(16, False, 50, 1, 4, 1, v_is_k=True), tensors=V_IS_K)
    assert list(row.tflops) == [OURS, GEMM] and not row.misses


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_run_outlives_errors_faults_crashes_and_hangs(monkeypatch, tmp_path):
    monkeypatch.setattr(shelter, "START_METHOD", "fork")
    monkeypatch.setattr(shelter, "STEP_SECONDS", 1)
    monkeypatch.setattr(shelter, "has_gpu", lambda: not faults)
    faults = []

    def works(label, results):
        results.rows[label] = Measurement(tflops={OURS: len(faults)}, misses={})

    def faults_on_the_gpu(results):
        faults.append("illegal address")
        raise RuntimeError("illegal address\nand much advice")

    steps = {
        "raises": lambda _: 1 / 0,
        "first": functools.partial(works, "first"),
        "faults": faults_on_the_gpu,
        "second": functools.partial(works, "second"),
        "crashes": lambda _: os._exit(3),
        "hangs": lambda _: time.sleep(60),
        "third": functools.partial(works, "third"),
        "crashes again": lambda _: os._exit(3),
        "never run": None,
    }
    results = shelter.run(steps, no_results, tmp_path / "results.json")
    assert results == Results.model_validate_json((tmp_path / "results.json").read_bytes())
    assert {label: row.tflops[OURS] for label, row in results.rows.items()} == {"first": 0, "second": 0, "third": 0}
    assert results.failures == {
        "raises": "ZeroDivisionError: division by zero",
        "faults": "RuntimeError: illegal address",
        "crashes": "its process ended with status 3",
        "hangs": "it took over 1 s",
        "crashes again": "its process ended with status 3",
        "never run": "4 processes were lost before it",
    }


def test_rows_are_chosen_by_their_labels(monkeypatch):
    chosen = []
    monkeypatch.setattr(backward, "prepare", lambda rows, studies, _: chosen.extend(e.label for e in rows + studies))
    assert benchmarks(["prepare", "--backward", "--only", "d128 full 4k", "--only", "window", "--skip", "heads"]) == 0
    assert chosen == ["d128 full 4k", "d128 full 4k, deterministic", "d128 full 4k, fp16", WINDOW.label]


def test_report():
    results, speeds = no_results(), {OURS: 600, FA4: 400, CUDNN: 500, FFPA: 300}
    results.gemm_tflops = [800]
    for row in BACKWARD_ROWS:
        results.rows[row.label] = Measurement(tflops={name: speeds[name] for name in (OURS, *row.peers)}, misses={})
    results.rows["d64 full 1k"].tflops[OURS] = 450
    results.rows["d256 full 1k"] = Measurement(tflops={OURS: 600, FA4: 100}, misses={}, errors={CUDNN: "refuses"})
    del results.rows["d512 full 1k"]
    results.failures = {"d512 full 1k": "it took over 30 s"}
    times = {"with": 1.0, "without": 5.0}
    results.studies[WINDOW.label] = {name: Timing(seconds=taken, work=3e12, misses=[]) for name, taken in times.items()}
    text = report.markdown(results)
    assert f"cuDNN | {(0.9 * 1.2**11) ** (1 / 12):.3f} | 0.900 | 12 of 12 |" in text
    assert "| d256 | the faster of FlashAttention-4 and cuDNN | 1.200 | 1.200 | 5 of 6 |" in text
    assert "| d512 | FFPA | 2.000 | 2.000 | 5 of 6 |" in text
    assert "FlashAttention-4, deterministic | 1.500 | 1.500 | 18 of 18 |" in text
    assert "| d256 full 1k | 600 | 100 | failed |  | 0.75 |" in text
    assert "d128 16k | 3 | 1 | 5.000 | 0.200 |" in text
    assert "- d512 full 1k has no figures: it took over 30 s" in text


def test_the_manual_shows_the_published_run(golden):
    page = ROOT / "docs" / "backward.md"
    tables = report.markdown(Results.model_validate_json(PUBLISHED.read_bytes()))
    text, found = re.subn(r"(?s)(?<=h100_backward\.json\. -->\n\n).*?(?=\n## )", lambda _: tables, page.read_text())
    assert found == 1
    golden(page, text)
