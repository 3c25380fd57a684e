"""The arithmetic, ordering and reporting around the timings, with a clock that is made up."""

from xml.etree import ElementTree

import pytest
import torch
from fakes import CAUSAL, PARTIAL, TorchAttention, interface
from torch.nn.attention import SDPBackend

from benchmarks.__main__ import main as benchmarks
from benchmarks.grid import CUDNN, FA4, FFPA, GEMM, GRID, OURS, ROWS
from benchmarks.results import Measurement, Results
from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, ours, sdpa
from fmhagen.cli import main
from fmhagen.runtime.module import Mask
from fmhagen.sources import module_of


def test_contenders_take_turns_with_the_same_rest_and_the_median_counts(monkeypatch):
    log, clock = [], {"a": iter([0.01, 1.0, 9.0, 2.0]), "b": iter([0.001, 5.0, 4.0, 0.1])}
    monkeypatch.setattr(timing.time, "sleep", log.append)
    monkeypatch.setattr(timing, "seconds_per_call", lambda name, calls: log.append((name, calls)) or next(clock[name]))
    method = timing.Method(rounds=3, burst_seconds=0.03, rest_seconds=0.5)
    assert timing.compare({"a": "a", "b": "b"}, method) == {"a": 2.0, "b": 4.0}
    a, b = ("a", 3), ("b", 30)
    assert log[2:] == [0.5, a, 0.5, b, 0.5, b, 0.5, a, 0.5, a, 0.5, b]


def test_usual_shape_and_its_flops():
    full = Workload.of(interface(head_dim_qk=128, head_dim_v=128), 4096)
    assert (full.batch, full.heads_q, full.heads_kv) == (8, 16, 16)
    assert full.flops == 4 * 4096 * 4096 * 128 * 16 * 8
    assert Workload.of(interface(head_dim_qk=128, head_dim_v=128, mask=CAUSAL), 4096).flops == full.flops / 2


@pytest.mark.parametrize("changes", [{}, {"mask": CAUSAL, "tensors": PARTIAL}])
def test_checker_passes_right_contenders_and_no_others(changes):
    kernel = TorchAttention(**changes).kernel()
    workload = Workload.of(kernel.interface, 100, batch=3, heads=(4, 2))
    inputs = workload.inputs(torch.device("cpu"))
    check = workload.checker(inputs)
    assert check(ours(kernel, inputs)) == []
    assert check(sdpa(SDPBackend.MATH, inputs, kernel.interface.mask)) == []
    assert check(lambda: kernel(*inputs, scale=0.26)) != []
    assert sdpa(SDPBackend.CUDNN_ATTENTION, inputs, kernel.interface.mask) is None
    assert sdpa(SDPBackend.MATH, inputs, Mask(left=5, right=0)) is None


@pytest.mark.parametrize("option", ["--heads=3/2", "--heads=8/", "--seq=0", "--batch=two"])
def test_bench_refuses_a_bad_shape(option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "hd128_causal_sm90", option])


@pytest.mark.parametrize("row", {row.kernel: row for row in ROWS}.values(), ids=lambda row: row.kernel)
def test_each_row_has_a_spec_that_builds_its_kernel(row, tmp_path):
    (tmp_path / "row.yaml").write_text(row.spec)
    built = module_of(tmp_path / "row.yaml").interface
    assert (built.head_dim_v, built.dtype, built.v_is_k) == (row.head_dim, row.dtype, row.v_is_k)
    assert built.mask.right == (0 if row.causal else None)


def test_report(tmp_path):
    speeds = {OURS: 600, FA4: 400, CUDNN: 500, FFPA: 300}
    rows = {row.label: Measurement(tflops={n: speeds[n] for n in (OURS, *row.peers)}, misses={}) for row in ROWS}
    assert len(rows) == len(ROWS) and len(GRID) == 24
    rows["d64 full 1k"] = Measurement(tflops={OURS: 450, FA4: 500, CUDNN: 100}, misses={CUDNN: ["NaN"]})
    rows["d512 full 4k, 64/1 heads, V is K"].tflops[GEMM] = 750
    results = Results(gpu="H100", versions={"torch": "2"}, gemm_tflops=[700, 800, 810], rows=rows)
    (tmp_path / "results.json").write_text(results.model_dump_json())

    assert benchmarks(["report", "--folder", str(tmp_path)]) == 0
    text = (tmp_path / "results.md").read_text()
    assert f"geometric mean {(0.9 * 1.2**17) ** (1 / 18):.3f}, lowest 0.900, over 18 of 18 shapes" in text
    assert "geometric mean 2.000, lowest 2.000, over 6 of 6 shapes" in text
    assert "| d64 full 1k | 450 | 500 | 100 (wrong) | 0.90 | 0.56 |" in text
    assert "| d512 full 4k, 64/1 heads, V is K | 600 |  |  |  | 0.80 |" in text
    assert {"head_dim 512", "450", FFPA} <= set(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())
