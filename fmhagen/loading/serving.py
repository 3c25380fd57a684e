"""What keeps a server's start short: a record of the specs that it uses, and modules that are rendered only once."""

import contextlib
import hashlib
import itertools
import os
import tempfile
import threading
import warnings
from dataclasses import replace
from pathlib import Path

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec.document import Document
from fmhagen.loading.sources import origin_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.module import Module, Origin
from fmhagen.runtime.store.bundle import bundle_in_use
from fmhagen.runtime.store.cache import private_root

# Making a module parses Python, which on CPython 3.11 can raise SystemError if two threads do it at once.
PARSING = threading.Lock()


def record(name: str, text: str) -> None:
    """Save a spec or a module in the folder that FMHAGEN_RECORD names, beside any other of the same name."""
    if not (setting := os.environ.get("FMHAGEN_RECORD")):
        return
    folder = Path(setting).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(text.encode())
            _link_into(folder, draft)
    except OSError as error:
        raise KernelError(f"cannot record {name} in FMHAGEN_RECORD's folder {folder}: {error.strerror}") from None


def _link_into(folder: Path, draft: Path) -> None:
    """A link appears whole and replaces nothing, so processes can record into one folder with no lock."""
    others = (f"{draft.stem}_{number}{draft.suffix}" for number in itertools.count(2))
    for name in itertools.chain([draft.name], others):
        with contextlib.suppress(FileExistsError):
            (folder / name).hardlink_to(draft)
        if (folder / name).read_bytes() == draft.read_bytes():
            return


def module_of(document: Document, bundle: str | os.PathLike[str] | None = None) -> Module:
    """The module whose kernel serves the spec: the one that the bundle in use was compiled from, or else today's."""
    name, origin, source = Path(document.path).stem, origin_of(document), bundle_in_use(bundle)
    kept = source.module_of(origin.spec) if source and not document.problems else None
    if source is None or kept is None:
        return _rendered(name, document, origin)
    if kept.origin != origin and kept.digest != _rendered(name, document, origin).digest:
        warnings.warn(
            f"{name} in the bundle {source.folder} is the kernel of another version of fmhagen: "
            f"run `fmhagen compile SPEC -o {source.folder}` to get this version's",
            stacklevel=2,
        )
    return replace(kept, name=name)


def _rendered(name: str, document: Document, origin: Origin) -> Module:
    """Rendering takes longer than all the rest of a load, so the cache keeps the text if it can."""
    key = _sha256(origin.generator + document.text)
    with contextlib.suppress(KernelError, OSError, UnicodeDecodeError):
        checksum, _, text = (private_root() / "modules" / key).read_text(encoding="utf-8").partition("\n")
        if checksum == _sha256(key + text):
            return Module.parse(name, text)
    text = render(plan_document(document))
    with contextlib.suppress(KernelError, OSError):  # a host that runs from a bundle may have nowhere to write
        folder = private_root() / "modules"
        folder.mkdir(exist_ok=True)
        (folder / key).write_text(f"{_sha256(key + text)}\n{text}", encoding="utf-8")
    return Module.parse(name, text)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
