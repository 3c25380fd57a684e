"""The kernel that serves a call of `attention`. Each is loaded once, and each kind of call is checked once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fmhagen.api.derive import Options, Traits, document_of, explained, traits_of
from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.codegen.spec.document import Document
from fmhagen.loading import serving
from fmhagen.runtime import loader
from fmhagen.runtime.call import checks
from fmhagen.runtime.call.kernel import Kernel, meta_kernel
from fmhagen.runtime.call.memo import Memo
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.module import Module
from fmhagen.runtime.store import settings
from fmhagen.runtime.store.target import Target

Call = Callable[[Tensors, float | None], Any]  # takes the tensors and the scale
CALLS: Memo[Call] = Memo()
_KERNELS: dict[Traits, Kernel] = {}


def prepare(given: Tensors, options: Options, heads_first: bool = False) -> Call:
    """Check a call, and find its kernel."""
    traits = traits_of(given, options)
    kernel = _KERNELS.get(traits) or _load(traits, given)
    recipe = kernel.recipe(given, (options.return_lse, options.num_splits))
    return functools.partial(kernel.run, recipe.heads_first() if heads_first else recipe)


def forget_kernels() -> None:
    """The next call of each kind loads its kernel, as in a new process."""
    _KERNELS.clear()
    CALLS.clear()
    _derived.cache_clear()


def default_arch() -> str | None:
    """For tensors that are on no GPU."""
    return loader.named_arch() or (loader.arch_of(torch.device("cuda")) if torch.cuda.is_available() else None)


def _load(traits: Traits, given: Tensors) -> Kernel:
    on_meta = traits.device.type == "meta"
    document, module = _derived(traits, _arch_for_meta()) if on_meta else _derive(traits, loader.arch_of(traits.device))
    checks.check_tensors(module.interface, given, SPEC_KEYS)  # a wrong call is not worth a compilation
    serving.record(document.path, document.text)
    if on_meta:
        return replace(meta_kernel(module.name, module.interface), spec_keys=SPEC_KEYS)
    _KERNELS[traits] = replace(loader.load_target(Target(module), spec=document.text), spec_keys=SPEC_KEYS)
    return _KERNELS[traits]


def _arch_for_meta() -> str:
    """Shapes are the same on every architecture, so only a record needs to know which."""
    if not settings.folder_in("FMHAGEN_RECORD"):
        return loader.named_arch() or next(iter(ARCHITECTURES))
    if arch := default_arch():
        return arch
    raise KernelError(f"to record a call on meta tensors with no GPU, set FMHAGEN_ARCH to {' or '.join(ARCHITECTURES)}")


def _derive(traits: Traits, arch: str) -> tuple[Document, Module]:
    document = document_of(traits, arch)
    with serving.PARSING, explained(traits, arch):
        return document, serving.module_of(document)


_derived = functools.lru_cache(maxsize=64)(_derive)  # no call on meta is warm, and a model makes many alike
