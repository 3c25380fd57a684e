"""The kernel of a spec that its user wrote."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.codegen.spec.document import Document, parse_document, read_document
from fmhagen.loading import serving
from fmhagen.loading.sources import (
    Source,
    backward_beside,
    has_backward,
    has_bias_gradient,
    module_of,
    name_of,
    origin_of,
    path_of,
    target_of,
)
from fmhagen.runtime import loader
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel, meta_kernel
from fmhagen.runtime.call.traceable import traceable
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.module import Module
from fmhagen.runtime.store.target import Target


def load(spec: Source, bundle: str | os.PathLike[str] | None = None, emulate: bool = False) -> Kernel:
    """A kernel, ready to call. `spec` is a path, the name of a shipped spec, or a generated module.

    With `bundle` (by default FMHAGEN_BUNDLE) the kernel comes from that folder and nothing is compiled. Otherwise it
    is compiled once, into the disk cache. `emulate` runs an sm_100a kernel on a Hopper GPU, slowly.
    It is differentiable if its spec has `backward`, which is loaded in the same way once a gradient is asked for.
    """
    path = path_of(spec)
    with serving.PARSING:
        source = module_of(path) if path.suffix == ".py" else read_document(path)
        backward = backward_beside(path) if path.suffix == ".py" else None
    return _load(path.name, source, bundle, emulate, backward)


def restore(name: str, text: str, bundle: str | None, emulate: bool) -> Kernel:
    """Pickled kernels call this, so its place and its parameters must never change."""
    with serving.PARSING:
        source = Module.parse(Path(name).stem, text) if name.endswith(".py") else parse_document(text, name)
    return _load(name, source, bundle, emulate)


def restore_pair(name: str, text: str, bundle: str | None, emulate: bool, backward: str) -> Kernel:
    """Likewise, for a generated module that had its backward beside it."""
    with serving.PARSING:
        first, second = Module.parse(Path(name).stem, text), Module.parse(name_of(name, "backward"), backward)
    return _load(name, first, bundle, emulate, second)


def _load(
    name: str,
    source: Module | Document,
    bundle: str | os.PathLike[str] | None,
    emulate: bool,
    beside: Module | None = None,
) -> Kernel:
    with serving.PARSING:
        target = target_of(source if isinstance(source, Module) else serving.module_of(source, bundle), emulate)
    target = serving.as_bundled(target, bundle)
    if target.module.interface.direction != "forward":
        raise KernelError(f"{name} is a backward module: load the forward one beside it, which is differentiable")
    serving.record(name, source.text)
    if loader.named_arch() and not torch.cuda.is_available():
        kernel = meta_kernel(target.module.name, target.module.interface)
    else:
        kernel = cast(Kernel, loader.load_target(target, bundle, "" if isinstance(source, Module) else source.text))
    kernel = replace(kernel, spec_keys=SPEC_KEYS)

    folder = str(Path(bundle).expanduser().absolute()) if bundle else None
    reload = functools.partial(restore, name, source.text, folder, emulate)
    if beside:
        serving.record(f"{beside.name}.py", beside.text)
        reload = functools.partial(restore_pair, name, source.text, folder, emulate, beside.text)
        backward, identity = functools.partial(_backward_module, target.module, beside, folder), beside.digest
        bias = "d_attn_mask" in beside.interface.arguments
    elif isinstance(source, Document) and has_backward(source):
        backward, identity = functools.partial(_backward_of_spec, source, folder), origin_of(source).spec
        bias = has_bias_gradient(source)
    else:
        return traceable(kernel, target.key, reload)
    return traceable(kernel, f"{target.key}-{identity[:32]}", reload, backward, bias)


def _backward_of_spec(document: Document, bundle: str | None) -> BackwardKernel:
    with serving.PARSING:
        module = serving.module_of(document, bundle, "backward")
    return cast(BackwardKernel, loader.load_target(Target(module), bundle, document.text))


def _backward_module(forward: Module, backward: Module, bundle: str | None) -> BackwardKernel:
    if not backward.interface.is_backward_of(forward.interface):
        raise KernelError(f"{backward.name} was built from another spec than {forward.name}: build them again")
    return cast(BackwardKernel, loader.load_target(Target(backward), bundle))
