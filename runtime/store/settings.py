"""The environment variables that say where kernels come from. Each is read at every load."""

import os
from pathlib import Path

from fmhagen.runtime.errors import KernelError


def folder_in(variable: str) -> Path | None:
    return expanded(setting, variable) if (setting := os.environ.get(variable)) else None


def expanded(path: str, variable: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise KernelError(f"cannot find the home folder in {path}: set {variable} to a full path") from None


def may_compile() -> bool:
    return os.environ.get("FMHAGEN_NO_COMPILE", "") in ("", "0")
