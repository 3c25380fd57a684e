"""From what a user names (a spec, a folder, a shipped name or a generated module) to what the runtime takes."""

import contextlib
import difflib
import functools
import hashlib
import inspect
import json
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import fmhagen.codegen
import fmhagen.specs
from fmhagen.codegen.emit.build import find_specs, module_text
from fmhagen.codegen.emit.header import module_path, source_of
from fmhagen.codegen.spec.document import Document
from fmhagen.codegen.spec.settings import FLAG, read_spec
from fmhagen.loading.forks import check_whole
from fmhagen.runtime.errors import KernelError, file_errors
from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.module import Module, Origin
from fmhagen.runtime.store.target import Target

Source = str | os.PathLike[str] | ModuleType


def shipped_specs() -> dict[str, Path]:
    return {spec.stem: spec for spec in find_specs([Path(fmhagen.specs.__file__).parent])}


def module_of(source: Source, direction: Direction = "forward", settings: Sequence[str] = ()) -> Module:
    """A generated module stands for itself, and for the backward module beside it."""
    path = path_of(source)
    if path.suffix == ".py":
        if settings:
            raise KernelError(f"{FLAG} changes a spec, and {path} is a module: edit it, or name its spec")
        module = _parse(path, _read(path))
        if direction in ("forward", module.interface.direction):
            return module
        if backward := backward_beside(path):
            return backward
        raise KernelError(f"{path} has no backward module beside it: add `backward: true` to its spec, and build it")
    module = Module.parse(name_of(path, direction), module_text(path, direction, settings=settings))
    return replace(module, origin=origin_of(read_spec(path, settings), direction), file=module_path(path, direction))


def modules_of(source: Source, settings: Sequence[str] = ()) -> list[Module]:
    """The forward module, and then the backward one if there is one."""
    path = path_of(source)
    first = module_of(path, settings=settings)
    if path.suffix == ".py":
        return [first, *filter(None, [backward_beside(path)])]
    return [first, module_of(path, "backward", settings)] if has_backward(read_spec(path, settings)) else [first]


def backward_beside(module: Path) -> Module | None:
    """Another's file may have that name, so only the faults of one that has our header are reported."""
    path, text = module.with_stem(name_of(module, "backward")), ""
    try:
        if path.is_file() and (found := _parse(path, text := _read(path))).interface.direction == "backward":
            return found
    except (OSError, KernelError):
        if source_of(text):
            raise
    return None


def _read(path: Path) -> str:
    with file_errors(f"read {path}"):
        return path.read_text(encoding="utf-8-sig", errors="replace")


def _parse(path: Path, text: str) -> Module:
    module = Module.parse(path.stem, text)
    check_whole(path, text)
    return replace(module, file=path)


def has_backward(document: Document) -> bool:
    return isinstance(document.values, dict) and document.values.get("backward") not in (None, False)


def has_bias_gradient(document: Document) -> bool:
    section = document.values.get("backward") if isinstance(document.values, dict) else None
    return isinstance(section, dict) and bool(section.get("bias"))


def name_of(path: str | Path, direction: Direction) -> str:
    return Path(path).stem + suffix_of(direction)


def suffix_of(direction: Direction) -> str:
    return "" if direction == "forward" else f"_{direction}"


def origin_of(document: Document, direction: Direction = "forward") -> Origin:
    """Bundles store the spec's digest, so the way that it is made must never change. Comments do not count."""
    values = json.dumps(document.values, default=str) + suffix_of(direction)
    return Origin(hashlib.sha256(values.encode()).hexdigest(), generator_digest())


@functools.cache
def generator_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(fmhagen.codegen.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".j2"):
            digest.update(f"{path.name}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def target_of(source: Source | Module, emulate: bool = False, direction: Direction = "forward") -> Target:
    """Emulation applies only where there is an emulator, so that one command can take specs of every architecture."""
    module = source if isinstance(source, Module) else module_of(source, direction)
    if emulate and ARCHITECTURES[module.interface.arch].emulated_on:
        from fmhagen.emulate import Emulator

        return Target(module, Emulator.for_module(module.constants))
    return Target(module)


def targets_of(arguments: Iterable[str], emulate: bool = False, settings: Sequence[str] = ()) -> list[Target]:
    """Each spec's forward target, and then any backward one. A module that is both named and implied comes once."""
    paths = paths_of(arguments)
    return [
        target_of(module, emulate)
        for path in paths
        for module in modules_of(path, settings)
        if module.name == path.stem or path.suffix != ".py" or path.with_stem(module.name) not in paths
    ]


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
