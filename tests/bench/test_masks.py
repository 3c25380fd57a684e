"""The benchmark of masks, on small rows with stand-ins for the kernels and the clock."""

import os
import time
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from benchmarks.grid import GEMM, OURS
from benchmarks.masks import bench, command, crew, peers, report, worker
from benchmarks.masks.problem import Problem
from benchmarks.masks.results import Figure, Measured, Results
from benchmarks.masks.rows import CONDITIONS, FLEX, RAGGED, SECTIONS
from fmhagen.verify.reference import Sight

pytest_plugins = ["tests.support.doubles"]

CPU = torch.device("cpu")
ROWS = {row.label: row for rows in SECTIONS.values() for row in rows}


def small(label):
    row = ROWS[label]
    sizes = {"batch": min(row.batch, 2), "seq": 128, "heads": 2, "document": 40, "chosen": 20}
    return replace(row, **sizes, queries=row.queries and min(row.queries, 50))


@pytest.fixture
def on_the_cpu(loads, monkeypatch):
    monkeypatch.setattr(bench, "replay_of", lambda call: call)
    monkeypatch.setattr(bench, "scratch_of", lambda call: 0)
    monkeypatch.setattr(bench, "gemm_contender", lambda: {GEMM: lambda: None})
    monkeypatch.setattr(
        bench.timing, "compare", lambda calls, method: {name: (call(), 1e-9)[1] for name, call in calls.items()}
    )
    with torch.enable_grad():
        yield


@pytest.mark.parametrize(
    ("label", "contenders"),
    [
        ("32k tokens, documents of about 512", {OURS, RAGGED}),
        ("prefill, 576/512", {OURS, GEMM}),
        ("paged decode, 512 with a sink", {OURS, GEMM}),
        ("key padding, additive, d64", {OURS}),
    ],
)
def test_a_row_is_checked_and_timed_in_each_direction(on_the_cpu, label, contenders):
    row, measuring = small(label), bench.Bench(CPU, with_peers=True)
    measuring.warm(row, time.time() + 60)
    measured = measuring.measure(row)
    seen = Sight(*Problem.of(row, CPU).for_reference()).pairs().expand(-1, 2, -1, -1)
    assert measured.figures["forward"][OURS].work == 2 * (row.head_dim + row.head_dim_v) * int(seen.sum())
    assert report.notes_on(measured) == [] and len(measured.refusals) == (4 if row.tensor else 0)
    assert {direction: set(each) for direction, each in measured.figures.items()} == dict.fromkeys(
        row.directions, contenders
    )


def test_a_wrong_result_and_a_lost_peer_cost_only_their_figures(on_the_cpu, monkeypatch):
    ours = Problem.ours
    monkeypatch.setattr(Problem, "ours", lambda problem: 1.02 * ours(problem))
    measured = bench.Bench(CPU, with_peers=True).measure(small("32k tokens, documents of about 512"))
    for direction, figures in measured.figures.items():
        assert figures[OURS].misses and not figures[RAGGED].misses
        assert report.ratio_of(measured, direction, [RAGGED]) is None
    measured = bench.Bench(CPU, with_peers=True).measure(small("documents, d128"))
    assert "did not compile in time" in measured.failures[f"{FLEX}, forward"] and OURS in measured.figures["backward"]


@pytest.mark.parametrize("pattern", CONDITIONS)
def test_flex_is_given_the_same_mask(pattern):
    row = replace(small(f"{pattern}, d128"), seq=2200, heads=1, head_dim=8, document=700)
    problem = Problem.of(row, CPU)
    seen = Sight(*problem.for_reference()).pairs()
    mask_mod = peers.mask_mod(pattern, *problem.options.get("labels", {}).values())
    assert torch.equal(create_mask(mask_mod, row.batch, 1, row.seq, row.seq, CPU), seen)
    assert not torch.equal(seen, torch.ones_like(seen).tril())


def test_rows_of_one_kind_share_their_kernels(tmp_path):
    rows = [row for row in SECTIONS["attn_mask"] if row.head_dim == 64]
    assert worker.record("benchmarks.masks", rows, tmp_path) == {} and len(list(tmp_path.glob("*.yaml"))) == 2


def serve(pipe, rows, deadline):
    pipe.send(Results(gpu="fake"))
    while row := pipe.recv():
        if "512" in row.label:
            os._exit(1)
        figures = {
            name: Figure(seconds=seconds, work=6e12, misses=[], graphed=True, scratch_bytes=3_000_000)
            for name, seconds in [(OURS, 0.01), (RAGGED, 0.008), (FLEX, 0.02)]
        }
        pipe.send((Measured(figures={"forward": figures}), True))


def test_a_process_that_dies_loses_only_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(crew, "START_METHOD", "fork")
    rows = [*SECTIONS["packed"][:2], SECTIONS["where"][0]]
    assert not command.run(rows, serve, tmp_path / "masks.json", seconds=60)
    lines = report.markdown(Results.model_validate_json((tmp_path / "masks.json").read_text())).splitlines()
    assert "| 32k tokens, documents of about 2048 | 10.000 | 600 | 750 | 0.80 | 3.0 |" in lines
    assert "| documents, d128 | 10.000 | 600 | 300 | 2.00 |" in lines
    assert lines[-1].startswith("- 32k tokens, documents of about 512: all failed: its process ended")
