"""Fused-attention kernels for Hopper and Blackwell GPUs, compiled from short YAML specs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhagen.api import load, register_transformers
    from fmhagen.codegen.errors import SpecError
    from fmhagen.functional import attention, spec_for
    from fmhagen.runtime.errors import KernelError
    from fmhagen.runtime.partial import Partial, merge
    from fmhagen.sdpa import scaled_dot_product_attention

__all__ = [
    "KernelError",
    "Partial",
    "SpecError",
    "attention",
    "load",
    "merge",
    "register_transformers",
    "scaled_dot_product_attention",
    "spec_for",
]

# Importing torch takes seconds and `fmhagen build` must not pay them, so each name is imported at its first use.
_HOMES = {
    "KernelError": "fmhagen.runtime.errors",
    "Partial": "fmhagen.runtime.partial",
    "SpecError": "fmhagen.codegen.errors",
    "attention": "fmhagen.functional",
    "load": "fmhagen.api",
    "merge": "fmhagen.runtime.partial",
    "register_transformers": "fmhagen.api",
    "scaled_dot_product_attention": "fmhagen.sdpa",
    "spec_for": "fmhagen.functional",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fmhagen' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
