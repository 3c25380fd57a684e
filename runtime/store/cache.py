"""The disk cache: a bundle of one kernel for each key, under a folder for each version of the DSL."""

import os
import platform
import stat
from pathlib import Path

import filelock

from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import FORMAT, Bundle
from fmhagen.runtime.store.target import Target


def cached_library(target: Target, may_compile: bool = True) -> Path:
    """The target's library, compiled now if the cache has none that is whole."""
    shelf = f"v{FORMAT}-dsl-{compiler.dsl_version()}-{platform.machine()}"
    bundle = Bundle(private_root() / shelf / target.key)
    if library := _lookup(bundle, target):
        return library
    if not may_compile:
        raise KernelError(f"the cache does not hold {target}, and FMHAGEN_NO_COMPILE forbids compiling it")
    bundle.folder.mkdir(parents=True, exist_ok=True)
    # The ranks of a job all miss at once: one compiles and the rest wait. The lock dies with its holder.
    with filelock.FileLock(bundle.folder / ".compiling"):
        if library := _lookup(bundle, target):
            return library
        bundle.manifest.unlink(missing_ok=True)
        bundle.ensure(target)
        return bundle.library(target)


def _lookup(bundle: Bundle, target: Target) -> Path | None:
    try:
        return bundle.library(target)
    except KernelError:
        return None


def private_root() -> Path:
    """The cache holds code that we load, so nobody else may be able to write to it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fmhagen"
    root = Path(os.environ.get("FMHAGEN_CACHE_DIR") or default).expanduser()
    elsewhere = "set FMHAGEN_CACHE_DIR to a folder of your own"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise KernelError(f"cannot make the cache {root} ({error.strerror}): {elsewhere}") from None
    status = root.stat()
    if status.st_uid != os.geteuid():
        raise KernelError(f"the cache {root} belongs to another user: {elsewhere}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise KernelError(f"other users can write to the cache {root}: run `chmod 700` on it, or {elsewhere}")
    return root
