"""A bundle is a folder of compiled kernels with a manifest. Running from one takes neither the DSL nor a C compiler.

Writers hold a lock, and put a file in place before the manifest that names it. Each file appears by a rename. So
readers take no lock, and a writer that is killed leaves the bundle as it was.
"""

import contextlib
import hashlib
import os
import platform
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import pydantic

from fmhagen.runtime import format_1
from fmhagen.runtime.errors import KernelError, file_errors
from fmhagen.runtime.interface import Arch, Record
from fmhagen.runtime.module import Module, Origin, file_stem, first_fault
from fmhagen.runtime.store import compiler, settings
from fmhagen.runtime.store.jobs import on_every_core, workdir_for
from fmhagen.runtime.store.scratch import scratch
from fmhagen.runtime.store.target import Target

# Covers the manifest's fields, a module's INTERFACE and the way a library is called. Every later release must go on
# reading each format. Format 2 added declared arguments, and a checksum of each module's file.
FORMAT = 2
LEASE = 15  # seconds after which a lock is taken from a holder that has fallen silent on another host


class Toolchain(Record):
    dsl: str
    cuda: str = pydantic.Field(pattern=r"^\d+\.\d+$")
    machine: str

    @property
    def cuda_major(self) -> int:
        return int(self.cuda.partition(".")[0])

    def suits_driver(self) -> bool:
        """True also on a host with no driver, which compiles for others."""
        return not 0 < compiler.driver_major() < self.cuda_major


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
        with contextlib.suppress(OSError, KernelError):
            text = (content := (folder / self.file).read_bytes()).decode(errors="replace")
            if _sha256(content) == self.sha256 if self.sha256 else format_1.digest(text) == self.digest:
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
        entries = self.entries()
        if not entries and not self.manifest.is_file():
            raise KernelError(f"{self.folder} is not a bundle, as it has no manifest.json: {self._remedy(target)}")
        if target.key not in entries:
            raise KernelError(f"the bundle {self.folder} {_absence(target, entries)}: {self._remedy(target)}")
        if fault := self._fault(entries[target.key]):
            raise KernelError(f"{target} in the bundle {self.folder} {fault}: {self._remedy(target)}")
        return self.folder / entries[target.key].file

    def module_of(self, spec: str) -> Module | None:
        """The module that was compiled for the spec of this digest, if one was."""
        kept = self._read().specs.get(spec)
        if kept is None:
            return None
        if (module := kept.read(self.folder)) is None:
            raise KernelError(
                f"{kept.name} in the bundle {self.folder} is damaged, as {kept.file} is lost or does not match its "
                f"checksum: run `fmhagen compile SPEC -o {self.folder}`"
            )
        return replace(module, origin=Origin(spec, kept.generator))

    def ensure(self, target: Target, within: Path | None = None) -> Entry:
        """Compile the target into the bundle, unless the installed DSL has already done so."""
        entry = self.entries().get(target.key)
        if not entry or not self._is_current(entry):
            with workdir_for(target, within) as workdir:
                entry = self.add(target, compiler.compile_module(target.module, workdir, target.emulator))
        if target.module.origin:
            self._keep(target.module, target.module.origin)
        return entry

    def create(self) -> None:
        """Makes the folder, and fails if it is not ours to write to."""
        with self._changing():
            pass

    def compiling(self, targets: Iterable[Target]) -> contextlib.AbstractContextManager[list[Future[Entry]]]:
        """Runs `ensure` on every core, and gives a future for each target."""
        compiler.dsl_version()  # before the folder is made
        self.create()
        return on_every_core(self.ensure, targets)

    def add(self, target: Target, build: compiler.Build, supersede: bool = False) -> Entry:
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
        with self._changing() as manifest:
            if (replaced := manifest.kernels.get(target.key)) and self._is_current(replaced) and not supersede:
                return replaced  # another writer was quicker, and its library may be in use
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
        with self._changing() as manifest:
            if not (path := self.folder / kept.file).is_file() or path.read_bytes() != content:
                self._put(path, content)
            if manifest.specs.get(origin.spec) != kept:
                manifest.specs[origin.spec] = kept
                self._write(manifest)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[_Manifest]:
        self._read()  # a folder that is not ours is left as it is
        with file_errors(f"write to {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with lock(self.folder / ".writing"):
                yield self._read()

    def _write(self, manifest: _Manifest) -> None:
        self._put(self.manifest, manifest.model_copy(update={"format": FORMAT}).model_dump_json(indent=2).encode())

    def _read(self) -> _Manifest:
        afresh = "compile the kernels into a new folder"
        with file_errors(f"read {self.manifest}"):
            try:
                text = self.manifest.read_bytes()
            except FileNotFoundError:
                return _Manifest(format=FORMAT, kernels={}, specs={})
        try:
            if not 1 <= (found := _Versioned.model_validate_json(text).format) <= FORMAT:
                raise KernelError(f"{self.manifest} has format {found}, and this fmhagen reads 1 to {FORMAT}: {afresh}")
            return _Manifest.model_validate_json(text)
        except pydantic.ValidationError as error:
            raise KernelError(f"{self.manifest} is damaged ({first_fault(error)}): {afresh}") from None

    def _is_current(self, entry: Entry) -> bool:
        toolchain = entry.toolchain
        return toolchain.dsl == compiler.dsl_version() and toolchain.suits_driver() and not self._fault(entry)

    def _fault(self, entry: Entry) -> str | None:
        if entry.toolchain.machine != platform.machine():
            return f"was compiled for an {entry.toolchain.machine} host, and this one is {platform.machine()}"
        try:
            whole = _sha256((self.folder / entry.file).read_bytes()) == entry.sha256
        except OSError as error:
            return f"has lost its library {entry.file} ({error.strerror})"
        return None if whole else f"is damaged, as {entry.file} does not match its checksum"

    def _remedy(self, target: Target) -> str:
        return f"run `fmhagen compile SPEC -o {self.folder}{' --emulate' if target.emulator else ''}`"

    def _put(self, path: Path, content: bytes) -> None:
        with scratch(self.folder) as drafts:
            with (drafts / path.name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            (drafts / path.name).replace(path)


def bundle_in_use(folder: str | os.PathLike[str] | None) -> Bundle | None:
    folder = folder or settings.folder_in("FMHAGEN_BUNDLE")
    return Bundle(Path(folder)) if folder else None


def lock(path: Path) -> filelock.BaseFileLock:
    """Not flock, which on some network mounts fails or excludes nobody."""
    return filelock.SoftFileLease(path, lease_duration=LEASE)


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
