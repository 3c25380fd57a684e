"""The benchmark of FP8, on small rows with stand-ins for the kernels, the peers and the clock."""

import time
from dataclasses import replace

import pytest
import torch

from benchmarks.fp8 import bench, peers, report
from benchmarks.fp8.problem import dequantised, original, stored
from benchmarks.fp8.rows import BF16, CACHE, CACHE_BYTES, E5M2, PEERS, SECTIONS, THROUGHOUT
from benchmarks.masks import worker
from benchmarks.masks.results import Results
from benchmarks.workloads.case import Group
from benchmarks.workloads.problem import Problem
from tests.test_docs import DOCS, RESULTS, with_section

pytest_plugins = ["tests.support.doubles"]

CPU, META = torch.device("cpu"), torch.device("meta")
ROWS = {row.label: row for rows in SECTIONS.values() for row in rows}


def rounding_peer(problem):
    out = dequantised(problem).ours() / problem.lengths["v_scale"]
    return lambda: out.to(problem.q.dtype)


@pytest.fixture
def lines_of(loads, monkeypatch):
    """Each contender takes half the time of the one before it. The first peer is right, and the second fails."""
    monkeypatch.setattr(bench.graphs, "replay_of", lambda call, _: call)
    monkeypatch.setattr(bench.graphs, "compare", lambda calls, _: {n: 8e-6 / 2**i for i, n in enumerate(calls)})
    monkeypatch.setattr(peers, "CONTENDERS", dict(zip(PEERS, (rounding_peer, lambda _: 1 / 0), strict=True)))

    def lines(label):
        case = ROWS[label].case
        groups = tuple(Group(min(n, 2), min(queries, 40), 72) for n, queries, _ in case.groups)
        row = replace(ROWS[label], case=replace(case, groups=groups, heads=(2, 1), table_keys=80))
        measuring = bench.Bench(CPU, with_peers=True)
        measuring.warm(row, time.time() + 60)
        return report.markdown(Results(rows={label: measuring.measure(row)})).splitlines()[6:]

    return lines


@pytest.mark.parametrize(
    "label",
    ["d64, 32/8 heads, 8k, padded", "MLA, 16/1 heads, 15k, dense", "d128, paged, a prompt of 512 and 63 decodes at 4k"],
)
def test_a_cache_is_checked_and_timed_beside_bf16(lines_of, label):
    assert lines_of(label) == [f"| {label} | 8 | 4 (0.50) |"]


def test_a_call_that_forgets_its_scales_is_not_given_a_time(lines_of, monkeypatch):
    ours = Problem.ours
    monkeypatch.setattr(Problem, "ours", lambda problem: ours(replace(problem, lengths={})))
    assert lines_of("d128, dense, two prompts of 4k")[0].endswith("| 8 | wrong |")


@pytest.mark.parametrize(("error", "passes"), [(0.025, True), (0.08, False)])
def test_only_fp8_throughout_may_be_as_far_off_as_weights_in_fp8_are(lines_of, monkeypatch, error, passes):
    ours = Problem.ours
    monkeypatch.setattr(Problem, "ours", lambda problem: ours(problem) * (1 + error * (problem.k.itemsize == 1)))
    assert ("wrong" not in lines_of("d256, full, 4k")[0]) == passes
    assert "wrong" in lines_of("d128, dense, two prompts of 4k")[0]


def test_a_failing_peer_costs_only_its_figure(lines_of):
    row, *_, note = lines_of("d128, causal, 4k")
    assert [cell.split()[-1] for cell in row.split("|")[3:-1]] == ["(2.00)", "(4.00)", "-"]
    assert note.startswith("- d128, causal, 4k: Flex, forward failed") and "ZeroDivisionError" in note


def test_quantising_shows_only_in_the_error_on_the_original_inputs(lines_of):
    cells = lines_of("d128, normal, 1k keys")[0].split("|")[2:-2]
    errors = [[float(figure.strip("()")) for figure in cell.split()] for cell in cells]
    (bf16, cache, e5m2, throughout, _), on_dequantised = zip(*errors, strict=True)
    assert bf16 < 0.5 < cache < throughout < e5m2 < 10
    assert max(on_dequantised[:-1]) < 0.5 < on_dequantised[-1]


def test_every_decode_reads_a_large_cache():
    for row in SECTIONS["decode"]:
        problem = stored(original(row, META), CACHE)
        assert problem.k.nbytes * (1 if row.case.v_in_k else 2) >= CACHE_BYTES


def test_the_rows_of_errors_share_a_kernel_for_each_type_and_head_dim(tmp_path):
    assert worker.record("benchmarks.fp8", SECTIONS["errors"], tmp_path) == {}
    assert len(list(tmp_path.glob("*.yaml"))) == 2 * len([BF16, CACHE, E5M2, THROUGHOUT])


def test_the_manual_shows_the_published_run(golden):
    page, run = DOCS / "fp8.md", RESULTS.with_name("h100_fp8.json")
    golden(page, with_section(page, run.name, report.markdown(Results.model_validate_json(run.read_bytes()))))
