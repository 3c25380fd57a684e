"""The kernel of a spec that its user wrote."""

import functools
import os
from dataclasses import replace
from pathlib import Path

import torch

from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.codegen.spec.document import Document, parse_document, read_document
from fmhagen.loading import serving
from fmhagen.loading.sources import Source, module_of, path_of, target_of
from fmhagen.runtime import loader
from fmhagen.runtime.call.kernel import Kernel, meta_kernel
from fmhagen.runtime.call.traceable import traceable
from fmhagen.runtime.module import Module


def load(spec: Source, bundle: str | os.PathLike[str] | None = None, emulate: bool = False) -> Kernel:
    """A kernel, ready to call. `spec` is a path, the name of a shipped spec, or a generated module.

    With `bundle` (by default FMHAGEN_BUNDLE) the kernel comes from that folder and nothing is compiled. Otherwise it
    is compiled once, into the disk cache. `emulate` runs an sm_100a kernel on a Hopper GPU, slowly.
    """
    path = path_of(spec)
    with serving.PARSING:
        source = module_of(path) if path.suffix == ".py" else read_document(path)
    return _load(path.name, source, bundle, emulate)


def restore(name: str, text: str, bundle: str | None, emulate: bool) -> Kernel:
    """Pickled kernels call this, so its place and its parameters must never change."""
    with serving.PARSING:
        source = Module.parse(Path(name).stem, text) if name.endswith(".py") else parse_document(text, name)
    return _load(name, source, bundle, emulate)


def _load(name: str, source: Module | Document, bundle: str | os.PathLike[str] | None, emulate: bool) -> Kernel:
    with serving.PARSING:
        target = target_of(source if isinstance(source, Module) else serving.module_of(source, bundle), emulate)
    serving.record(name, source.text)
    if loader.named_arch() and not torch.cuda.is_available():
        kernel = meta_kernel(target.module.name, target.module.interface)
    else:
        kernel = loader.load_target(target, bundle, "" if isinstance(source, Module) else source.text)
    folder = str(Path(bundle).expanduser().absolute()) if bundle else None
    reload = functools.partial(restore, name, source.text, folder, emulate)
    return traceable(replace(kernel, spec_keys=SPEC_KEYS), target.key, reload)
