"""The report for an owner of a Blackwell GPU, on stand-ins for the kernels and the peers."""

import pytest
import torch

from benchmarks.blackwell import __main__ as command
from benchmarks.blackwell import measure, peers
from benchmarks.blackwell.report import Verdict
from benchmarks.blackwell.subjects import write_specs
from benchmarks.grid import CUDNN, FA4
from fmhagen.bench import timing, workload
from fmhagen.loading.sources import modules_of, shipped_specs
from fmhagen.runtime import loader

pytest_plugins = ["tests.support.doubles"]


def test_it_covers_the_shipped_blackwell_specs_and_the_grid_on_the_owners_architecture(tmp_path):
    specs = write_specs("sm_103a", tmp_path)
    assert {name for name, path in shipped_specs().items() if "sm_90a" not in path.read_text()} < set(specs)
    assert [module.interface.arch for module in modules_of(specs["d512_causal"])] == ["sm_103a"] * 2


def test_a_failure_of_ours_or_of_a_peer_is_reported_and_stops_nothing(loads, monkeypatch, tmp_path):
    def call_of(peer, interface, inputs, given):
        if peer == FA4:
            raise ModuleNotFoundError("No module named 'flash_attn'")
        if given:
            return lambda: {name: torch.zeros_like(given[name]) for name in "qkv"}
        return workload.sdpa(torch.nn.attention.SDPBackend.MATH, inputs, interface.mask)

    monkeypatch.setattr(peers, "call_of", call_of)
    monkeypatch.setattr(measure, "load_target", loader.load_target)
    monkeypatch.setattr(measure, "verify", lambda spec, *_: Verdict("causal" in spec.name, 7, "  FAIL ragged"))
    monkeypatch.setattr(command, "own_versions", lambda folder: {})
    monkeypatch.setattr(workload, "MODEL_WIDTH", 128)
    monkeypatch.setattr(timing, "compare", lambda calls, _: {name: 1e-8 * (1 + i) for i, name in enumerate(calls)})
    monkeypatch.setattr(command, "gpu_name", lambda: "NVIDIA B200")
    options = ["--arch", "sm_100a", "--only", "d64_causal", "--only", "d64_full", "--seq", "40", "--batch", "1"]
    assert command.main(["run", "--folder", str(tmp_path), *options]) == 1
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert {"| d64_full | FAILED | 7 |", "| d64_causal | passed | 7 |", "  FAIL ragged"} <= set(lines)
    assert [line for line in lines if "TFLOP/s" in line] == [
        "| d64_causal | batch 1, seq 40, heads 2/2 | TFLOP/s | 40.96 | failed | 20.48 |  | 2.00 |",
        "| d64_causal_backward | batch 1, seq 40, heads 2/2 | TFLOP/s | 102.4 | failed | failed |  |  |",
    ]
    assert any(f"{CUDNN}: wrong: d_q has relative error" in line for line in lines)


def test_with_no_blackwell_it_says_what_to_do(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main([])
    assert "this machine has no B200 or B300" in capsys.readouterr().err
