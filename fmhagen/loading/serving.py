"""What keeps a server's start short: a record of the specs that it uses, and the modules that are already compiled."""

import contextlib
import itertools
import os
import tempfile
import threading
import warnings
from dataclasses import replace
from pathlib import Path

from fmhagen.codegen.spec.document import Document
from fmhagen.loading import rendered
from fmhagen.loading.sources import name_of, origin_of
from fmhagen.runtime.errors import file_errors
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import cache, settings
from fmhagen.runtime.store.bundle import bundle_in_use
from fmhagen.runtime.store.target import Target

# Making a module parses Python, which on CPython 3.11 can raise SystemError if two threads do it at once.
PARSING = threading.Lock()


def record(name: str, text: str) -> None:
    """Save a spec or a module in the folder that FMHAGEN_RECORD names, beside any other of the same name."""
    if not (folder := settings.folder_in("FMHAGEN_RECORD")):
        return
    with file_errors(f"record {name} in FMHAGEN_RECORD's folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(text.encode())
            _link_into(folder, draft)


def _link_into(folder: Path, draft: Path) -> None:
    """A link appears whole and replaces nothing, so processes can record into one folder with no lock."""
    others = (f"{draft.stem}_{number}{draft.suffix}" for number in itertools.count(2))
    for name in itertools.chain([draft.name], others):
        with contextlib.suppress(FileExistsError):
            (folder / name).hardlink_to(draft)
        if (folder / name).read_bytes() == draft.read_bytes():
            return


def module_of(
    document: Document, bundle: str | os.PathLike[str] | None = None, direction: Direction = "forward"
) -> Module:
    """The module whose kernel serves the spec: today's, unless all that may be used was compiled from another."""
    name, origin, source = name_of(document.path, direction), origin_of(document, direction), bundle_in_use(bundle)
    kept = source.module_of(origin.spec) if source and not document.problems else None
    if source and kept:
        if kept.origin != origin and kept.digest != rendered.today(name, document, origin.generator, direction).digest:
            _warn(f"{name} in the bundle {source.folder}", f"run `fmhagen compile SPEC -o {source.folder}`")
        return replace(kept, name=name)
    module = rendered.today(name, document, origin.generator, direction)
    if source or settings.may_compile():
        return module
    others = rendered.by_other_versions(name, document, origin.generator, direction)
    compiled = next((each for each in [module, *others] if others and cache.holds(Target(each))), module)
    if compiled.digest != module.digest:
        _warn(f"{name} in the cache", "load it once with FMHAGEN_NO_COMPILE unset")
    return compiled


def as_bundled(target: Target, bundle: str | os.PathLike[str] | None) -> Target:
    """The target with the emulator that its library in the bundle holds, which may be an earlier release's."""
    if not target.emulator or not (source := bundle_in_use(bundle)):
        return target
    from fmhagen.emulate.emulator import RELEASED, Emulator

    today, entries = Emulator.for_module(target.module.constants), source.entries()
    others = (Target(target.module, replace(today, version=version)) for version in RELEASED)
    return next((each for each in [target, *others] if each.key in entries), target)


def lacks(module: Module) -> bool:
    """Whether the module's kernel is not compiled, and may not be."""
    if source := bundle_in_use(None):
        return Target(module).key not in source.entries()
    return not settings.may_compile() and not cache.holds(Target(module))


def _warn(kernel: str, remedy: str) -> None:
    warnings.warn(f"{kernel} is the kernel of another version of fmhagen: {remedy} to get this version's", stacklevel=3)
