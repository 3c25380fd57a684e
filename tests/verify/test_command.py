"""`fmhagen verify` on a spec with a backward module, and on the sweep of such specs."""

import dataclasses
import json
import time

import pytest

from fmhagen.cli import main
from fmhagen.loading.sources import module_of
from fmhagen.runtime import loader
from fmhagen.runtime.errors import KernelError
from fmhagen.verify import Outcome, Run, isolation, run_case
from tests.support import sweep
from tests.support.fakes import TorchAttention, TorchBackward
from tests.verify.rounding_backward import RoundingBackward


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    """Runs the command in a project of one spec, with stand-ins. Gives its status and its lines."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.yaml").write_text("arch: sm_90a\ndtype: bf16\nhead_dim: 64\nmask: causal\nbackward: true\n")
    assert main(["build", "specs"]) == 0

    def load_target(target, bundle):
        fields = target.module.interface.model_dump()
        return (TorchAttention if fields["direction"] == "forward" else TorchBackward)(**fields).kernel()

    def run(*arguments):
        capsys.readouterr()
        return main(["verify", *arguments]), capsys.readouterr().out.splitlines()

    monkeypatch.setattr(loader, "load_target", load_target)
    return run


@pytest.mark.parametrize("source", ["specs/a.yaml", "generated/a.py"])
def test_each_direction_has_its_own_record(source, verify, monkeypatch, tmp_path):
    def outcomes(kernel, names, schedules, forward):
        assert (forward is not None) == (kernel.interface.direction == "backward")
        yield Outcome("a case", ("a miss",) if forward else (), 1, 0.0, 0.0)

    monkeypatch.setattr("fmhagen.verify.verify", outcomes)
    status, lines = verify(source)
    assert (status, lines[-1]) == (1, "1 of 2 kernels passed; failed: a_backward")
    records = {path.name: json.loads(path.read_text())["passed"] for path in tmp_path.glob("generated/verified/*")}
    assert records == {"a.native.json": True, "a_backward.native.json": False}


@pytest.mark.parametrize(
    ("arguments", "modules"),
    [
        (["specs", "--case", "empty"], ["a", "a_backward"]),
        (["specs", "--case", "one_key"], ["a_backward"]),
        (["specs", "--case", "empty", "--direction", "backward"], ["a_backward"]),
        (["generated/a.py", "generated/a_backward.py", "--case", "one_key"], ["a_backward"]),
    ],
)
def test_only_what_is_named_runs(arguments, modules, verify):
    status, lines = verify(*arguments)
    assert status == 0 and [line.split()[0] for line in lines[:-1] if not line.startswith(" ")] == modules
    assert "reference" not in "".join(lines)


def test_a_backward_module_alone_is_given_the_results_of_the_reference(verify):
    status, lines = verify("generated/a_backward.py", "--case", "one_key")
    assert status == 0 and lines[0].endswith("on the results of the reference")
    assert verify("generated/a_backward.py", "--direction", "forward") == (1, [])


def hangs_on_one_key():
    kernel = RoundingBackward().kernel()

    def launch(layouts, q, k, *others):
        if k.shape[1] == 1:
            time.sleep(600)
        kernel.launch(layouts, q, k, *others)

    return dataclasses.replace(kernel, launch=launch), None


def test_the_cases_after_a_hang_run_in_a_new_process():
    isolated = isolation.Isolated(hangs_on_one_key, 1)
    hung, next_one = isolated.outcomes([Run("one_key"), Run("scratch_size")])
    assert (isolated.gpu, hung.misses, next_one.misses, next_one.checks) == ("cpu", ("did not end in 1 s",), (), 8)


def test_a_kernel_that_faults_every_time_is_given_up(verify, monkeypatch):
    class Faulting:
        def __init__(self, make):
            self.start = self.close = lambda: None

        def call(self, method, *arguments):
            if method == "gpu":
                return "a GPU"
            raise KernelError("faulted")

    monkeypatch.setattr(isolation, "Worker", Faulting)
    status, lines = verify("specs", "--direction", "backward", "--timeout", "5")
    misses = [line.strip() for line in lines if line.startswith("       ")]
    assert status == 1 and misses[:3] == ["faulted"] * 3 and all(miss.startswith("not run") for miss in misses[3:])


def test_every_pair_of_the_backwards_feature_values_meets():
    assert sweep.pairs_in(sweep.backward_choices()) == sweep.backward_pairs()


@pytest.mark.parametrize("index", range(16))
def test_a_spec_of_the_sweep_has_its_features_and_little_scratch(index, tmp_path):
    built = module_of(sweep.write(f"sweep_gradients_{index:02}", tmp_path), "backward").interface
    found = {
        "dtype": built.dtype,
        "sink": "d_sinks" in built.tensors,
        "softcap": built.softcap is not None,
        "score": "parameters" if "d_parameter_a" in built.tensors else "plain" if built.score else "none",
        "layout": ("varlen" if built.varlen else "dense", built.cache),
        "widths": "equal" if built.head_dim_qk == built.head_dim_v else "unequal",
    }
    choice = sweep.backward_choices()[index]
    assert found.items() <= choice.items() and built.mask.align == choice.get("align", "bottom_right")
    assert run_case(TorchBackward(**built.model_dump()).kernel(), "scratch_size").misses == ()
