"""Stand-ins for a host's compiler, driver and disk."""

import contextlib
import ctypes
import resource
from types import SimpleNamespace
from unittest import mock

from fmhagen.runtime.store import compiler

_CDLL = ctypes.CDLL


def pretend_compiler(monkeypatch, cuda="13.0", lints=""):
    """Lists the names of the modules that it compiles. Each library holds its number and its module's digest."""
    done = []

    def compile_module(module, workdir, emulator):
        done.append(module.name)
        (workdir / "library").write_text(f"library {len(done)} of {module.digest}")
        return compiler.Build(workdir / "library", None, None, cuda, 32, 0, 1.0, lints)

    monkeypatch.setattr(compiler, "compile_module", compile_module)
    return done


def pretend_host(monkeypatch, major):
    """A driver for this CUDA, and a DSL that compiles for it."""
    driver = SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", major * 1000 + 80) or 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *mode: driver if name == "libcuda.so.1" else _CDLL(name, *mode))
    return pretend_compiler(monkeypatch, f"{major}.8")


@contextlib.contextmanager
def room_for(size):
    """A write past this many bytes fails as on a full disk, with an error that names no file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # an import would leave its bytecode cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
