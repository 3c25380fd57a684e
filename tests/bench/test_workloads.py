"""The benchmark of real workloads: its cases, tensors, checks and report, with attention and clocks made up."""

import contextlib
import itertools
import types
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend

import fmhagen
from benchmarks import peers
from benchmarks.grid import CUDNN, FA4, GRID, OURS
from benchmarks.results import Results, Timing
from benchmarks.workloads import backends, flash4, graphs, measure, report, sections
from benchmarks.workloads.__main__ import main
from benchmarks.workloads.case import HELD, TORCH, Case, Group, Row
from benchmarks.workloads.check import Checker
from benchmarks.workloads.problem import Problem
from fmhagen.bench import timing

CPU = torch.device("cpu")
GROUPS = (Group(1, 20, 20), Group(2, 0, 0), Group(3, 1, 50), Group(2, 5, 37))
PAGED = Case(GROUPS, heads=(4, 2), head_dim=16, table_keys=64)
RAGGED = Case((Group(3, 9, 9),), "ragged", (2, 2), 16, causal=False)
DENSE = Case((Group(3, 7, 30),), "dense", (4, 2), 16)


def attention(q, k, v, *, causal, softcap=None, num_splits=None, align="bottom_right", **lengths):
    """A sequence at a time, from the tensors alone."""

    def one(q, k, v):
        k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        logits = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        seen = torch.ones(len(q), len(k)).tril(len(k) - len(q) if align == "bottom_right" else 0) + (not causal)
        return torch.einsum("hqk,khd->qhd", logits.masked_fill(seen == 0, -torch.inf).softmax(2), v).to(q.dtype)

    def cache(tensor):
        if "page_table" not in lengths:
            return tensor.split(lengths["cu_seqlens_k"].diff().tolist())
        rows = zip(lengths["page_table"], lengths["seqlens_k"], strict=True)
        return [tensor[pages[: -(-keys // tensor.shape[1])]].flatten(0, 1)[:keys] for pages, keys in rows]

    if not lengths:
        return torch.stack(list(map(one, q, k, v)))
    return torch.cat(list(map(one, q.split(lengths["cu_seqlens_q"].diff().tolist()), cache(k), cache(v))))


def no_results():
    return Results(gpu="H100", versions={"torch": "2.11"}, gemm_tflops=[], rows={})


def test_the_rows_are_ones_that_their_contenders_take():
    assert len({row.label for row in sections.ROWS}) == len(sections.ROWS)
    assert (len(sections.STEPS), len(sections.SHORT)) == (12, 9)
    cases = [case for row in sections.ROWS for case in row.cases.values()]
    assert [case.num_splits for case in cases if case.num_splits] == [1, 4]
    assert all(max(case.key_counts) <= case.table_keys for case in cases)
    assert all(group.queries <= group.keys for case in cases if case.causal for group in case.groups)
    for case in (row.case for row in sections.ROWS if FA4 in row.peers):
        assert len(case.key_counts) <= flash4.MOST_SEQUENCES
        assert case.layout == "paged" or flash4._grid_row(case) in GRID


def test_work_counts_the_visible_pairs_and_each_byte_once():
    assert DENSE.flops == 4 * 16 * 4 * 3 * int(torch.ones(7, 30).tril(23).sum())
    assert DENSE.bytes_moved == 2 * 3 * 16 * (2 * 7 * 4 + 2 * 30 * 2)
    assert replace(DENSE, v_in_k=8).bytes_moved == 2 * 3 * (7 * 4 * 24 + 30 * 2 * 16)
    full = replace(DENSE, causal=False)
    assert replace(full, groups=(Group(3, 14, 30),)).growth_from(full) == 2


def test_pages_are_shuffled_and_each_is_used_once():
    problem = Problem.of(PAGED, CPU)
    rows = zip(problem.lengths["page_table"].tolist(), PAGED.key_counts, strict=True)
    used = [page for pages, keys in rows for page in pages[: -(-keys // 16)]]
    assert used != sorted(used) == list(range(len(problem.k)))


@pytest.mark.parametrize(
    "case",
    [
        PAGED,
        replace(PAGED, page=1),
        replace(PAGED, page=24, v_in_k=8),
        replace(PAGED, layout="ragged"),
        replace(DENSE, spread=8, softcap=5.0),
    ],
)
def test_the_check_passes_attention_and_not_the_wrong_diagonal(case, monkeypatch):
    monkeypatch.setattr(fmhagen, "attention", attention)
    checker = Checker(problem := Problem.of(case, CPU))
    assert checker.misses(problem.ours()) == []
    top_left = attention(
        problem.q, problem.k, problem.v, causal=True, softcap=case.softcap, align="top_left", **problem.lengths
    )
    assert checker.misses(top_left) != []


def test_the_recorded_specs_are_those_of_the_plain_call_and_a_refusal_costs_one_row(tmp_path):
    good = Row("good", {OURS: sections.MIXED})
    odd = Row("odd", {OURS: replace(sections.MIXED, heads=(3, 2))})
    (tmp_path / "stale.yaml").touch()
    assert list(measure.record([odd, good], tmp_path)) == ["odd"]
    problem = Problem.of(good.case, torch.device("meta"))
    spec = fmhagen.spec_for(problem.q, problem.k, problem.v, arch="sm_90a", causal=True, **problem.lengths)
    texts = [path.read_text() for path in tmp_path.iterdir()]
    assert spec in texts and "" not in texts


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """Runs a row on the CPU, where torch's math backend stands for cuDNN and every replay takes a second."""
    monkeypatch.setattr(fmhagen, "attention", attention)
    monkeypatch.setattr(measure.measure, "GPU", CPU)
    monkeypatch.setitem(backends.BACKENDS, CUDNN, SDPBackend.MATH)
    monkeypatch.setattr(timing, "_graph_of", lambda call, _: types.SimpleNamespace(replay=call))
    monkeypatch.setattr(timing, "seconds_per_call", lambda *_: 1.0)
    monkeypatch.setattr(timing.time, "sleep", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def run(row, results=None):
        results = results or no_results()
        measure._Bench(tmp_path, with_peers=True).row(row, results)
        return results.studies[row.label], results.failures

    return run


@pytest.mark.parametrize("case", [PAGED, RAGGED, DENSE])
def test_torch_gets_each_group_with_its_mask_and_a_failing_peer_costs_only_its_figure(case, measured):
    timings, failures = measured(Row("step", {OURS: case}, (FA4, TORCH) if case is PAGED else (TORCH,)))
    assert list(timings) == [OURS, "torch (cuDNN)"]
    assert all(each.seconds == 1 / 8 and not each.misses for each in timings.values())
    assert ["run the prepare step" in cause for cause in failures.values()] == [True] * (case is PAGED)


def test_a_backend_that_is_wrong_does_not_win(measured, monkeypatch):
    monkeypatch.setattr(backends, "_varlen_flash", lambda problem: lambda: problem.v)
    timings, _ = measured(Row("ragged", {OURS: RAGGED}, (TORCH,)))
    assert list(timings) == [OURS, "torch (cuDNN)"]


def test_the_flash_operators_take_their_arguments():
    problem = Problem.of(replace(RAGGED, head_dim=64), torch.device("meta"))
    assert backends._varlen_flash(problem)().shape == problem.q.shape
    inputs = Problem.of(DENSE, torch.device("meta")).unpaged(0)
    assert backends._bottom_right(SDPBackend.FLASH_ATTENTION, inputs)().shape == inputs.q.shape


def test_flash4_gets_the_paged_tensors(measured, monkeypatch):
    def launch(q, k, v, out, lse, scale, cu_q, cu_k, used_q, used_k, table, *rest):
        assert (lse, scale, cu_k, used_q, rest) == (None, 0.25, None, None, (*[None] * 4, (None, None), *[None] * 3))
        out.copy_(attention(q, k, v, causal=True, cu_seqlens_q=cu_q, seqlens_k=used_k, page_table=table))

    monkeypatch.setattr(peers, "launcher", lambda *_: launch)
    timings, failures = measured(Row("step", {OURS: PAGED}, (FA4,)))
    assert not failures and timings[FA4].misses == []


def test_flash4_is_left_out_once_it_has_faulted(measured, monkeypatch):
    monkeypatch.setattr(measure.shelter, "has_gpu", lambda: False)
    results = no_results()
    with pytest.raises(fmhagen.KernelError):
        measured(Row("first", {OURS: PAGED}, (FA4,)), results)
    timings, failures = measured(Row("second", {OURS: PAGED}, (FA4,)), results)
    assert list(timings) == [OURS] and list(failures) == [f"first: {FA4}", FA4]


@pytest.fixture
def sleeps(monkeypatch):
    """The cycles of each sleep. A stream is idle if the next of `sleeps.idle` is true."""
    log = types.SimpleNamespace(cycles=[], idle=itertools.repeat(False))
    stream = types.SimpleNamespace(query=lambda: next(log.idle), synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", log.cycles.append)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return log


def test_work_counts_only_if_the_sleeps_outlast_it(sleeps):
    sleeps.idle = itertools.chain([False, True], itertools.repeat(False))
    assert graphs.while_held(itertools.count(1).__next__, 0.01) == 2
    assert sleeps.cycles[1:] == pytest.approx([8e7] * 4 + [18e7] * 4)
    sleeps.idle = itertools.repeat(True)
    with pytest.raises(fmhagen.KernelError, match="did not end"):
        graphs.while_held(list, 0.01)


def test_a_shared_row_has_two_figures_for_each_contender(measured, sleeps):
    timings, failures = measured(Row("shared", {OURS: PAGED}, (CUDNN,), held=True))
    assert list(timings) == [OURS, OURS + HELD, CUDNN, CUDNN + HELD] and not failures
    assert all(each.seconds == 1 / 4 and not each.misses for each in timings.values())


def timings_of(micros, wrong=()):
    return {name: Timing(seconds=t / 1e6, work=1, misses=["off"] * (name in wrong)) for name, t in micros.items()}


def test_the_report(tmp_path, capsys):
    results, (first, second, third) = no_results(), (row.label for row in sections.STEPS[:3])
    few, sixteen, *_ = sections.SWEEPS[sweep := next(iter(sections.SWEEPS))]
    results.studies = {
        first: timings_of({OURS: 100, FA4: 90, "torch (cuDNN + flash)": 200}),
        second: timings_of({OURS: 10, "torch (flash)": 80}),
        third: timings_of({OURS: 1, FA4: 500, "torch (flash)": 500}, wrong=[OURS]),
        few.label: timings_of({"4": 10, "5": 90}),
        sixteen.label: timings_of({"16": 100, "17": 150}),
        sections.SHARED[2].label: timings_of({OURS: 1000, OURS + HELD: 1050}),
        sections.COSTS[0].label: timings_of({"with": 300, "without": 200}),
    }
    results.failures = {f"{second}: {FA4}": "no library"}
    (tmp_path / "workloads.json").write_text(results.model_dump_json())
    assert main(["report", "--folder", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert text == report.markdown(results) and "Short sequences" not in text
    assert {
        "- Against torch: geometric mean 4.000, lowest 2.000, over 2 of 12 steps.",
        "- Against FlashAttention-4: geometric mean 0.900, lowest 0.900, over 1 of 12 steps.",
        f"| {first} | 100 | 90.0 | 200 (cuDNN + flash) | 0.90 | 2.00 |",
        f"| {second} | 10.0 | failed | 80.0 (flash) |  | 8.00 |",
        f"| {third} | 1.0 (wrong) | 500 | 500 (flash) |  |  |",
        f"- The largest jump in time is 1.500 ({sweep}: 16 to 17).",
        f"- Divided by the growth in work, the largest is 1.412 ({sweep}: 16 to 17).",
        "| d512 causal 8k | 1000 | 1050 | 1.05 |  |  |  |",
        "| softcap of 50, d128 causal 4k | 300 | 200 | 1.50 |",
        f"- {second}: {FA4}: no library",
    } <= set(text.splitlines())


def test_a_run_needs_the_prepare_step(tmp_path, capsys):
    assert main(["run", "--folder", str(tmp_path), "--only", "short", "shared", "--no-peers"]) == 1
    assert "run the prepare step" in capsys.readouterr().err
