"""The changes to a repository's kernels, as Markdown for a pull request."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fmhagen.codegen.emit import header
from fmhagen.workbench import records
from fmhagen.workbench.changes import Change
from fmhagen.workbench.hunks import Hunk, hunks, shared, unified
from fmhagen.workbench.markup import code, fenced, folded, table
from fmhagen.workbench.resources import resources


def markdown(root: Path, revision: str, remark: str, kernels: Sequence[Change], costs: str = "") -> str:
    parts = [f"## Kernels since {code(revision)}", remark]
    if not kernels:
        return "\n\n".join(filter(None, [*parts, "This repository has no specs and no generated modules."]))
    changed = [kernel for kernel in kernels if kernel.kind != "unchanged" or kernel.stale]
    parts += [_overview(root, changed) if changed else "No kernel has changed.", costs]

    edits = {each.path: hunks(each.old.module, each.new.module) for each in changed if each.has_new_code}
    groups = shared(edits)
    common = {hunk for group in groups.values() for hunk in group}
    forwards = {each.new.source: each.path for each in changed if each.new.module and not _follows_a_forward(each)}
    for kernel in changed:
        own = [hunk for hunk in edits.get(kernel.path, ()) if hunk not in common]
        if body := list(_section(kernel, forwards, own, len(own) < len(edits.get(kernel.path, ())))):
            parts += [f"### {code(kernel.path)}", *body]
    parts += ["### Shared by several modules"] * bool(groups)
    for paths, group in groups.items():
        parts.append(_code_changes(f"In {len(paths)} modules", group, ", ".join(code(path.stem) for path in paths)))
    if rest := [kernel for kernel in kernels if kernel not in changed]:
        parts.append(folded(f"Unchanged: {len(rest)}", _overview(root, rest)))
    return "\n\n".join(filter(None, parts))


def _follows_a_forward(kernel: Change) -> bool:
    return kernel.new.fork or header.direction_of(kernel.new.module) == "backward"


def _overview(root: Path, kernels: Sequence[Change]) -> str:
    rows = [(code(each.path), _state(each), _verified(root / each.path, each.new.module)) for each in kernels]
    return table(("Kernel", "Change", "`verify` of this exact module"), rows)


def _state(kernel: Change) -> str:
    kind = f"renamed from {code(kernel.renamed_from)}" if kernel.renamed_from else kernel.kind
    marks = {"fork": kernel.new.fork, "**stale**": kernel.stale, "**not built**": kernel.is_spec}
    return ", ".join([kind, *(mark for mark, applies in marks.items() if applies)])


def _verified(module: Path, text: str) -> str:
    found = {emulated: records.lookup(module, text, emulated) for emulated in (False, True)}
    outcomes = [
        f"{'passed' if record.passed else '**FAILED**'} {'emulated' if emulated else 'natively'} "
        f"on {code(record.gpu)}, DSL {code(record.dsl)}"
        for emulated, record in found.items()
        if record
    ]
    return "; ".join(outcomes) or "**not verified**" * bool(text)


def _section(kernel: Change, forwards: Mapping[Path | None, Path], own: Sequence[Hunk], shares: bool) -> Iterator[str]:
    """Nothing for a module that has only changed as others have."""
    old, new = kernel.old, kernel.new
    if kernel.is_spec:
        yield f"**Not built:** run {_build_command(kernel)}."
        yield _spec_changes(kernel)
    elif kernel.kind == "missing":
        yield f"**Stale:** its spec has `backward`, and it is not there. Run {_build_command(kernel)}."
    elif kernel.orphaned and not new.fork:
        yield f"**Stale:** its spec {code(new.source)} {kernel.orphaned}. Delete this module: `build` deletes nothing."
    elif new.module:
        if new.fork or kernel.stale:
            yield from _departure(kernel)
        if old.spec != new.spec and not new.fork:
            forward = forwards.get(new.source) if _follows_a_forward(kernel) else None
            yield f"The spec is that of {code(forward)}." if forward else _spec_changes(kernel)
        # The resources are read from the docstring, which an edit by hand leaves as it was.
        if kernel.as_built and (rows := list(_resource_rows(resources(old.module), resources(new.module)))):
            yield table(("Resource", "Before", "After"), rows)
        elif kernel.as_built and own:
            yield "The resources are the same."
        if own and own != _by_hand(kernel):
            yield _code_changes("Code", own, "It has shared changes too, below." * shares)


def _departure(kernel: Change) -> Iterator[str]:
    """How a module differs from what its spec builds."""
    source = code(kernel.new.source or "")
    if not kernel.new.fork:
        remedy = f"Run {_build_command(kernel)}" + "; to keep an edit, copy the module first" * bool(kernel.built)
        yield f"**Stale:** {source} {'builds other code' if kernel.built else 'is refused'}. {remedy}."
    elif not source:
        yield "A fork with no header, so its spec is unknown."
    elif not (kernel.built and kernel.new.spec):
        yield f"A fork of the module of {source}, which {kernel.orphaned or 'cannot be built'}."
    else:
        yield f"A fork of the module of {source}{', with the same code' * kernel.as_built}."
    if edits := _by_hand(kernel):
        yield _code_changes("Against what its spec builds", edits)


def _by_hand(kernel: Change) -> list[Hunk]:
    """A spec from outside the repository has no text here, and what it builds is not shown either."""
    shown = kernel.built and kernel.new.spec and (kernel.new.fork or kernel.stale)
    return hunks(kernel.built, kernel.new.module) if shown else []


def _build_command(kernel: Change) -> str:
    """From the repository's root."""
    spec = kernel.new.source or kernel.path
    elsewhere = not kernel.is_spec and kernel.path.parent != header.output_folder(spec.parent)
    return code(shlex.join(["fmhagen", "build", str(spec), *["-o", str(kernel.path.parent)] * elsewhere]))


def _spec_changes(kernel: Change) -> str:
    lines = unified(kernel.old.spec, kernel.new.spec, context=100)[1:]
    return fenced(lines) if lines else ""


def _resource_rows(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """What differs; of a new kernel, only the totals."""
    for name in {**after, **before}:
        if before.get(name) != after.get(name) and (before or name.startswith(("tile", "SMEM bytes", "TMEM columns"))):
            yield code(name), code(before.get(name, "")), code(after.get(name, ""))


def _code_changes(title: str, edits: Sequence[Hunk], note: str = "") -> str:
    touched = list(dict.fromkeys(place for hunk in edits for place in hunk.places))
    added, removed = (sum(line[0] == sign for hunk in edits for line in hunk.edits) for sign in "+-")
    places = ", ".join(touched[:8]) + (f" and {len(touched) - 8} more" if len(touched) > 8 else "")
    body = "\n\n".join(filter(None, [note, fenced([line for hunk in edits for line in hunk.lines])]))
    return folded(f"{title}: +{added} -{removed} lines, in {places}", body)
