"""`--set KEY=VALUE`, on every command that takes a spec."""

import shlex
from pathlib import Path

import pytest

from fmhagen.cli import main
from fmhagen.codegen.emit.build import module_text
from fmhagen.codegen.emit.header import without_header
from tests.support.machine import pretend_compiler

HEAD = "arch: sm_90a\ndtype: bf16\n"
SPEC = f"{HEAD}head_dim: 128\nmask: causal\ntiler: {{q: 128}}\n"
COMMANDS = ["build", "explain", "compile -o kernels", "verify", "bench", "tune --list"]


@pytest.fixture(autouse=True)
def project(spec_folder):
    (spec_folder / "a.yaml").write_text(SPEC)


def run(command, *settings, spec="specs/a.yaml"):
    return main([*command.split(), spec, *(word for setting in settings for word in ("--set", setting))])


@pytest.mark.parametrize(
    ("settings", "typed"),
    [
        (["tiler.kv=64"], SPEC.replace("q: 128", "q: 128, kv: 64")),
        (["tiler={kv: 96}"], SPEC.replace("q: 128", "kv: 96")),
        (["tiler.kv=96", "tiler.kv = 64"], SPEC.replace("q: 128", "q: 128, kv: 64")),
        (["smem.kv.stages=3", "dtype=FP16"], SPEC.replace("bf16", "fp16") + "smem: {kv: {stages: 3}}"),
        (["mask="], SPEC.replace("mask: causal\n", "")),
        (["mask.left=255"], SPEC.replace("causal", "{left: 255, right: 0}")),
        (["head_dim.v=64"], SPEC.replace("head_dim: 128", "head_dim: {qk: 128, v: 64}")),
        (["softmax.softcap="], SPEC),
    ],
)
def test_a_setting_gives_the_module_of_the_spec_with_it_typed_in(settings, typed):
    Path("typed.yaml").write_text(typed)
    assert run("build", *settings) == 0
    assert without_header(Path("generated/a.py").read_text()) == without_header(module_text(Path("typed.yaml")))
    assert Path("specs/a.yaml").read_text() == SPEC


def test_the_header_says_how_to_build_the_module_again():
    run("build", "softmax.score=score * 2", "tiler={kv: 64}")
    command = shlex.split(Path("generated/a.py").read_text().splitlines()[1].removeprefix("# Rebuild: fmhagen"))
    assert [main([*command, "--check"]), run("build --check"), run("build"), run("build --check")] == [0, 1, 0, 0]


def test_a_setting_stays_text_in_the_header():
    assert run("build", "tiler.kv=64 # coding: x\n# a second line") == 0
    assert Path("generated/a.py").read_text().splitlines()[2].startswith('"""')
    compile(Path("generated/a.py").read_bytes(), "a.py", "exec")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_setting_gets_a_specs_error_and_fixes(command, capsys):
    assert run(command, "smem.kv.stages=16") == 1
    error = capsys.readouterr().err
    assert "SMEM needs" in error and "--set smem.kv.stages=16" in error and "smem.kv: {stages: " in error
    assert [path.name for path in Path().iterdir()] == ["specs"]


@pytest.mark.parametrize("setting", ["tiler.kw=64", "tiler.kw="])
def test_a_misspelt_key_is_refused_even_if_it_is_to_be_removed(setting, capsys):
    assert run("explain", setting) == 1
    assert "kv" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["tiler.kv", "=64", "tiler..kv=64"])
def test_what_is_no_setting_is_wrong_usage(setting, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("explain", setting)
    assert "is not KEY=VALUE" in capsys.readouterr().err


def test_a_module_takes_no_setting(capsys):
    run("build")
    assert run("compile -o kernels", "tiler.kv=64", spec="generated/a.py") == 1
    assert "--set changes a spec, and generated/a.py is a module" in capsys.readouterr().err


def test_each_setting_has_its_own_library(monkeypatch):
    done = pretend_compiler(monkeypatch)
    for settings in ([], ["tiler.kv=64"], ["tiler.kv=64"], ["backward=true"]):
        assert run("compile -o kernels", *settings) == 0
    assert done == ["a", "a", "a_backward"]
