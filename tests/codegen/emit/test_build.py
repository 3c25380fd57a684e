"""`fmhagen build`, as its users run it."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fmhagen.cli import main
from fmhagen.codegen.emit.build import module_text
from tests.support import ROOT

SPEC = "arch: sm_100a\ndtype: bf16\nhead_dim: 128\n"
TRAINED = "arch: sm_90a\ndtype: bf16\nhead_dim: 128\nbackward: true\n"


@pytest.fixture(autouse=True)
def project(spec_folder):
    (spec_folder / "a.yaml").write_text(SPEC)
    (spec_folder / "b.yml").write_text(SPEC.replace("sm_100a", "sm_90a"))


def files():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


def test_a_folder_stands_for_its_specs(capsys):
    Path("specs/.editor.yaml").write_text("not a spec")
    assert main(["build", "specs", "specs/a.yaml"]) == 0
    assert capsys.readouterr().out == "wrote generated/a.py\nwrote generated/b.py\n"
    assert sorted(path.name for path in Path("generated").iterdir()) == ["a.py", "b.py"]


def test_an_unchanged_module_is_not_written_again(capsys):
    main(["build", "specs"])
    before = files()
    assert main(["build", "specs"]) == 0
    assert files() == before
    assert "unchanged generated/a.py" in capsys.readouterr().out


def test_the_bytes_do_not_depend_on_the_process_or_where_it_runs():
    for seed, folder, specs in [("1", ".", "specs"), ("2", "specs", "."), ("3", ROOT, Path("specs").absolute())]:
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT), "LC_ALL": "C"}
        subprocess.run([sys.executable, "-m", "fmhagen", "build", specs], cwd=folder, env=environment, check=True)
        assert main(["build", "specs", "--check"]) == 0


def test_the_header_has_the_command_that_rebuilds():
    main(["build", "specs/a.yaml", "-o", "kernels"])
    assert Path("kernels/a.py").read_text().splitlines()[1] == "# Rebuild: fmhagen build specs/a.yaml -o kernels"


def test_check_shows_stale_missing_and_orphaned_modules_and_writes_nothing(capsys):
    main(["build", "specs"])
    Path("specs/a.yaml").write_text(SPEC.replace("bf16", "fp16"))
    Path("specs/b.yml").rename("specs/c.yml")
    Path("generated/by_hand.py").write_text("answer = 42\n")
    before = files()
    capsys.readouterr()
    assert main(["build", "specs", "--check"]) == 1
    out = capsys.readouterr().out
    assert files() == before
    assert out.startswith("stale: generated/a.py\n") and "-DTYPE = cutlass.BFloat16\n+DTYPE = cutlass.Float16" in out
    assert out.endswith("\nmissing: generated/c.py\norphaned: generated/b.py (its spec specs/b.yml is gone)\n")


def test_check_of_one_spec_leaves_the_modules_of_others_alone(capsys):
    main(["build", "specs"])
    assert main(["build", "specs/a.yaml", "--check"]) == 0
    assert capsys.readouterr().out.endswith("1 module up to date\n")


def test_refusals_come_together_and_leave_every_file_as_it_was(capsys):
    main(["build", "specs"])
    Path("specs/a.yaml").write_text(SPEC.replace("128", "64"))
    Path("specs/b.yml").write_text(SPEC + "maks: causal\n")
    Path("specs/c.yaml").write_text(SPEC + "tiler: {kv: 100}\n")
    before = files()
    assert main(["build", "specs"]) == 1
    assert files() == before
    err = capsys.readouterr().err
    assert "specs/b.yml:4:1: error" in err and "specs/c.yaml:4:9: error" in err


def test_a_file_that_fmhagen_did_not_write_is_kept():
    Path("generated").mkdir()
    Path("generated/a.py").write_text("answer = 42\n")
    assert main(["build", "specs"]) == 1
    assert Path("generated/a.py").read_text() == "answer = 42\n"


def test_a_later_build_cannot_take_over_the_module_of_another_spec(capsys):
    main(["build", "specs/a.yaml"])
    Path("specs/a.yml").write_text(SPEC)
    assert main(["build", "specs/a.yml"]) == 1
    assert "specs/a.yaml also builds generated/a.py" in capsys.readouterr().err
    Path("specs/a.yaml").unlink()
    assert main(["build", "specs/a.yml"]) == 0


def test_backward_adds_a_module_and_leaves_the_forward_as_it_was(capsys):
    main(["build", "specs"])
    Path("specs/b.yml").write_text(TRAINED)
    assert main(["build", "specs", "--check"]) == 1
    assert "missing: generated/b_backward.py" in capsys.readouterr().out
    assert main(["build", "specs/b.yml"]) == 0
    assert capsys.readouterr().out == "unchanged generated/b.py\nwrote generated/b_backward.py\n"
    assert Path("generated/b_backward.py").read_text() == module_text(Path("specs/b.yml"), "backward")
    assert main(["build", "specs/a.yaml", "--check"]) == 0
    Path("specs/b.yml").write_text(TRAINED.replace("true", "{deterministic: true}"))
    assert main(["build", "specs", "--check"]) == 1
    assert re.findall(r"^stale: (.*)", capsys.readouterr().out, re.MULTILINE) == ["generated/b_backward.py"]


@pytest.mark.parametrize("off", ["", "backward: false"])
def test_a_backward_module_that_is_left_behind_is_orphaned(off, capsys):
    Path("specs/b.yml").write_text(TRAINED)
    main(["build", "specs"])
    Path("specs/b.yml").write_text(TRAINED.replace("backward: true", off))
    assert main(["build", "specs", "--check"]) == 1
    assert "orphaned: generated/b_backward.py (its spec specs/b.yml has no `backward`)" in capsys.readouterr().out
    Path("specs/b_backward.yaml").write_text(SPEC)  # whose name is free again
    assert [main(["build", "specs"]), main(["build", "specs", "--check"])] == [0, 0]


@pytest.mark.parametrize(
    ("first", "then"), [("a.yaml", ""), ("b.yml", "b_backward.yaml"), ("b_backward.yaml", "b.yml")]
)
def test_a_spec_named_as_anothers_backward_is_refused(first, then, capsys):
    Path("specs/b.yml").write_text(TRAINED)
    Path("specs/b_backward.yaml").write_text(SPEC)
    assert main(["build", f"specs/{first}"]) == 0
    before = files()
    assert main(["build", f"specs/{then}"]) == 1
    assert files() == before
    assert "builds generated/b_backward.py, which is the backward of specs/b.yml; rename" in capsys.readouterr().err


def test_an_output_that_is_a_file_is_an_error(capsys):
    assert main(["build", "specs", "-o", "specs/a.yaml"]) == 1
    assert "specs/a.yaml" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("My kernel-v2.yaml", "My_kernel_v2"),
        ("128.YAML", "kernel_128"),
        ("class.yaml", "kernel_class"),
        ("__init__.yaml", "init"),
        ("größe².yaml", "größe2"),
        ('a\nanswer = 42\r"""\u2028#.yaml', "a_answer_42"),
        ("coding=utf_7 +AAo-answer=42.yaml", "coding_utf_7_AAo_answer_42"),
        (os.fsdecode(b"caf\xe9.yaml"), "caf"),
    ],
)
def test_a_file_name_gives_an_importable_module_and_never_code(name, module):
    Path("specs", name).write_text(SPEC)
    assert main(["build", "specs"]) == 0
    named, plain = (ast.dump(ast.parse(Path(f"generated/{stem}.py").read_bytes())) for stem in (module, "a"))
    assert named == plain
    assert main(["build", "specs", "--check"]) == 0
    Path("specs", name).unlink()
    assert main(["build", "specs", "--check"]) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_one_stage_count_changes_a_few_lines(arch):
    def lines(stages):
        Path("specs/a.yaml").write_text(f"arch: {arch}\ndtype: bf16\nhead_dim: 64\nsmem: {{kv: {{stages: {stages}}}}}")
        return module_text(Path("specs/a.yaml")).splitlines()

    changed = [new for old, new in zip(lines(4), lines(5), strict=True) if old != new]
    assert 0 < len(changed) <= 8, changed
