import pytest
import torch

from benchmarks import weights
from fmhagen.bench import timing, workload
from fmhagen.runtime import loader
from tests.support.fake_weights import OffsetAttention

pytest_plugins = ["tests.support.doubles"]


@pytest.fixture
def run(loads, monkeypatch, tmp_path):
    for text, path in weights.spec_paths(tmp_path).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(weights, "load_target", loader.load_target)
    monkeypatch.setattr(weights, "HEAD_DIMS", (64,))
    monkeypatch.setattr(weights, "SEQ", 40)
    monkeypatch.setattr(workload, "TOKENS", 80)
    monkeypatch.setattr(workload, "MODEL_WIDTH", 128)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    monkeypatch.setattr(timing, "compare", lambda calls, _: {name: 1e-8 / (1 + i) for i, name in enumerate(calls)})
    return lambda: [weights.main([step, "--folder", str(tmp_path)]) for step in ("run", "report")]


def test_each_is_timed_beside_the_softmax(run, capsys):
    assert run() == [0, 0]
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| d64 forward | 82 | 164 (2.00) | 246 (3.00) | 328 (4.00) |",
        "| d64 backward | 205 | 410 (2.00) | 614 (3.00) | 819 (4.00) |",
    ]


def test_a_wrong_kernel_is_not_timed(run, monkeypatch, capsys):
    monkeypatch.setattr(OffsetAttention, "weigh", lambda _, logits: logits.exp())
    assert run() == [1, 0]
    assert "| d64 forward | 82 | 164 (2.00) | wrong | wrong |" in capsys.readouterr().out
