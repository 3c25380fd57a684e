"""`compile --keep` and `--lineinfo`, and the count of instructions for a score."""

import re
from pathlib import Path

import pytest

from fmhagen.cli import main
from fmhagen.loading.sources import target_of
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.workbench import sass

SPEC = "arch: sm_90a\ndtype: bf16\nhead_dim: 32\ntiler: {q: 64, kv: 32}\n"


@pytest.fixture(autouse=True)
def project(spec_folder):
    (spec_folder / "a.yaml").write_text(SPEC)
    main(["build", "specs"])


@pytest.fixture
def pretend(monkeypatch):
    """A compiler whose files say where their lines are, and no disassembler."""

    def compile_module(module, workdir, emulator, lines_of=None):
        files = [workdir / f"kernel.{suffix}" for suffix in ("so", "ptx", "cubin")]
        for file in files:
            file.write_text(str(lines_of))
        return compiler.Build(*files, "13.0", 32, 0, 1.0, "")

    monkeypatch.setattr(compiler, "compile_module", compile_module)
    monkeypatch.setattr(sass, "disassembler", lambda: None)


def test_the_kept_code_leads_back_to_the_modules_lines():
    assert main(["compile", "specs/a.yaml", "--keep", "code", "--lineinfo"]) == 0
    assert sorted(path.name for path in Path("code").iterdir()) == ["a.cubin", "a.ptx", "a.sass"]
    assert "wgmma.mma_async" in Path("code/a.ptx").read_text() and Path("code/a.cubin").read_bytes()[:4] == b"\x7fELF"
    module = Path("generated/a.py").resolve()
    places = re.findall(r'File "(.*?)", line (\d+).*\n.*MUFU\.EX2', Path("code/a.sass").read_text())
    assert places and all(file == str(module) for file, _ in places)
    assert all("exp2" in module.read_text().splitlines()[int(line) - 1] for _, line in places)


def test_with_no_disassembler_it_says_what_to_install_and_leaves_no_earlier_sass(pretend, capsys):
    Path("code").mkdir()
    Path("code/a.sass").write_text("earlier")
    assert main(["compile", "specs", "--keep", "code"]) == 0
    assert sorted(path.name for path in Path("code").iterdir()) == ["a.cubin", "a.ptx"]
    assert "pip install nvidia-cuda-nvdisasm" in capsys.readouterr().err


def test_lineinfo_replaces_a_bundles_library_and_a_plain_compile_then_keeps_it(pretend):
    for flags in ([], ["--lineinfo"], []):
        assert main(["compile", "specs", "-o", "kernels", *flags]) == 0
    assert Bundle(Path("kernels")).library(target_of("specs/a.yaml")).read_text() == str(
        Path("generated/a.py").resolve()
    )


def test_lines_that_are_in_no_file_get_a_copy(pretend):
    assert main(["compile", "specs", "--set", "tiler.kv=64", "--keep", "code", "--lineinfo"]) == 0
    copy = Path(Path("code/a.ptx").read_text())
    assert copy.parent == Path("code").resolve() and "\nTILE_KV = 64" in copy.read_text()


def test_two_kernels_of_one_name_are_not_kept_over_each_other(pretend, capsys):
    Path("a.yaml").write_text(SPEC + "mask: causal\n")
    assert main(["compile", "specs", "a.yaml", "--keep", "code"]) == 1
    assert "two kernels would both be kept as a" in capsys.readouterr().err


def test_it_needs_somewhere_to_write(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "specs", "--lineinfo"])
    assert "give -o BUNDLE, --keep DIR or both" in capsys.readouterr().err


def listing(*lines):
    return "\n".join(line if line.endswith(":") else f"    /*{at:04x}*/  {line} ;" for at, line in enumerate(lines))


def test_the_loop_that_is_counted_is_the_shortest_that_makes_weights():
    body = ["HGMMA.64x64x16 R0", "MUFU.EX2 R1, R1", "@P0 MUFU.EX2 R2, R2", "F2FP.BF16 R1, R1, R2"]
    wait, masked = [".L_0:", "SYNCS R0", "@!P0 BRA `(.L_0)"], [".L_1:", *body, "FSEL R1", "BRA `(.L_1)"]
    loop = sass.score_loop(listing(*wait, *masked, ".L_2:", *body, "@P1 BRA `(.L_2)"))
    assert (loop.scores, loop.per_score, loop.opcodes["MUFU"]) == (2, 2.5, 2)
    assert sass.score_loop(listing(*wait)) is None


def test_a_relus_loop_is_found_by_its_rounding():
    step = [".L_0:", "HGMMA R0", "FMUL R1", "FMUL R2", "F2FP.RELU.BF16.F32.PACK_AB R1, R1, R2", "@P0 BRA `(.L_0)"]
    loop = sass.score_loop(listing(*step, ".L_1:", "HGMMA R0", "F2FP.BF16 R1", "@P0 BRA `(.L_1)"))
    assert (loop.scores, loop.per_score) == (2, 2.5)


def test_rare_branches_and_waits_that_lie_past_the_exit_are_not_counted():
    step, rare = ["HGMMA R0", "MUFU.EX2 R1", "FADD R2", "FADD R3", "F2FP R1"], ["MUFU.EX2 R1", "F2FP R1"]
    main = [".L_0:", *step, "@P0 BRA `(.L_1)", *rare, ".L_1:", "@P1 BRA `(.L_0)"]
    epilogue = [".L_2:", "HGMMA R0", "MUFU.RCP R1", "F2FP R1", "EXIT", "BRA `(.L_2)"]
    loop = sass.score_loop(listing(*main, *epilogue))
    assert (loop.scores, loop.per_score) == (2, 3.5)
