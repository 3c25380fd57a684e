"""What became of each kernel of a git repository between a commit and the working tree."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fmhagen.codegen.emit import build, header
from fmhagen.codegen.spec.document import parse_document
from fmhagen.codegen.spec.errors import SpecError
from fmhagen.runtime.module import digest_of
from fmhagen.workbench.repository import Tree

_BUNDLED = re.compile(r".*-[0-9a-f]{12}")  # the name of a module's copy in a bundle


@dataclass(frozen=True)
class Version:
    """A kernel in one tree. The default is a kernel that is not there."""

    module: str = ""
    spec: str = ""
    source: Path | None = None  # of the spec
    fork: bool = False


@dataclass(frozen=True)
class Change:
    path: Path  # of the module, or of a spec that has none
    old: Version
    new: Version
    built: str = ""  # what its spec builds now, if it builds
    orphaned: str | None = None  # why its spec builds no such module now
    renamed_from: Path | None = None

    @property
    def kind(self) -> str:
        if self.renamed_from:
            return "renamed"
        if self.is_spec:
            return "new spec" if not self.old.spec else "changed spec" if self.old != self.new else "unchanged"
        if not self.new.module:
            return "missing" if self.new.source else "removed"
        if not self.old.module:
            return "added"
        if self.has_new_code:
            return "changed"
        return "same code" if self.old != self.new else "unchanged"

    @property
    def has_new_code(self) -> bool:
        old, new = self.old.module, self.new.module
        return bool(old and new) and digest_of(old) != digest_of(new)

    @property
    def is_spec(self) -> bool:
        return self.path.suffix != ".py"

    @property
    def as_built(self) -> bool:
        """Whether the module is what its spec builds now."""
        return bool(self.built) and digest_of(self.built) == digest_of(self.new.module)

    @property
    def stale(self) -> bool:
        return bool(self.new.source) and not (self.is_spec or self.new.fork or self.as_built)


def changes(base: Tree, working: Tree) -> list[Change]:
    old, new = _modules(base), _modules(working)
    found = {path: Change(path, version, Version()) for path, version in old.items()}
    for path, version in new.items():
        found[path] = _with_build(working.root, Change(path, old.get(path, Version()), version))
        if (backward := _backward_of(working.root, path, version)) and backward not in new:
            found[backward] = Change(backward, old.get(backward, Version()), replace(version, module=""))
    for path, text in _unbuilt_specs(working, new):
        found[path] = Change(path, Version(spec=base.read(path), source=path), Version(spec=text, source=path))
    return _with_renames([found[path] for path in sorted(found)], working)


def _modules(tree: Tree) -> dict[Path, Version]:
    """They are known by their header, wherever they lie, and a fork that has lost its header by its INTERFACE."""
    found = {}
    for path in tree.search(rf"^{header.MARK}|^INTERFACE = \{{", [".py"]):
        text = tree.read(path)
        if (header.source_of(text) or "\nclass FmhaKernel" in text) and not _BUNDLED.fullmatch(path.stem):
            fork = header.is_fork(tree.root / path, text)
            found[path] = Version(text, *_spec(tree, path, text, fork), fork)
    return found


def _spec(tree: Tree, module: Path, text: str, fork: bool) -> tuple[str, Path | None]:
    """A fork may lie at any depth, so its spec is looked for from each folder above it."""
    if not (source := header.source_of(text)):
        return "", None
    folders = [module.parent / "..", *(module.parents if fork else ())]
    places = [Path(os.path.normpath(folder / source)) for folder in folders]
    texts = ((tree.read(place), place) for place in places if place.suffix.lower() in build.SUFFIXES)
    return next((each for each in texts if each[0]), ("", Path(source) if fork else places[0]))


def _with_build(root: Path, change: Change) -> Change:
    if not (source := change.new.source):
        return change
    direction = header.direction_of(change.new.module)
    if why := build.why_orphaned(root / source, direction):
        return replace(change, orphaned=why)
    with contextlib.suppress(SpecError):
        return replace(change, built=build.module_text(root / source, direction))
    return change


def _backward_of(root: Path, module: Path, version: Version) -> Path | None:
    """Of a forward module whose spec asks for a backward one too."""
    with contextlib.suppress(SpecError):
        if version.source and not version.fork and header.direction_of(version.module) == "forward":
            for _ in build.programs_in(root / version.source)[1:]:
                return module.with_stem(header.module_name(module.stem, "backward"))
    return None


def _unbuilt_specs(tree: Tree, modules: Mapping[Path, Version]) -> Iterator[tuple[Path, str]]:
    built = {os.path.realpath(tree.root / each.source) for each in modules.values() if each.source and not each.fork}
    for path in tree.search("head_dim|arch", build.SUFFIXES):
        if os.path.realpath(tree.root / path) not in built and _is_spec(text := tree.read(path)):
            yield path, text


def _is_spec(text: str) -> bool:
    """Other programs' YAML has an `arch` too, but not one of ours. A spec that is not even YAML is judged by eye."""
    try:
        values = parse_document(text, "").values
    except SpecError:
        return bool(re.search(r"(?im)^arch: *sm_?\d", text))
    return isinstance(values, dict) and str(values.get("arch")).lower().startswith("sm")


def _with_renames(found: list[Change], working: Tree) -> list[Change]:
    """A spec that is gone is paired with a new one of the same text or code. Specs are too alike for a looser rule."""
    left = [each for each in found if each.old.module and each.old.source and not working.read(each.old.source)]
    result = {each.path: each for each in found}
    for change in found:
        if change.kind not in ("added", "new spec") or change.new.fork:
            continue
        if earlier := next((each for each in left if not each.old.fork and _is_renamed(each.old, change)), None):
            left.remove(earlier)
            name = earlier.old.source if change.is_spec else earlier.path
            result[change.path] = replace(change, old=earlier.old, renamed_from=name)
            if earlier.kind == "removed" and not change.is_spec:
                del result[earlier.path]
    return list(result.values())


def _is_renamed(old: Version, change: Change) -> bool:
    if change.is_spec:
        return old.spec == change.new.spec
    same_direction = header.direction_of(old.module) == header.direction_of(change.new.module)
    return same_direction and (old.spec == change.new.spec or digest_of(old.module) == digest_of(change.new.module))
