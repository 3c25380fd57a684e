"""The kernel of a spec that its user wrote."""

import os
from dataclasses import replace

from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.codegen.spec.document import read_document
from fmhagen.loading import serving
from fmhagen.loading.sources import Source, path_of, target_of
from fmhagen.runtime import loader
from fmhagen.runtime.call import ops
from fmhagen.runtime.call.kernel import Kernel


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
    kernel = loader.load_target(target, bundle, document.text if document else "")
    return ops.traceable(replace(kernel, spec_keys=SPEC_KEYS), target.key)
