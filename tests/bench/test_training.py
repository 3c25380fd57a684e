"""The training benchmark, made tiny and run on stand-ins."""

import functools
import os
import time

import pytest
import torch

transformers = pytest.importorskip("transformers")

from benchmarks.backward import shelter  # noqa: E402
from benchmarks.training import flex, loss, step  # noqa: E402
from benchmarks.training.__main__ import main  # noqa: E402
from fmhagen.integrations.transformers import backend  # noqa: E402
from fmhagen.loading.sources import modules_of  # noqa: E402

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings(
    "ignore:`(gradient_checkpointing_enable|past_key_values|torch.jit.*)` is deprec"
)

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def tiny(loads, monkeypatch):
    per_layer = {"vocab_size": 32, "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}
    config = functools.partial(transformers.Gemma4TextConfig, **TINY, **per_layer)
    monkeypatch.setattr(step, "Gemma4TextConfig", config)
    for name, value in {"TOKENS": 16, "LOSS_TOKENS": 8, "ROUNDS": 1, "MODELS": {"two": (2, True)}}.items():
        monkeypatch.setattr(step, name, value)
    for name, value in {"SMALL": loss.SMALL | TINY, "SEQUENCES": 2, "LONGEST": 40}.items():
        monkeypatch.setattr(loss, name, value)
    monkeypatch.setattr(backend, "autocast", lambda *tensors: [each.bfloat16() for each in tensors])
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 2e9)
    monkeypatch.setattr(flex, "configure", lambda: None)
    monkeypatch.setattr(step, "block_masks", lambda *_: 1 / 0)  # flex_attention has no backward on the CPU


def cells(lines):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in list(lines)[2:]]


def test_both_tables_and_the_record_of_their_specs(tiny, loads, monkeypatch, tmp_path, capsys):
    losses = cells(loss.table("cpu", steps=2))
    assert [row[0] for row in losses] == list(loss.MODELS)
    assert all(0 < float(gap) < 0.05 for row in losses for gap in row[2:6])

    ours, sdpa = cells(step.table("cpu", {}))
    assert "flex_attention cannot run: ZeroDivisionError" in capsys.readouterr().out
    assert (ours[1], sdpa[1], ours[4]) == ("`fmhagen`", "`sdpa`", "2.0")
    assert float(ours[5]) == pytest.approx(float(sdpa[5]), abs=0.02) and 0 < float(sdpa[6]) < 0.1

    for name in ("FMHAGEN_RECORD", "FMHAGEN_ARCH"):
        monkeypatch.setenv(name, "")  # so that it is put back
    assert main(["--record", str(tmp_path)]) == 0
    recorded = [module.digest for spec in tmp_path.iterdir() for module in modules_of(spec)]
    assert len(recorded) == 14 and set(recorded) == {target.module.digest for target in loads}


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_the_search_takes_the_best_of_each_direction_and_outlives_its_candidates(monkeypatch, capsys):
    def calls(candidate):
        forward, backward = candidate.forward[0], candidate.backward[0]
        {0: lambda: 1 / 0, -1: lambda: os._exit(1), -2: lambda: time.sleep(60)}.get(backward, int)()
        return lambda: forward, lambda: forward + backward

    times = [(1, 0), (1, -1), (3, 9), (4, 5), (1, -2)]
    monkeypatch.setattr(flex, "CANDIDATES", [flex.Candidate(512, (f,) * 4, (b,) * 6) for f, b in times])
    monkeypatch.setattr(flex, "_calls", calls)
    monkeypatch.setattr(flex, "seconds_per_call", lambda call, _: call())
    monkeypatch.setattr(flex, "COMPILE_SECONDS", 2)
    monkeypatch.setattr(shelter, "START_METHOD", "fork")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert flex.Search().best() == {512: flex.Candidate(512, (3,) * 4, (5,) * 6).options}
    causes = [line.partition("failed: ")[2] for line in capsys.readouterr().out.splitlines() if "failed" in line]
    assert causes == ["ZeroDivisionError: division by zero", "its process ended", "it took too long"]
