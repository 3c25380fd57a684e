"""The modules that the cache keeps, since rendering takes longer than all the rest of a load."""

import contextlib
import hashlib
from pathlib import Path

from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec.document import Document
from fmhagen.loading.sources import suffix_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.module import Module
from fmhagen.runtime.store.cache import private_root

# The first release named a module's file by one digest of this and the spec's text.
_FIRST_GENERATOR = "f2656ae7a0243aadaa6ad404956db18dc364dedacb97eb7af2a55ee7e5264a3f"


def today(name: str, document: Document, generator: str, direction: Direction = "forward") -> Module:
    """This version's module, which the cache keeps if it can."""
    key = f"{_stem(document, direction)}-{generator}"
    if module := _read(name, key):
        return module
    text = render(plan_document(document, direction))
    with contextlib.suppress(KernelError, OSError):  # a host that runs from a bundle may have nowhere to write
        _folder().mkdir(exist_ok=True)
        (_folder() / key).write_text(f"{_sha256(key + text)}\n{text}", encoding="utf-8")
    return Module.parse(name, text)


def by_other_versions(name: str, document: Document, generator: str, direction: Direction = "forward") -> list[Module]:
    """What they made of the same text, the latest first."""
    keys = []
    with contextlib.suppress(KernelError, OSError):
        files = sorted(_folder().glob(f"{_stem(document, direction)}-*"), key=lambda file: -file.stat().st_mtime)
        keys = [file.name for file in files if not file.name.endswith(generator)]
    if direction == "forward":
        keys.append(_sha256(_FIRST_GENERATOR + document.text))
    return [module for key in keys if (module := _read(name, key))]


def _stem(document: Document, direction: Direction) -> str:
    return _sha256(document.text) + suffix_of(direction)


def _read(name: str, key: str) -> Module | None:
    with contextlib.suppress(KernelError, OSError, UnicodeDecodeError):
        checksum, _, text = (_folder() / key).read_text(encoding="utf-8").partition("\n")
        if checksum == _sha256(key + text):
            return Module.parse(name, text)
    return None


def _folder() -> Path:
    return private_root() / "modules"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
