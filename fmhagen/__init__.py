"""Fused-attention kernels for Hopper and Blackwell GPUs, compiled from short YAML specs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhagen.api import load
    from fmhagen.codegen.errors import SpecError
    from fmhagen.runtime.errors import KernelError
    from fmhagen.runtime.partial import Partial, merge

__all__ = ["KernelError", "Partial", "SpecError", "load", "merge"]

# Importing torch takes seconds and `fmhagen build` must not pay them, so each name is imported at its first use.
_HOMES = {
    "KernelError": "fmhagen.runtime.errors",
    "Partial": "fmhagen.runtime.partial",
    "SpecError": "fmhagen.codegen.errors",
    "load": "fmhagen.api",
    "merge": "fmhagen.runtime.partial",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fmhagen' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
