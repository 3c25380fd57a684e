"""A path that is full, read-only, looping or cannot be expanded gives our own error, which names it."""

import errno
import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fmhagen
from fmhagen.cli import main
from fmhagen.runtime import loader
from tests.runtime.store.test_compile import pretend_gpus
from tests.support import ROOT
from tests.support.fakes import TOY
from tests.support.machine import pretend_compiler, room_for

SPEC = "arch: sm_90a\ndtype: bf16\nhead_dim: 64\n"
LOOP, FULL = os.strerror(errno.ELOOP), os.strerror(errno.EFBIG)
VARIABLES = ("FMHAGEN_BUNDLE", "FMHAGEN_CACHE_DIR", "FMHAGEN_RECORD", "XDG_CACHE_HOME")


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("specs").mkdir()
    Path("specs/a.yaml").write_text(SPEC)
    pretend_gpus(monkeypatch, (9, 0))
    monkeypatch.setattr(loader, "open_library", lambda library, function: library)
    for name in (*VARIABLES, "FMHAGEN_NO_COMPILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return pretend_compiler(monkeypatch)


def loop(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).symlink_to(Path(path).name)


@pytest.mark.parametrize(
    ("link", "command"),
    [
        ("specs/b.yaml", "build specs"),
        ("specs/b.yaml", "build specs --check"),
        ("specs/b.yaml", "compile specs -o kernels"),
        ("specs/b.yaml", "explain specs/b.yaml"),
        ("specs/b.yaml", "tune specs/b.yaml --list"),
        ("specs/b.yaml", "verify specs"),
        ("specs/b.yaml", "bench specs"),
        ("generated", "build specs"),
        ("generated/a.py", "build specs"),
        ("generated/b.py", "build specs --check"),
        ("out", "explain specs/a.yaml --svg out/a.svg"),
        ("out", "compile specs -o out"),
        ("out", "tune specs/a.yaml --compile-only --limit 1 --bundle out"),
        ("out", "verify specs --bundle out"),
        ("out/manifest.json", "compile specs -o out"),
    ],
)
def test_a_command_names_a_loop_of_links(link, command, capsys):
    loop(link)
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert link in error and LOOP in error and "Errno" not in error


def test_diff_takes_a_looping_spec_for_one_that_is_gone(capsys):
    main(["build", "specs"])
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com -c commit.gpgsign=false commit -m a"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("specs/a.yaml").unlink()
    loop("specs/a.yaml")
    assert main(["diff", "HEAD"]) == 0
    assert "**stale**" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["loop.yaml", "loop.py", "x" * 300 + ".yaml"], ids=["spec", "module", "long"])
def test_load_names_a_file_that_it_cannot_reach(name):
    loop("loop.yaml"), loop("loop.py")
    with pytest.raises(fmhagen.KernelError, match=f"{name}.*({LOOP}|too long)"):
        fmhagen.load(name)


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize(("folder", "cause"), [("loop/x", LOOP), ("x" * 300, "too long")], ids=["loop", "long"])
def test_load_names_a_folder_that_it_cannot_reach(variable, folder, cause, monkeypatch):
    loop("loop")
    monkeypatch.setenv(variable, folder)
    with pytest.raises(fmhagen.KernelError, match=f"{folder}.*({cause}|File exists)"):
        fmhagen.load("specs/a.yaml")


@pytest.mark.parametrize("room", [0, 40, 300])
def test_a_full_disk_is_named_and_the_next_load_works(room, tmp_path):
    tempfile.gettempdir()
    with pytest.raises(fmhagen.KernelError, match=f"cannot .* /.*{FULL}"), room_for(room):
        fmhagen.load(TOY)
    assert fmhagen.load(TOY).launch.read_text().startswith("library")
    assert {path.suffix for path in tmp_path.glob("home/.cache/fmhagen/*/*/*")} == {".json", ".so"}


@pytest.mark.parametrize(
    ("command", "path"),
    [("build specs", "generated/a.py"), ("explain specs/a.yaml --svg a.svg", "a.svg"), ("compile specs -o out", "out")],
)
def test_a_command_names_a_full_disk_and_loses_nothing(command, path, capsys):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "specs" not in path.parts}

    assert main(command.split()) == 0
    before = files()
    Path("specs/a.yaml").write_text(SPEC.replace("64", "128"))
    with room_for(400):
        assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert path in error and FULL in error
    assert before.items() <= files().items()


def test_a_full_device_is_named(capsys):
    assert main(["explain", "specs/a.yaml", "--svg", "/dev/full"]) == 1
    assert "/dev/full" in capsys.readouterr().err
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "fmhagen", "build", Path("specs").absolute()]
        done = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, f"fmhagen: error: {os.strerror(errno.ENOSPC)}\n")


def test_a_read_only_cache_serves_what_it_has_and_compiles_nothing(compilations, monkeypatch):
    def mkdir(path, *mode):
        code = errno.EEXIST if Path(path).exists() else errno.EROFS
        raise OSError(code, os.strerror(code), path)

    fmhagen.load(TOY)
    monkeypatch.setattr(os, "mkdir", mkdir)
    assert fmhagen.load(TOY).launch.is_file()
    with pytest.raises(fmhagen.KernelError, match=r"\.cache/fmhagen.*Read-only file system.*FMHAGEN_CACHE_DIR"):
        fmhagen.load("specs/a.yaml")
    assert compilations == ["toy"]


def test_a_temporary_folder_that_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(fmhagen.KernelError, match=f"{tmp_path}/gone.*TMPDIR"):
        fmhagen.load(TOY)


@pytest.mark.parametrize("variable", VARIABLES)
def test_every_variable_expands_a_home(variable, tmp_path, monkeypatch):
    assert main(["compile", str(TOY), "-o", "home/x"]) == 0
    before = set(tmp_path.glob("home/x/*"))
    monkeypatch.setenv(variable, "~/x")
    library = fmhagen.load(TOY).launch
    assert library in before if variable == "FMHAGEN_BUNDLE" else set(tmp_path.glob("home/x/*")) > before

    monkeypatch.setenv(variable, "~nobody-at-all/x")
    with pytest.raises(fmhagen.KernelError, match=f"~nobody-at-all/x.*{variable}"):
        fmhagen.load(TOY)


def test_a_user_with_no_home(monkeypatch):
    assert main(["compile", "specs", "-o", "kernels"]) == 0
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(fmhagen.KernelError, match="FMHAGEN_CACHE_DIR"):
        fmhagen.load("specs/a.yaml")
    assert fmhagen.load("specs/a.yaml", "kernels").name == "a"
