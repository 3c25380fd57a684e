"""Bundles and the cache. A stand-in for the compiler keeps these quick, and lets them stop a writer at any step."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fmhagen import KernelError
from fmhagen.loading.sources import module_of
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.cache import cached_library
from fmhagen.runtime.store.target import Target
from tests.support import ROOT
from tests.support.fakes import TOY
from tests.support.machine import pretend_compiler

TARGET = Target(module_of(TOY))

# Asks the cache for the toy kernel. It logs each compilation, and kills itself before its Nth sync or rename.
WRITER = """
import os, signal, sys, time
from pathlib import Path
from fmhagen.runtime import module
from fmhagen.runtime.store import cache, compiler, target

toy, log, steps_left = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])

def compile_module(module, workdir, emulator):
    with log.open("a") as file:
        file.write("compiled\\n")
    time.sleep(0.3)
    (workdir / "library").write_text(f"library of {os.getpid()}")
    return compiler.Build(workdir / "library", None, None, "13.0", 32, 0, 1.0, "")

def mortal(step):
    def call(*arguments):
        global steps_left
        if (steps_left := steps_left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*arguments)
    return call

compiler.compile_module, os.fsync, Path.replace = compile_module, mortal(os.fsync), mortal(Path.replace)
print(cache.cached_library(target.Target(module.Module.parse("toy", toy.read_text()))).read_text())
"""


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(tmp_path / "cache"))
    return pretend_compiler(monkeypatch)


@pytest.fixture
def bundle(tmp_path):
    bundle = Bundle(tmp_path / "bundle")
    bundle.ensure(TARGET)
    return bundle


def other(name, edit="\n"):
    return Target(Module.parse(name, TARGET.module.text + edit))


def writer(tmp_path, dies_at=0):
    command = [sys.executable, "-c", WRITER, TOY, tmp_path / "log", str(dies_at)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def edit_manifest(bundle, old, new):
    assert old in bundle.manifest.read_text()
    bundle.manifest.write_text(bundle.manifest.read_text().replace(old, new))


DAMAGE = {
    "does not match its checksum": lambda bundle: bundle.library(TARGET).write_text("truncated"),
    "has lost its library": lambda bundle: bundle.library(TARGET).unlink(),
    "is not a bundle": lambda bundle: bundle.manifest.unlink(),
    "is damaged .Invalid JSON": lambda bundle: bundle.manifest.write_bytes(b"\xff{"),
    r"is damaged .kernels\.\w+\.sha256": lambda bundle: edit_manifest(bundle, '"sha256": "', '"sha256": "../'),
    "has format 3, and this fmhagen reads 1": lambda bundle: edit_manifest(bundle, '"format": 2', '"format": 3'),
    "was compiled for an other": lambda bundle: edit_manifest(bundle, '"machine": "', '"machine": "other'),
}


def test_manifest_records_format_and_toolchain(bundle):
    manifest = json.loads(bundle.manifest.read_text())
    assert manifest["format"] == 2
    assert manifest["kernels"][TARGET.key]["toolchain"]["dsl"] == compiler.dsl_version()


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_bundle_is_refused(bundle, message):
    DAMAGE[message](bundle)
    with pytest.raises(KernelError, match=message):
        bundle.library(TARGET)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (other("unknown"), r"does not hold unknown \(sm_90a\): run `fmhagen compile"),
        (other("toy"), "has a stale toy"),
        (Target(TARGET.module, SimpleNamespace(name="emulator")), "holds toy only without emulation.*--emulate"),
    ],
)
def test_missing_kernel_is_explained(bundle, target, message):
    with pytest.raises(KernelError, match=message):
        bundle.library(target)


def test_unreadable_manifest_is_not_overwritten(bundle):
    bundle.manifest.write_text('{"name": "another program\'s"}')
    with pytest.raises(KernelError, match="new folder"):
        bundle.ensure(other("second"))
    assert "another program" in bundle.manifest.read_text()


def test_bundle_recompiles_only_what_is_damaged_or_from_another_dsl(bundle, compilations, monkeypatch):
    bundle.ensure(TARGET)
    assert len(compilations) == 1
    bundle.library(TARGET).write_text("truncated")
    bundle.ensure(TARGET)
    monkeypatch.setattr(compiler, "dsl_version", lambda: "4.9.9")
    assert bundle.library(TARGET).read_text().startswith("library 2")
    bundle.ensure(TARGET)
    assert [library.read_text()[:9] for library in bundle.folder.glob("*.so")] == ["library 3"]


def test_concurrent_writers_all_land_in_one_bundle(bundle):
    targets = [other(f"../My kernel {index}", f"# {index}\n") for index in range(12)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(bundle.ensure, targets))
    for target in [TARGET, *targets]:
        assert bundle.library(target).parent == bundle.folder
        assert bundle.library(target).read_text().endswith(target.module.digest)


def test_cache_compiles_once_for_each_dsl_version(compilations, monkeypatch):
    assert cached_library(TARGET) == cached_library(TARGET)
    monkeypatch.setattr(compiler, "dsl_version", lambda: "4.9.9")
    assert cached_library(TARGET).read_text().startswith("library 2")
    assert len(compilations) == 2


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_cache_entry_is_rebuilt(message):
    DAMAGE[message](Bundle(cached_library(TARGET).parent))
    assert cached_library(TARGET).read_text().startswith("library 2")


def test_processes_that_miss_together_compile_once(tmp_path):
    writers = [writer(tmp_path) for _ in range(4)]
    libraries = {process.communicate()[0] for process in writers}
    assert [process.returncode for process in writers] == [0] * 4
    assert len(libraries) == 1 and (tmp_path / "log").read_text() == "compiled\n"


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_cache_survives_a_writer_killed_at_any_step(step, tmp_path):
    with writer(tmp_path, dies_at=step) as process:
        assert process.wait() == -signal.SIGKILL
    assert cached_library(TARGET).read_text() == f"library 1 of {TARGET.module.digest}"


def test_cache_is_private(tmp_path, monkeypatch):
    cached_library(TARGET)
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0
    (tmp_path / "cache").chmod(0o777)
    with pytest.raises(KernelError, match="other users can write"):
        cached_library(TARGET)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(KernelError, match="belongs to another user"):
        cached_library(TARGET)


def test_cache_is_on_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv("FMHAGEN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cached_library(TARGET).is_relative_to(tmp_path / ".cache" / "fmhagen")


def test_cache_that_cannot_be_made(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(KernelError, match="set FMHAGEN_CACHE_DIR"):
        cached_library(TARGET)
