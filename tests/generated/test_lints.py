"""Why three of NVIDIA's lints are accepted for some kernels, that no others are, and what the commands say of them."""

import itertools
import re
import shutil

import pytest

from fmhagen.cli import main
from fmhagen.loading.sources import module_of, shipped_specs
from fmhagen.runtime import loader
from fmhagen.runtime.store.cache import cached_library
from fmhagen.runtime.store.compiler import compile_script
from fmhagen.runtime.store.lints import ONE_SLOT, RESCALE, false_alarms
from fmhagen.tune.candidates import candidates
from tests.generated.shipped import path_of, shipped_programs
from tests.support import lints, programs
from tests.support.fakes import TorchAttention
from tests.support.machine import pretend_compiler

IN_LOOP, RESCALING = f"error: [C3] {ONE_SLOT['C3']}", f"warning: [C9] {RESCALE['C9']}"
UNKNOWN = "error: [C3] arrive count 1 does not match count=128\n\n  --> a.py:5:8\n  note: the detail"


def plan_of(name):
    return shipped_programs()[name].main


def test_a_correct_kernel_on_nvidias_own_one_slot_pipeline_draws_exactly_the_accepted_findings(tmp_path):
    found = compile_script([programs.SCRIPTS.resolve() / "one_slot.py"], "sm_100a", tmp_path).lints
    assert [code for code, text in (ONE_SLOT | RESCALE).items() if text not in found] == []
    assert lints.unexplained(found, plan_of("hd256_smemp")) == []


def test_a_finding_is_accepted_only_where_its_cause_is():
    others = ["stray output", "error: [C3] arrive count 1 does not match count=128", "warning[Missing]: TMEM load"]
    report = "\n  detail\n".join([*others, RESCALING, IN_LOOP, "stray"])
    assert lints.unexplained(report, plan_of("hd256_smemp")) == [*others, "stray"]
    assert lints.unexplained(report, plan_of("hd128_tmemp")) == [*others, RESCALING, "stray"]
    assert lints.unexplained(report, plan_of("hd128_causal_sm100")) == [*others, RESCALING, IN_LOOP, "stray"]


def test_a_modules_constants_show_the_causes_that_its_plan_has():
    kernels = [(plan_of(name), module_of(path_of(name))) for name in shipped_programs()]
    two_tiles = {"arch": "sm_100a", "dtype": "bf16", "head_dim": 64, "tiler": {"q": 256}, "operands": {"p": "smem"}}
    kernels += [(each.plan, each.target.module) for each in itertools.islice(candidates("a", two_tiles), 2)]
    found = [false_alarms(module.constants) for _, module in kernels]
    assert found == [lints.false_alarms(plan) for plan, _ in kernels]
    assert {tuple(each) for each in found} == {(), ("C3", "C12"), ("C9",), ("C3", "C12", "C9")}


def test_compile_is_calm_about_a_real_kernels_false_alarms(compiled, tmp_path, monkeypatch, capsys):
    pretend_compiler(monkeypatch, lints=(found := compiled("hd256_smemp").lints))
    assert "--> hd256_smemp.py:" in found
    for _ in ("compiled", "already there"):
        assert main(["compile", "hd256_smemp", "-o", str(tmp_path)]) == 0
        out, err = capsys.readouterr()
        assert len(out.splitlines()) == 2 and "C3, C9, C12: known to be false" in out
        assert err == "" and not re.search("error|warning|corrupt", out)


@pytest.mark.parametrize(
    "command",
    [
        "compile a.yaml -o kernels",
        "tune a.yaml --compile-only --limit 1 --bundle kernels",
        "verify a.yaml --case=ragged",
    ],
)
def test_any_other_finding_is_shown_in_full(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", "cache")
    monkeypatch.setattr(loader, "load_target", lambda target, _: cached_library(target) and TorchAttention().kernel())
    shutil.copy(shipped_specs()["hd128_tmemp"], "a.yaml")
    pretend_compiler(monkeypatch, lints=f"{IN_LOOP}\n  detail\n{UNKNOWN}\n{RESCALING}")
    assert main(command.split()) == 0
    assert capsys.readouterr().err.split() == f"{UNKNOWN} {RESCALING}".split()
