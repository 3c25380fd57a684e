"""What the compiler makes of both sides of each change."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.module import Module, digest_of
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.jobs import on_every_core, workdir_for
from fmhagen.runtime.store.target import Target
from fmhagen.workbench import sass
from fmhagen.workbench.changes import Change
from fmhagen.workbench.markup import code, table

HEADING = ("Kernel", "Registers", "Bytes of spills", "SASS instructions a score")
_FAILED = ("**does not compile**", "-", "-")

Figures = Sequence[str]


def compare(kernels: Sequence[Change]) -> tuple[str, bool]:
    """A table of the kernels whose code changed, and whether today's side of each compiled."""
    if not sass.disassembler():
        print(f"fmhagen: note: {sass.MISSING}", file=sys.stderr)
    sides = {each.path: texts for each in kernels if (texts := _sides(each))}
    figures = _compile({text: path.stem for path, texts in sides.items() for text in texts})
    rows = [
        [code(path), *(" → ".join(dict.fromkeys(cells)) for cells in zip(*map(figures.get, texts), strict=True))]
        for path, texts in sides.items()
    ]
    compiled = all(figures[texts[-1]] != _FAILED for texts in sides.values())
    return table(HEADING, rows) if rows else "No kernel's code has changed.", compiled


def _sides(change: Change) -> list[str]:
    """A new fork is held against what its spec builds."""
    before, after = change.old.module or change.built * change.new.fork, change.new.module
    return list(filter(None, [before, after])) if after and digest_of(before) != digest_of(after) else []


def _compile(names: dict[str, str]) -> dict[str, Figures]:
    """By each module's text."""
    figures: dict[str, Figures] = dict.fromkeys(names, _FAILED)
    targets = []
    for text, name in names.items():
        try:
            targets.append(Target(Module.parse(name, text)))
        except KernelError as error:
            print(f"fmhagen: error: {error}", file=sys.stderr)
    with on_every_core(_figures, targets) as jobs:
        return figures | {target.module.text: _result(job) for target, job in zip(targets, jobs, strict=True)}


def _result(job: Future[Figures]) -> Figures:
    try:
        return job.result()
    except KernelError as error:
        print(f"fmhagen: error: {error}", file=sys.stderr)
        return _FAILED


def _figures(target: Target, within: Path) -> Figures:
    with workdir_for(target, within) as workdir:
        build = compiler.compile_module(target.module, workdir)
        listing = sass.disassemble(build.cubin) if sass.disassembler() else ""
    loop = sass.score_loop(listing, target.module.interface.direction)
    return str(build.registers), str(build.spill_bytes), f"{loop.per_score:.2f}" if loop else "-"
