"""From what a user names (a spec, a folder, a shipped name or a generated module) to what the runtime takes."""

import contextlib
import difflib
import functools
import hashlib
import inspect
import json
import os
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import fmhagen.codegen
import fmhagen.specs
from fmhagen.codegen.emit.build import find_specs, module_text
from fmhagen.codegen.spec.document import Document, read_document
from fmhagen.runtime.errors import KernelError, file_errors
from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.module import Module, Origin
from fmhagen.runtime.store.target import Target

Source = str | os.PathLike[str] | ModuleType


def shipped_specs() -> dict[str, Path]:
    return {spec.stem: spec for spec in find_specs([Path(fmhagen.specs.__file__).parent])}


def module_of(source: Source) -> Module:
    path = path_of(source)
    if path.suffix == ".py":
        with file_errors(f"read {path}"):
            return Module.parse(path.stem, path.read_text(encoding="utf-8", errors="replace"))
    return replace(Module.parse(path.stem, module_text(path)), origin=origin_of(read_document(path)))


def origin_of(document: Document) -> Origin:
    """Bundles store the spec's digest, so the way that it is made must never change. Comments do not count."""
    values = json.dumps(document.values, default=str)
    return Origin(hashlib.sha256(values.encode()).hexdigest(), generator_digest())


@functools.cache
def generator_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(fmhagen.codegen.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".j2"):
            digest.update(f"{path.name}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def target_of(source: Source | Module, emulate: bool = False) -> Target:
    """Emulation applies only where there is an emulator, so that one command can take specs of every architecture."""
    module = source if isinstance(source, Module) else module_of(source)
    if emulate and ARCHITECTURES[module.interface.arch].emulated_on:
        from fmhagen.emulate import Emulator

        return Target(module, Emulator.for_module(module.constants))
    return Target(module)


def targets_of(arguments: Iterable[str], emulate: bool = False) -> list[Target]:
    return [target_of(path, emulate) for path in paths_of(arguments)]


def paths_of(arguments: Iterable[str]) -> list[Path]:
    """The specs and modules of a command line, where a folder stands for its specs."""
    return list(dict.fromkeys(path_of(path) for argument in map(Path, arguments) for path in _expand(argument)))


def _expand(path: Path) -> list[Path]:
    with file_errors(f"read {path}"):
        return find_specs([path]) if path.is_dir() else [path]


def path_of(source: Source) -> Path:
    if isinstance(source, ModuleType):
        return Path(inspect.getfile(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"spec must be a path, a shipped name or a generated module, not {type(source).__name__}")
    path = Path(source)
    with file_errors(f"read {path}"), contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if stat.S_ISREG(path.stat().st_mode):
            return path
    if path.suffix or len(path.parts) > 1:
        raise KernelError(f"there is no file {path}")
    shipped = shipped_specs()
    if str(path) in shipped:
        return shipped[str(path)]
    if path.is_dir():
        raise KernelError(f"{path} is a folder: name one spec in it")
    close = difflib.get_close_matches(path.stem, shipped, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the shipped specs are {', '.join(shipped)}"
    raise KernelError(f"{path} is neither a file nor the name of a shipped spec; {hint}")
