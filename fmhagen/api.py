"""The functions that use both the compiler and the runtime."""

import os

from fmhagen.runtime.kernel import Kernel
from fmhagen.runtime.loader import load_target
from fmhagen.sources import Source, target_of


def load(spec: Source, bundle: str | os.PathLike[str] | None = None, emulate: bool = False) -> Kernel:
    """A kernel, ready to call. `spec` is a path, the name of a shipped spec, or a generated module.

    With `bundle` (by default FMHAGEN_BUNDLE) the kernel comes from that folder and nothing is compiled. Otherwise it
    is compiled once, into the disk cache. `emulate` runs an sm_100a kernel on a Hopper GPU, slowly.
    """
    return load_target(target_of(spec, emulate), bundle)
