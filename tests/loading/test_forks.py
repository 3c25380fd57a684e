"""A module that was copied and edited by hand."""

import shutil
from pathlib import Path

import pytest

from fmhagen.cli import main
from fmhagen.loading.sources import modules_of, target_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store.bundle import Bundle
from tests.support.machine import pretend_compiler

SPEC = "arch: sm_90a\ndtype: bf16\nhead_dim: 128\nsmem: {kv: {stages: 4}}\n"


@pytest.fixture(autouse=True)
def project(spec_folder):
    (spec_folder / "a.yaml").write_text(SPEC + "backward: true\n")
    main(["build", "specs"])


def fork(path, old="KV_STAGES = 4", new="KV_STAGES = 3", of="a"):
    text = Path(f"generated/{of}.py").read_text()
    assert old in text
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text.replace(old, new, 1))
    return Path(path)


def test_every_edit_of_the_code_is_compiled_and_a_comment_is_not(monkeypatch):
    done = pretend_compiler(monkeypatch)
    for new, count in [("KV_STAGES = 3", 1), ("KV_STAGES = 2", 2), ("KV_STAGES = 2  # fewer", 2)]:
        assert main(["compile", str(fork("mine.py", new=new)), "-o", "kernels"]) == 0
        assert len(done) == count


def test_a_bundle_never_serves_a_fork_with_its_originals_library_or_an_earlier_one(monkeypatch):
    pretend_compiler(monkeypatch)
    main(["compile", "specs", str(fork("mine.py")), "-o", "kernels"])
    assert Bundle(Path("kernels")).library(target_of("mine.py")).is_file()
    for path in ("mine.py", "forks/a.py", "generated/a.py"):
        with pytest.raises(KernelError):
            Bundle(Path("kernels")).library(target_of(fork(path, new="KV_STAGES = 2")))


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("from sibling import KV_STAGES", "imports from sibling"),
        ("from . import sibling", "imports from ."),
        ("import os", "imports os"),
        ("KV_STAGES = int(open('stages').read())", "calls open"),
        ("def stages():\n    import sibling", "imports sibling"),
    ],
)
def test_a_fork_that_reaches_outside_itself_is_refused(line, what):
    with pytest.raises(KernelError, match=rf"mine\.py:\d+ {what}, and a change there would not compile"):
        target_of(fork("mine.py", new=f"KV_STAGES = 3\n{line}\n"))


def test_a_fork_may_compute_and_may_have_a_program_of_its_own():
    path = fork("mine.py", new='import math\nKV_STAGES = math.isqrt(9)\nif __name__ == "__main__":\n    import torch\n')
    assert target_of(path).module.name == "mine"


def test_a_fork_saved_on_windows_is_the_same_kernel():
    digest = target_of(path := fork("mine.py")).module.digest
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert target_of(path).module.digest == digest


def test_the_backward_beside_a_fork_comes_with_it_and_so_do_its_faults():
    path = fork("mine.py")
    shutil.copy("generated/a_backward.py", "mine_backward.py")
    assert [module.name for module in modules_of(path)] == ["mine", "mine_backward"]
    fork("mine_backward.py", "import cutlass\n", "import cutlass, sibling\n", of="a_backward")
    with pytest.raises(KernelError, match=r"mine_backward\.py:\d+ imports sibling"):
        modules_of(path)


def test_build_never_overwrites_a_fork(capsys):
    text = (path := fork("generated/b.py")).read_text()
    Path("specs/b.yaml").write_text(SPEC)
    assert main(["build", "specs"]) == 1
    assert "generated/b.py is a fork of a module of specs/a.yaml" in capsys.readouterr().err
    Path("specs/a.yaml").unlink()
    assert main(["build", "specs"]) == 1
    assert path.read_text() == text


def test_nor_one_that_keeps_its_name_in_another_folder():
    text = (path := fork("forks/a.py")).read_text()
    assert main(["build", "specs", "-o", "forks"]) == 1
    assert path.read_text() == text


def test_a_check_passes_over_a_fork_also_once_its_spec_is_gone():
    fork("generated/mine.py")
    assert main(["build", "specs", "--check"]) == 0
    for path in ("specs/a.yaml", "generated/a.py", "generated/a_backward.py"):
        Path(path).unlink()
    Path("specs/b.yaml").write_text(SPEC)
    assert [main(["build", "specs"]), main(["build", "specs", "--check"])] == [0, 0]
