"""The processes that compile: what they see, and that neither they nor their folders outlive their parent."""

import os
import select
import shutil
import signal
import subprocess
import sys
import venv

import pytest

from fmhagen import KernelError
from fmhagen.runtime.store import compiler
from tests.support import ROOT
from tests.support.fakes import TOY

WAIT = 60  # seconds, which only a failure takes
COMPILE = "from fmhagen.cli import main; sys.exit(main(['compile', TOY, '-o', 'bundle']))"
MISS = """
from fmhagen.loading.sources import target_of
from fmhagen.runtime.store.cache import cached_library
cached_library(target_of(TOY))
"""
TUNE = """
import functools, multiprocessing, tests.support.stuck_track
from fmhagen.cli import main, tune
multiprocessing.set_executable(PYTHON)
tune._track = functools.partial(tests.support.stuck_track.hang, os.environ["ALIVE"])
main(["tune", "hd64_sm90", "--seq", "64"])
"""


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_the_compiler_sees_its_parents_packages_and_no_spec_shadows_a_module(tmp_path):
    """A real compilation, by a Python with no packages, and with a C compiler that only CC names."""
    venv.create(tmp_path / "bare")
    shutil.copy(TOY, tmp_path / "random.py")
    script(tmp_path / "tools" / "wrapper", f'PATH="{os.environ["PATH"]}" exec "$@"')
    (tmp_path / "project").mkdir()
    for name in ("decimal", "random", "tvm_ffi"):  # modules of specs, in the working folder
        (tmp_path / "project" / f"{name}.py").write_text("raise SystemExit('shadowed')")
    program = f"""
import site, sys
for folder in {[str(ROOT), *(path for path in sys.path if path.endswith("-packages"))]}:
    site.addsitedir(folder)
import decimal, random, os
from fmhagen.cli import main
os.chdir("project")
sys.exit(main(["compile", "../random.py", "-o", "bundle"]))
"""
    environment = os.environ | {"PYTHONPATH": ":.", "PATH": "", "CC": "../tools/wrapper cc -O1"}
    command = [tmp_path / "bare/bin/python", "-c", program]
    (tmp_path / "start").mkdir()
    (tmp_path / "start" / "project").symlink_to(tmp_path / "project")
    done = subprocess.run(command, cwd=tmp_path / "start", env=environment, capture_output=True, text=True)
    assert (done.stderr, done.stdout.partition(":")[0]) == ("", "random (sm_90a)")


@pytest.mark.parametrize(
    ("setting", "command"),
    [
        ("mine", "'{0}/my tools/mine'"),
        ("{0}/my tools/mine", "'{0}/my tools/mine'"),
        ("~/'my tools'/mine -O2 '-DA=b c'", "'{0}/my tools/mine' -O2 '-DA=b c'"),
        (" ", "'{0}/my tools/cc'"),
        ("left-over-cc", "'{0}/my tools/cc'"),
    ],
)
def test_cc_is_a_name_a_path_or_a_command(setting, command, tmp_path, monkeypatch):
    for name in ("mine", "cc"):
        script(tmp_path / "my tools" / name, "")
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": str(tmp_path), "PATH": "my tools", "CC": setting.format(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    assert compiler.c_compiler() == command.format(tmp_path)


@pytest.mark.parametrize("setting", ["no-such-cc -O2", "'cc", "~nobody-at-all/cc", "/"])
def test_a_cc_that_is_no_program_is_named(setting, monkeypatch):
    monkeypatch.setenv("CC", setting)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(KernelError, match=f"CC is .*{setting}"):
        compiler.c_compiler()


def test_a_tool_that_cannot_start_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    with pytest.raises(KernelError, match=f"cannot run {tmp_path}/gone"):
        compiler.compile_script([TOY], "sm_90a", tmp_path)


@pytest.mark.parametrize(
    ("program", "stop"),
    [
        (COMPILE, signal.SIGTERM),
        (COMPILE, signal.SIGHUP),
        (COMPILE, signal.SIGINT),
        (MISS, signal.SIGTERM),
        (MISS, signal.SIGKILL),
        (TUNE, signal.SIGTERM),
    ],
    ids=["compile-term", "compile-hup", "compile-int", "load-term", "load-kill", "tune-term"],
)
def test_a_process_that_is_stopped_leaves_no_child_and_no_folder(program, stop, tmp_path):
    """The children hold a pipe open, so its end is theirs."""
    os.mkfifo(alive := tmp_path / "alive")
    (temporary := tmp_path / "tmp").mkdir()
    stuck = script(tmp_path / "stuck", 'exec 3> "$ALIVE"; mktemp; sleep 100 & echo >&3; wait')
    prelude = f"""
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL), signal.signal(signal.SIGINT, signal.default_int_handler)
TOY, PYTHON, sys.executable = {str(TOY)!r}, sys.executable, {str(stuck)!r}
"""
    settings = {"TMPDIR": temporary, "ALIVE": alive, "PYTHONPATH": ROOT, "FMHAGEN_CACHE_DIR": tmp_path / "cache"}
    command = [sys.executable, "-c", prelude + program]
    parent = subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings, stderr=subprocess.PIPE)
    with parent, os.fdopen(os.open(alive, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        assert select.select([pipe], [], [], WAIT)[0] and pipe.read(1) == b"\n" and any(temporary.iterdir())
        parent.send_signal(stop)
        assert select.select([pipe], [], [], WAIT)[0] and pipe.read(1) == b""
        assert parent.communicate(timeout=WAIT)[1] == b""
    assert parent.returncode == (130 if stop == signal.SIGINT else -stop)
    assert list(temporary.iterdir()) == []
