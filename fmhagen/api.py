"""The functions that use both the compiler and the runtime."""

import os

from fmhagen import serving
from fmhagen.codegen.document import read_document
from fmhagen.runtime import loader, ops
from fmhagen.runtime.kernel import Kernel
from fmhagen.sources import Source, path_of, target_of


def load(spec: Source, bundle: str | os.PathLike[str] | None = None, emulate: bool = False) -> Kernel:
    """A kernel, ready to call. `spec` is a path, the name of a shipped spec, or a generated module.

    With `bundle` (by default FMHAGEN_BUNDLE) the kernel comes from that folder and nothing is compiled. Otherwise it
    is compiled once, into the disk cache. `emulate` runs an sm_100a kernel on a Hopper GPU, slowly.
    """
    path = path_of(spec)
    document = None if path.suffix == ".py" else read_document(path)
    with serving.PARSING:
        target = target_of(serving.module_of(document, bundle) if document else path, emulate)
    serving.record(path.name, (document or target.module).text)
    return ops.traceable(loader.load_target(target, bundle, document.text if document else ""), target.key)


def register_transformers() -> None:
    """Let the models of Hugging Face Transformers take `attn_implementation="fmhagen"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from fmhagen.transformers_backend import attend
        from fmhagen.transformers_masks import describe_mask
    except ImportError as error:
        raise ImportError(f"this needs Transformers: pip install 'transformers>=5.17,<5.28' ({error})") from error
    AttentionInterface.register("fmhagen", attend)
    AttentionMaskInterface.register("fmhagen", describe_mask)
