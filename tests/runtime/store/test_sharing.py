"""One cache or bundle for many hosts: with locks that do not work, other drivers and other versions of fmhagen."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fmhagen import KernelError
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.cache import cached_library
from tests.runtime.store.test_bundle import TARGET, other
from tests.support import ROOT
from tests.support.fakes import TOY
from tests.support.machine import pretend_compiler, pretend_host

# Eight processes on a mount whose flock excludes nobody, and whose writes are slow.
EIGHT = """
import fcntl, multiprocessing, os, sys, time
from pathlib import Path
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import bundle, cache, compiler, target

def compile_module(module, workdir, emulator):
    (workdir / "library").write_text(f"{module.name} by {os.getpid()}")
    return compiler.Build(workdir / "library", None, None, "13.0", 32, 0, 1.0, "")

def rank(number):
    toy = Path(sys.argv[1]).read_text()
    together.wait()
    library = cache.cached_library(target.Target(Module.parse("toy", toy)))
    together.wait()
    os.write(1, library.read_bytes() + b"\\n")
    bundle.Bundle(Path(sys.argv[2])).ensure(target.Target(Module.parse(f"toy{number}", f"{toy}N = {number}")))

compiler.compile_module, fcntl.flock, os.fsync = compile_module, lambda *_: None, lambda _: time.sleep(0.02)
context = multiprocessing.get_context("fork")
together = context.Barrier(8, timeout=60)
sys.excepthook = lambda *_: together.abort()
ranks = [context.Process(target=rank, args=(number,)) for number in range(8)]
for each in ranks:
    each.start()
for each in ranks:
    each.join()
"""


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(tmp_path / "cache"))
    return pretend_compiler(monkeypatch)


def test_eight_processes_need_no_flock(tmp_path):
    command = [sys.executable, "-c", EIGHT, TOY, tmp_path / "bundle"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stderr == ""
    assert done.stdout.splitlines() == [cached_library(TARGET).read_text()] * 8
    names = sorted(entry.name for entry in Bundle(tmp_path / "bundle").entries().values())
    assert names == [f"toy{number}" for number in range(8)]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_that_refuses_flock(code, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert cached_library(TARGET).read_text().startswith("library 1")
    assert Bundle(tmp_path / "bundle").ensure(TARGET).name == "toy"


def test_a_slower_writer_leaves_the_library_that_is_in_use(tmp_path):
    bundle = Bundle(tmp_path / "bundle")
    first = bundle.ensure(TARGET)
    assert bundle.add(TARGET, compiler.compile_module(TARGET.module, tmp_path, None)) == first
    assert bundle.library(TARGET).read_text().startswith("library 1")


def cuda_of(library):
    return Bundle(library.parent).entries()[TARGET.key].toolchain.cuda


def test_hosts_of_each_cuda_get_their_own_libraries(monkeypatch):
    for major, compiles in [(13, 1), (12, 1), (13, 0), (12, 0)]:
        done = pretend_host(monkeypatch, major)
        assert (cuda_of(cached_library(TARGET)), len(done)) == (f"{major}.8", compiles)


def test_a_host_that_may_not_compile_takes_no_library_of_another_cuda(monkeypatch):
    pretend_host(monkeypatch, 13)
    cached_library(TARGET)
    pretend_host(monkeypatch, 12)
    with pytest.raises(KernelError, match="does not hold toy"):
        cached_library(TARGET, may_compile=False)


def test_compiling_on_a_host_replaces_what_its_driver_cannot_run(tmp_path, monkeypatch):
    for major, cuda in [(13, "13.8"), (12, "12.8"), (13, "12.8")]:
        pretend_host(monkeypatch, major)
        assert Bundle(tmp_path / "bundle").ensure(other("toy")).toolchain.cuda == cuda


@pytest.mark.parametrize("name", ["entry.c", "trace.py", "compiler.py"])
def test_a_library_is_compiled_again_when_what_makes_it_changes(name, tmp_path, monkeypatch):
    old = cached_library(TARGET)
    upgraded = shutil.copytree(Path(compiler.__file__).parent, tmp_path / "store")
    monkeypatch.setattr(compiler, "__file__", str(upgraded / "compiler.py"))
    assert cached_library(TARGET) == old
    (upgraded / name).write_text("changed")
    assert cached_library(TARGET, may_compile=False) == old
    assert cached_library(TARGET).read_text().startswith("library 2")
