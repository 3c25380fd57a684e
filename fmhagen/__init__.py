"""Fused-attention kernels for Hopper and Blackwell GPUs, compiled from short YAML specs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmhagen.api.functional import attention, spec_for
    from fmhagen.api.load import load
    from fmhagen.codegen.spec.errors import SpecError
    from fmhagen.integrations.aten import register_torch
    from fmhagen.integrations.sdpa import scaled_dot_product_attention
    from fmhagen.integrations.transformers import register_transformers
    from fmhagen.runtime.errors import KernelError
    from fmhagen.runtime.partial import Partial, merge

__all__ = [
    "KernelError",
    "Partial",
    "SpecError",
    "attention",
    "load",
    "merge",
    "register_torch",
    "register_transformers",
    "scaled_dot_product_attention",
    "spec_for",
]

# Importing torch takes seconds and `fmhagen build` must not pay them, so each name is imported at its first use.
_HOMES = {
    "KernelError": "fmhagen.runtime.errors",
    "Partial": "fmhagen.runtime.partial",
    "SpecError": "fmhagen.codegen.spec.errors",
    "attention": "fmhagen.api.functional",
    "load": "fmhagen.api.load",
    "merge": "fmhagen.runtime.partial",
    "register_torch": "fmhagen.integrations.aten",
    "register_transformers": "fmhagen.integrations.transformers",
    "scaled_dot_product_attention": "fmhagen.integrations.sdpa",
    "spec_for": "fmhagen.api.functional",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fmhagen' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
