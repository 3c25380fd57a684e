"""Compiles a kernel for someone who will read or profile its machine code."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fmhagen.codegen.emit.build import write
from fmhagen.runtime.errors import KernelError, file_errors
from fmhagen.runtime.module import Module, file_stem
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.jobs import workdir_for
from fmhagen.runtime.store.target import Target
from fmhagen.workbench import sass


@dataclass(frozen=True)
class Inspection:
    """At least one of `bundle` and `keep` is given."""

    bundle: Bundle | None
    keep: Path | None
    lineinfo: bool

    def prepare(self, targets: Sequence[Target]) -> None:
        """Fails now where every compilation would."""
        if self.bundle:
            self.bundle.create()
        if self.keep:
            stems: dict[str, Target] = {}
            for target in targets:
                if stems.setdefault(stem := file_stem(target.module.name), target).key != target.key:
                    raise KernelError(f"two kernels would both be kept as {stem}: compile them into two folders")
            with file_errors(f"write to {self.keep}"):
                self.keep.mkdir(parents=True, exist_ok=True)

    def compile(self, target: Target, within: Path) -> compiler.Build:
        """Always anew, since a bundle holds no PTX, and does not record whether a library has line numbers."""
        lines_of = self._readable(target.module) if self.lineinfo else None
        with workdir_for(target, within) as workdir:
            build = compiler.compile_module(target.module, workdir, target.emulator, lines_of)
            if self.bundle:
                self.bundle.add(target, build, supersede=self.lineinfo)
                self.bundle.ensure(target)
            if self.keep:
                _keep(build, self.keep / file_stem(target.module.name))
        return build

    def _readable(self, module: Module) -> Path:
        """A lasting file with the module's very lines: its own, or a copy that is named by its content."""
        text = module.text.encode()
        if module.file and module.file.is_file() and module.file.read_bytes() == text:
            return module.file.resolve()
        folder = self.keep or (self.bundle.folder if self.bundle else Path())
        copy = folder / f"{file_stem(module.name)}-{hashlib.sha256(text).hexdigest()[:12]}.py"
        write({copy: module.text})
        return copy.resolve()


def _keep(build: compiler.Build, stem: Path) -> None:
    with file_errors(f"write to {stem.parent}"):
        stem.with_suffix(".sass").unlink(missing_ok=True)  # it must never be that of an earlier cubin
        for file in (build.ptx, build.cubin):
            stem.with_suffix(file.suffix).write_bytes(file.read_bytes())
        if sass.disassembler():
            stem.with_suffix(".sass").write_text(sass.disassemble(build.cubin), encoding="utf-8")
