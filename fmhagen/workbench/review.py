"""What changed in each kernel of a git repository since a revision, as Markdown."""

import contextlib
import difflib
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fmhagen.codegen.emit import build
from fmhagen.codegen.spec.document import decode_text
from fmhagen.codegen.spec.errors import SpecError, printable
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.module import digest_of
from fmhagen.workbench import records
from fmhagen.workbench.resources import resources

DIFF_LINES = 150  # for one module; a comment on a pull request has limited room


@dataclass(frozen=True)
class Version:
    """A kernel at one revision. The default is a kernel that is not there."""

    module: str = ""
    spec: str = ""


@dataclass(frozen=True)
class Change:
    path: Path  # of the module, from the repository's root
    old: Version
    new: Version
    stale: bool  # the module is not what its spec builds now, or its spec builds one and it is not there
    verified: str

    @property
    def kind(self) -> str:
        if not self.new.module:
            return "removed" if self.old.module else "missing"
        if not self.old.module:
            return "added"
        if digest_of(self.old.module) != digest_of(self.new.module):
            return "changed"
        return "same code" if self.old != self.new else "unchanged"


def changes(revision: str) -> list[Change]:
    """Of every module in the working tree or at `revision`."""
    root = Path(os.fsdecode(_git(Path(), "rev-parse", "--show-toplevel")).removesuffix("\n"))
    found = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if not (commit := found.decode().strip()):
        raise KernelError(f"this repository has no revision {printable(revision)}; in a shallow clone, fetch it first")
    old, new = _kernels(root, commit), _kernels(root, None)
    missing = {_backward_of(path) for path, now in new.items() if _needs_backward(root / path, now)} - set(new)
    return [
        Change(path, old.get(path, Version()), now, stale, _verified(root / path, now))
        for path in sorted({*old, *new, *missing})
        for now in [new.get(path, Version())]
        for stale in [path in missing or _is_stale(root / path, now)]
    ]


def markdown(revision: str, kernels: list[Change]) -> str:
    heading = f"## Kernels since {_code(revision)}"
    if not kernels:
        return f"{heading}\n\nThis repository has no generated modules: run `fmhagen build` first."
    changed = [kernel for kernel in kernels if kernel.kind != "unchanged" or kernel.stale]
    parts = [heading, _overview(changed) if changed else "No kernel has changed."]
    forwards = {_backward_of(kernel.path): kernel.path for kernel in changed if kernel.new.module}
    parts += [part for kernel in changed for part in _section(kernel, forwards.get(kernel.path))]
    if rest := [kernel for kernel in kernels if kernel not in changed]:
        parts.append(_folded(f"Unchanged: {len(rest)}", _overview(rest)))
    return "\n\n".join(parts)


def _git(folder: Path, *arguments: str) -> bytes:
    """Status 1 is git's way to say that it found nothing."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    except FileNotFoundError:
        raise KernelError("`fmhagen diff` needs git, and PATH has none") from None
    if done.returncode > 1:
        raise KernelError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _kernels(root: Path, commit: str | None) -> dict[Path, Version]:
    """Modules are known by their header, wherever they lie. With no commit, those of the working tree."""

    def read(path: Path) -> str:
        """A header is only text, and must not bring a file from elsewhere on this machine into a pull request."""
        try:
            if commit:
                return decode_text(_git(root, "cat-file", "blob", f"{commit}:{path}"))
            file = Path(os.path.realpath(root / path))
            return decode_text(file.read_bytes()) if file.is_relative_to(root) else ""
        except (KernelError, OSError):  # a spec that is gone
            return ""

    search = ["grep", "--no-color", "-lzF", "-e", build.MARK, commit or "--untracked", "--", "*.py"]
    names = os.fsdecode(_git(root, *search)).split("\0")[:-1]
    modules = {path: read(path) for name in names for path in [Path(name.removeprefix(f"{commit}:"))]}
    specs = {path: build.spec_of(path, text) for path, text in modules.items()}
    return {
        path: Version(modules[path], read(spec) if spec.suffix.lower() in build.SUFFIXES else "")
        for path, spec in specs.items()
        if spec
    }


def _is_stale(module: Path, version: Version) -> bool:
    if (spec := build.spec_of(module, version.module)) is None:
        return False
    if build.why_orphaned(spec, direction := build.direction_of(version.module)):
        return True
    try:
        return digest_of(build.module_text(spec, direction)) != digest_of(version.module)
    except SpecError:
        return True


def _backward_of(forward: Path) -> Path:
    return forward.with_stem(build.module_name(forward.stem, "backward"))


def _needs_backward(module: Path, version: Version) -> bool:
    """Whether this is a forward module whose spec asks for a backward one too."""
    spec = build.spec_of(module, version.module)
    with contextlib.suppress(SpecError):
        if spec and build.direction_of(version.module) == "forward":
            return any(program.direction == "backward" for program in build.programs_in(spec))
    return False


def _verified(module: Path, version: Version) -> str:
    found = {emulated: records.lookup(module, version.module, emulated) for emulated in (False, True)}
    outcomes = [
        f"{'passed' if record.passed else '**FAILED**'} {'emulated' if emulated else 'natively'} "
        f"on {_code(record.gpu)}, DSL {_code(record.dsl)}"
        for emulated, record in found.items()
        if record
    ]
    return "; ".join(outcomes) or "**not verified**" * bool(version.module)


def _overview(kernels: list[Change]) -> str:
    rows = [(_code(str(k.path)), k.kind + ", **stale**" * k.stale, k.verified) for k in kernels]
    return _table(("Kernel", "Change", "`verify` of this exact module"), rows)


def _section(kernel: Change, forward: Path | None) -> Iterator[str]:
    """`forward` is the module that a backward one would share its spec with, if that has a section too."""
    old, new = kernel.old, kernel.new
    if not (new.module or kernel.stale):
        return
    yield f"### {_code(str(kernel.path))}"
    if not new.module:
        yield "**Stale:** its spec has `backward`, and it is not there. Run `fmhagen build`."
        return
    if kernel.stale:
        yield "**Stale:** its spec is gone, is refused, or no longer builds this code. Run `fmhagen build`."
    if forward and build.direction_of(new.module) == "backward":
        yield f"The spec is that of {_code(str(forward))}."
    else:
        spec = _diff(old.spec, new.spec, context=100)[1:]
        yield _fenced(spec) if spec else "The spec is the same."
    before, after = resources(old.module), resources(new.module)
    if rows := list(_resource_rows(before, after)):
        yield _table(("Resource", "Before", "After"), rows)
    elif kernel.kind == "changed":
        yield "The resources are the same."
    if kernel.kind == "changed":
        yield _code_changes(old.module, new.module)


def _resource_rows(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """What differs; of a new kernel, only the totals."""
    for name in {**after, **before}:
        if before.get(name) != after.get(name) and (before or name.startswith(("tile", "SMEM bytes", "TMEM columns"))):
            yield _code(name), _code(before.get(name, "")), _code(after.get(name, ""))


def _code_changes(old: str, new: str) -> str:
    """The docstring is left out, as the resources have told its changes."""
    old, new = (text.split('"""', 2)[-1] for text in (old, new))
    lines = _diff(old, new, context=2)
    if not lines:
        return "Only the docstring has changed."
    before, after = _definitions(old), _definitions(new)
    touched = [name for name in {**after, **before} if before.get(name) != after.get(name)]
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    places = ", ".join(touched[:8]) + (f" and {len(touched) - 8} more" if len(touched) > 8 else "")
    return _folded(f"Code: +{added} -{removed} lines, in {places}", _fenced(lines))


def _definitions(code: str) -> dict[str, str]:
    """The text of each top-level function and class, by name. Two blank lines part them."""
    parts: dict[str, str] = {}
    for part in code.split("\n\n\n"):
        name = match[1] if (match := re.search(r"^(?:def|class) (\w+)", part, re.MULTILINE)) else "the constants"
        parts[name] = parts.get(name, "") + part
    return parts


def _diff(old: str, new: str, context: int) -> list[str]:
    return list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=context, lineterm=""))[2:]


def _fenced(lines: list[str]) -> str:
    more = [f"... and {len(lines) - DIFF_LINES} more lines"] if len(lines) > DIFF_LINES else []
    body = "\n".join(map(printable, [*lines[:DIFF_LINES], *more]))
    fence = _backticks(body) + "``"
    return f"{fence}diff\n{body}\n{fence}"


def _code(text: str) -> str:
    """A span that shows `text` as it is, whatever markup it holds."""
    ticks, pad = _backticks(text), " " * ("`" in text)
    return f"{ticks}{pad}{printable(text)}{pad}{ticks}" if text else ""


def _backticks(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _table(heading: tuple[str, str, str], rows: list[tuple[str, str, str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (heading, ("---",) * 3, *rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
