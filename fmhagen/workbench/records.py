"""What `verify` found, kept beside the modules as verified/NAME.native.json and verified/NAME.emulated.json.

Each outcome has a file of its own, so that records made on other machines or branches merge by copying.
"""

import os
import sysconfig
from pathlib import Path
from typing import Literal

import pydantic

from fmhagen.codegen.emit.build import write
from fmhagen.codegen.emit.header import module_path
from fmhagen.codegen.spec.errors import SpecError
from fmhagen.runtime.interface import Record
from fmhagen.runtime.module import digest_of
from fmhagen.runtime.store.bundle import bundle_in_use
from fmhagen.runtime.store.compiler import dsl_version, installed_dsl
from fmhagen.runtime.store.target import Target


class Verification(Record):
    format: Literal[1]
    module: str  # its identity: see `digest_of`
    dsl: str  # the version that compiled it
    gpu: str
    passed: bool


def record_path(module: Path, emulated: bool) -> Path:
    return module.parent / "verified" / f"{module.stem}.{'emulated' if emulated else 'native'}.json"


def keep(source: Path, target: Target, bundle: Path | None, gpu: str, passed: bool) -> str:
    """Records the outcome for the spec or module `source`, and returns a line that says where, or why not."""
    module = source if source.suffix == ".py" else module_path(source, target.module.interface.direction)
    if Path(os.path.realpath(module)).is_relative_to(Path(sysconfig.get_path("purelib")).resolve()):
        return "not recorded: the module belongs to an installed package"
    if not module.is_file() or digest_of(module.read_text("utf-8", "replace")) != target.module.digest:
        return f"not recorded: {module} is missing or stale; run `fmhagen build` first, with any --set given here"
    in_use = bundle_in_use(bundle)
    dsl = in_use.entries()[target.key].toolchain.dsl if in_use else dsl_version()
    record = Verification(format=1, module=target.module.digest, dsl=dsl, gpu=gpu, passed=passed)
    path = record_path(module, target.emulator is not None)
    try:
        write({path: record.model_dump_json(indent=2) + "\n"})
    except SpecError as error:
        return f"not recorded: {str(error).replace(': error:', ':')}"
    return f"recorded in {path}"


def lookup(module: Path, text: str, emulated: bool) -> Verification | None:
    """The record of exactly this code, unless another DSL than the installed one compiled it."""
    try:
        record = Verification.model_validate_json(record_path(module, emulated).read_bytes())
    except (OSError, pydantic.ValidationError):
        return None
    return record if record.module == digest_of(text) and installed_dsl() in (record.dsl, None) else None
