"""The disk cache: a bundle of one kernel for each key, on a shelf for all else that decides what a library holds."""

import contextlib
import glob
import hashlib
import os
import platform
import stat
from collections.abc import Iterator
from pathlib import Path

from fmhagen.runtime.errors import KernelError, file_errors
from fmhagen.runtime.store import compiler, settings
from fmhagen.runtime.store.bundle import FORMAT, Bundle, lock
from fmhagen.runtime.store.target import Target

_ELSEWHERE = "set FMHAGEN_CACHE_DIR to a folder of your own"


def cached_library(target: Target, may_compile: bool = True) -> Path:
    """The target's library, compiled now if the cache has none that is whole."""
    bundle = cached_bundle(target)
    if library := _lookup(bundle, target):
        return library
    if not may_compile:
        if library := next(filter(None, (_lookup(each, target) for each in _of_any_version(target))), None):
            return library
        raise KernelError(
            f"the cache does not hold {target}, and FMHAGEN_NO_COMPILE forbids compiling it: "
            "load it once with that unset, or compile a bundle"
        )
    with file_errors(f"write to the cache {private_root()}", f"make room there, or {_ELSEWHERE}"):
        bundle.folder.mkdir(parents=True, exist_ok=True)
        with lock(bundle.folder / ".compiling"):  # the ranks of a job all miss at once: one compiles, the rest wait
            if library := _lookup(bundle, target):
                return library
            try:
                bundle.entries()
            except KernelError:
                bundle.manifest.unlink(missing_ok=True)
            bundle.ensure(target)
            return bundle.library(target)


def cached_bundle(target: Target) -> Bundle:
    """Where this version of fmhagen keeps the target for this host. The DSL picks its CUDA by the driver."""
    sources = (Path(compiler.__file__).with_name(name) for name in ("compiler.py", "trace.py", "entry.c"))
    recipe = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return Bundle(private_root() / f"v{FORMAT}-{_toolchain()}-cuda{compiler.driver_major()}-{recipe}" / target.key)


def holds(target: Target) -> bool:
    """Whether loading it needs no compilation."""
    with contextlib.suppress(KernelError):
        return bool(cached_library(target, may_compile=False))
    return False


def _of_any_version(target: Target) -> Iterator[Bundle]:
    """Where other versions of fmhagen left the target for a host like this one. The first named no driver."""
    root, toolchain = private_root(), _toolchain()
    shelves = root.glob(f"v*-{glob.escape(toolchain)}-cuda{compiler.driver_major()}-*")
    for bundle in (Bundle(shelf / target.key) for shelf in [*sorted(shelves), root / f"v1-{toolchain}"]):
        with contextlib.suppress(KernelError, KeyError):
            if bundle.entries()[target.key].toolchain.suits_driver():
                yield bundle


def _toolchain() -> str:
    return f"dsl-{compiler.dsl_version()}-{platform.machine()}"


def _lookup(bundle: Bundle, target: Target) -> Path | None:
    try:
        return bundle.library(target)
    except KernelError:
        return None


def private_root() -> Path:
    """The cache holds code that we load, so nobody else may be able to write to it."""
    root = settings.folder_in("FMHAGEN_CACHE_DIR") or (
        (settings.folder_in("XDG_CACHE_HOME") or settings.expanded("~/.cache", "FMHAGEN_CACHE_DIR")) / "fmhagen"
    )
    with file_errors(f"make the cache {root}", _ELSEWHERE):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
    if status.st_uid != os.geteuid():
        raise KernelError(f"the cache {root} belongs to another user: {_ELSEWHERE}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise KernelError(f"other users can write to the cache {root}: run `chmod 700` on it, or {_ELSEWHERE}")
    return root
