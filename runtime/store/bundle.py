"""A bundle is a folder of compiled kernels with a manifest. Running from one takes neither the DSL nor a C compiler.

Writers hold a lock, and put a file in place before the manifest that names it. Each file appears by a rename. So
readers take no lock, and a writer that is killed leaves the bundle as it was.
"""

import contextlib
import hashlib
import os
import platform
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import pydantic

from fmhagen.runtime import format_1
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Arch, Record
from fmhagen.runtime.module import Module, Origin, file_stem, first_fault
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.target import Target

# Covers the manifest's fields, a module's INTERFACE and the way a library is called. Every later release must go on
# reading each format. Format 2 added declared arguments, and a checksum of each module's file.
FORMAT = 2


class Toolchain(Record):
    dsl: str
    cuda: str = pydantic.Field(pattern=r"^\d+\.\d+$")
    machine: str


class Entry(Record):
    name: str
    arch: Arch
    emulator: str | None
    sha256: str = pydantic.Field(pattern="^[0-9a-f]{64}$")
    toolchain: Toolchain
    registers: int
    spill_bytes: int
    seconds: float
    lints: str

    @property
    def file(self) -> str:
        # Named by content: the dynamic loader would answer for a reused path with the library that it already has.
        return f"{file_stem(self.name)}-{self.sha256[:12]}.so"


class _Kept(Record):
    """The module that a spec gave. With it, finding the spec's kernel takes no rendering, nor the same generator."""

    name: str
    digest: str = pydantic.Field(pattern="^[0-9a-f]{64}$")
    generator: str
    sha256: str | None = pydantic.Field(None, pattern="^[0-9a-f]{64}$")  # of its file; format 1 had none

    @property
    def file(self) -> str:
        return f"{file_stem(self.name)}-{(self.sha256 or self.digest)[:12]}.py"

    def read(self, folder: Path) -> Module | None:
        """None unless the file is whole."""
        with contextlib.suppress(FileNotFoundError, KernelError):
            text = (folder / self.file).read_text(encoding="utf-8", errors="replace")
            if _sha256(text.encode()) == self.sha256 if self.sha256 else format_1.digest(text) == self.digest:
                return Module.parse(self.name, text)
        return None


class _Versioned(pydantic.BaseModel):
    format: int


class _Manifest(Record):
    format: int
    kernels: dict[str, Entry]
    specs: dict[str, _Kept]  # by the spec's digest


@dataclass(frozen=True)
class Bundle:
    folder: Path

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"

    def library(self, target: Target) -> Path:
        """The target's library, checked against the manifest."""
        if not self.manifest.is_file():
            raise KernelError(f"{self.folder} is not a bundle, as it has no manifest.json: {self._remedy(target)}")
        entries = self.entries()
        if target.key not in entries:
            raise KernelError(f"the bundle {self.folder} {_absence(target, entries)}: {self._remedy(target)}")
        if fault := self._fault(entries[target.key]):
            raise KernelError(f"{target} in the bundle {self.folder} {fault}: {self._remedy(target)}")
        return self.folder / entries[target.key].file

    def module_of(self, spec: str) -> Module | None:
        """The module that was compiled for the spec of this digest, if one was."""
        kept = self._read().specs.get(spec) if self.manifest.is_file() else None
        if kept is None:
            return None
        if (module := kept.read(self.folder)) is None:
            raise KernelError(
                f"{kept.name} in the bundle {self.folder} is damaged, as {kept.file} is lost or does not match its "
                f"checksum: run `fmhagen compile SPEC -o {self.folder}`"
            )
        return replace(module, origin=Origin(spec, kept.generator))

    def ensure(self, target: Target) -> Entry:
        """Compile the target into the bundle, unless the installed DSL has already done so."""
        entry = self.entries().get(target.key)
        if not entry or entry.toolchain.dsl != compiler.dsl_version() or self._fault(entry):
            with tempfile.TemporaryDirectory(prefix="fmhagen-") as workdir:
                entry = self.add(target, compiler.compile_module(target.module, Path(workdir), target.emulator))
        if target.module.origin:
            self._keep(target.module, target.module.origin)
        return entry

    @contextlib.contextmanager
    def compiling(self, targets: Iterable[Target]) -> Iterator[list[Future[Entry]]]:
        """Runs `ensure` on every core, and gives a future for each target."""
        compiler.dsl_version()  # these two would fail for every target alike
        self.entries()
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # each thread waits on a child process
        try:
            yield [pool.submit(self.ensure, target) for target in targets]
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not start the next kernel

    def add(self, target: Target, build: compiler.Build) -> Entry:
        library = build.library.read_bytes()
        entry = Entry(
            name=target.module.name,
            arch=target.module.interface.arch,
            emulator=target.emulator.name if target.emulator else None,
            sha256=_sha256(library),
            toolchain=Toolchain(dsl=compiler.dsl_version(), cuda=build.cuda, machine=platform.machine()),
            registers=build.registers,
            spill_bytes=build.spill_bytes,
            seconds=round(build.seconds, 1),
            lints=build.lints,
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / ".lock"):
            manifest = self._read()
            replaced = manifest.kernels.get(target.key)
            manifest.kernels[target.key] = entry
            self._put(self.folder / entry.file, library)
            self._write(manifest)
            if replaced and all(replaced.file != other.file for other in manifest.kernels.values()):
                (self.folder / replaced.file).unlink(missing_ok=True)
        return entry

    def entries(self) -> dict[str, Entry]:
        """The kernels by key. A folder with no manifest has none."""
        return self._read().kernels

    def _keep(self, module: Module, origin: Origin) -> None:
        content = module.text.encode()
        kept = _Kept(name=module.name, digest=module.digest, generator=origin.generator, sha256=_sha256(content))
        with filelock.FileLock(self.folder / ".lock"):
            manifest = self._read()
            if not (path := self.folder / kept.file).is_file() or path.read_bytes() != content:
                self._put(path, content)
            if manifest.specs.get(origin.spec) != kept:
                manifest.specs[origin.spec] = kept
                self._write(manifest)

    def _write(self, manifest: _Manifest) -> None:
        self._put(self.manifest, manifest.model_copy(update={"format": FORMAT}).model_dump_json(indent=2).encode())

    def _read(self) -> _Manifest:
        afresh = "compile the kernels into a new folder"
        try:
            text = self.manifest.read_bytes()
            if not 1 <= (found := _Versioned.model_validate_json(text).format) <= FORMAT:
                raise KernelError(f"{self.manifest} has format {found}, and this fmhagen reads 1 to {FORMAT}: {afresh}")
            return _Manifest.model_validate_json(text)
        except FileNotFoundError:
            return _Manifest(format=FORMAT, kernels={}, specs={})
        except pydantic.ValidationError as error:
            raise KernelError(f"{self.manifest} is damaged ({first_fault(error)}): {afresh}") from None

    def _fault(self, entry: Entry) -> str | None:
        library = self.folder / entry.file
        if entry.toolchain.machine != platform.machine():
            return f"was compiled for an {entry.toolchain.machine} host, and this one is {platform.machine()}"
        if not library.is_file():
            return f"has lost its library {entry.file}"
        if _sha256(library.read_bytes()) != entry.sha256:
            return f"is damaged, as {entry.file} does not match its checksum"
        return None

    def _remedy(self, target: Target) -> str:
        return f"run `fmhagen compile SPEC -o {self.folder}{' --emulate' if target.emulator else ''}`"

    def _put(self, path: Path, content: bytes) -> None:
        # One fixed name is enough under the lock, and the next writer reclaims what a killed one left.
        incoming = self.folder / ".incoming"
        with incoming.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        incoming.replace(path)


def bundle_in_use(folder: str | os.PathLike[str] | None) -> Bundle | None:
    folder = folder or os.environ.get("FMHAGEN_BUNDLE")
    return Bundle(Path(folder)) if folder else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _absence(target: Target, entries: dict[str, Entry]) -> str:
    """Why a bundle has nothing under the target's key."""
    archs = {entry.arch for entry in entries.values()}
    if archs and target.module.interface.arch not in archs:
        return f"was compiled for {' and '.join(archs)}, and does not hold {target}"
    namesakes = [entry for entry in entries.values() if entry.name == target.module.name]
    if not namesakes:
        return f"does not hold {target}"
    if any(bool(entry.emulator) == bool(target.emulator) for entry in namesakes):
        return f"has a stale {target}, compiled from another version of the spec or of fmhagen"
    return f"holds {target.module.name} only {'without' if target.emulator else 'with'} emulation"
