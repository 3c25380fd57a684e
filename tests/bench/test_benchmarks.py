"""The arithmetic, ordering and reporting around the timings, with a clock that is made up."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.attention import SDPBackend

from benchmarks import measure
from benchmarks.__main__ import main as benchmarks
from benchmarks.features import COPY, STUDIES
from benchmarks.grid import CUDNN, FA4, FFPA, GEMM, GRID, OURS, ROWS
from benchmarks.results import Measurement, Results, Timing
from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, ours, sdpa, torch_backends
from fmhagen.cli import main
from fmhagen.loading.sources import module_of
from fmhagen.runtime.interface import Mask
from tests.support.fakes import ALIBI, CAUSAL, PAGED, PARTIAL, VARLEN, TorchAttention, interface, taking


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


def test_checker_finds_the_ends_of_a_ragged_batch_and_the_last_head():
    kernel = TorchAttention(score=ALIBI, **taking("sinks", "parameter_slope", *VARLEN)).kernel()
    workload = Workload(kernel.interface, 90, 3, 4, 2, ragged=(40, 90, 7))
    inputs = workload.inputs(torch.device("cpu"))
    check, call = workload.checker(inputs), ours(kernel, inputs)
    assert check(call) == [] and check(lambda: call().index_fill(0, torch.tensor(130), 0)) != []
    assert workload.flops == 4 * 16 * 4 * (40**2 + 90**2 + 7**2)
    assert torch_backends(kernel.interface, inputs) == {}


def test_decode_study(monkeypatch):
    study = replace(STUDIES[0], head_dim=16, seq=64, batch=2, heads=(4, 2))
    layouts = {"padded": ["seqlens_k"], "pages of 16": PAGED}
    kernels = {study.spec(name): TorchAttention(**taking(*layouts[name], decode=True)).kernel() for name in layouts}
    monkeypatch.setattr(measure, "GPU", torch.device("cpu"))
    monkeypatch.setattr(measure, "COPY_BYTES", 64)
    monkeypatch.setattr(timing, "compare", lambda contenders, method: dict.fromkeys(contenders, 1.0))
    timings = measure._measure_study(study, kernels)
    assert not any(timing.misses for timing in timings.values())
    cache_bytes = 2 * 64 * 2 * 16 * 2 * 2
    assert {name: timing.work for name, timing in timings.items()} == {
        **dict.fromkeys(["padded", "pages of 16", "flash"], cache_bytes),
        COPY: 128,
    }


def test_each_study_has_specs_that_build_different_kernels(tmp_path):
    paths = measure.spec_paths([], STUDIES, tmp_path)
    (tmp_path / "specs").mkdir()
    for text, path in paths.items():
        path.write_text(text)
    for study in STUDIES:
        first, second = (module_of(paths[study.spec(name)]).interface for name in study.variants)
        assert first != second


def test_a_study_alone_finds_the_specs_that_were_prepared_for_all(tmp_path):
    assert measure.spec_paths([], STUDIES, tmp_path).items() <= measure.spec_paths(ROWS, STUDIES, tmp_path).items()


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
    seconds = {"padded": 1.0, "cuDNN": 1.25, "flash": 2.0, "pages of 16": 1.05, COPY: 0.9, "with": 1.0, "without": 5.0}
    timings = {name: Timing(seconds=taken, work=3e12, misses=[]) for name, taken in seconds.items()}
    results.studies = {STUDIES[0].label: dict(list(timings.items())[:5]), STUDIES[-1].label: timings}
    (tmp_path / "results.json").write_text(results.model_dump_json())

    assert benchmarks(["report", "--folder", str(tmp_path)]) == 0
    text = (tmp_path / "results.md").read_text()
    assert f"geometric mean {(0.9 * 1.2**17) ** (1 / 18):.3f}, lowest 0.900, over 18 of 18 shapes" in text
    assert "geometric mean 2.000, lowest 2.000, over 6 of 6 shapes" in text
    assert "| d64 full 1k | 450 | 500 | 100 (wrong) | 0.90 | 0.56 |" in text
    assert "| d512 full 4k, 64/1 heads, V is K | 600 |  |  |  | 0.80 |" in text
    assert "| 3.00 | 2.40 (cuDNN) | 1.25 | 3.33 | 0.90 | 2.86 | +5.0% |" in text
    assert "d128 full | 3 | 1 | 5.000 | 0.200 |" in text
    assert {"head_dim 512", "450", FFPA} <= set(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())
