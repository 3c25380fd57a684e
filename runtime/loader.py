"""From a target to a callable kernel: find the GPUs that can run it, then its library."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch

from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.hardware import ARCHITECTURES, architecture_with
from fmhagen.runtime.store import compiler, settings
from fmhagen.runtime.store.bundle import Bundle, bundle_in_use
from fmhagen.runtime.store.cache import cached_library
from fmhagen.runtime.store.target import Emulator, Target

_OLDEST_CUDA = (12, 8)  # a library calls torch's cudart, and with an older one a missing symbol ends the process
_SUPPORTED = f"fmhagen's kernels run on {' and on '.join(each.cards for each in ARCHITECTURES.values())}"


def load_target(
    target: Target, bundle: str | os.PathLike[str] | None = None, spec: str = ""
) -> Kernel | BackwardKernel:
    """Load from `bundle`, or else from FMHAGEN_BUNDLE, or else from the cache. An error there quotes `spec`."""
    sm_counts = suitable_gpus(target)
    source = bundle_in_use(bundle)
    try:
        library = _bundled_library(source, target) if source else cached_library(target, settings.may_compile())
    except KernelError as error:
        if not spec:
            raise
        raise KernelError(f"{error}\nIts spec is:\n{spec.rstrip()}") from None
    launch = open_library(library, "launch")
    if target.emulator:
        launch = functools.partial(_launch_emulated, target.emulator, library.resolve(), launch)
    kind = Kernel if target.module.interface.direction == "forward" else BackwardKernel
    return kind(target.module.name, target.module.interface, launch, sm_counts, target.emulator is not None)


def arch_of(device: torch.device) -> str:
    """The architecture to build for, where the caller has no spec to name one."""
    if device.type == "cuda" and (arch := architecture_with(torch.cuda.get_device_capability(device))):
        return arch
    place = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device
    raise ValueError(f"q is on {place}, and {_SUPPORTED}")


def named_arch() -> str | None:
    """The architecture that meta tensors stand for."""
    arch = os.environ.get("FMHAGEN_ARCH") or None
    if arch and arch not in ARCHITECTURES:
        raise KernelError(f"FMHAGEN_ARCH is {arch!r}, and must be {' or '.join(ARCHITECTURES)}")
    return arch


def open_library(library: Path, function: str = "kernel") -> Callable[..., None]:
    """A function of a library that the DSL exported. It runs on its tensors' GPU, on torch's current stream there."""
    import tvm_ffi

    try:
        if torch.version.cuda:
            # Torch has loaded its cudart already. This only makes its symbols visible to the library.
            ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}", ctypes.RTLD_GLOBAL)
        # A library that is unloaded leaves dangling pointers in any CUDA graph that captured its kernel.
        module = tvm_ffi.load_module(str(library.resolve()), keep_module_alive=True)
    except (OSError, RuntimeError) as error:
        raise KernelError(f"cannot load {library}: {error}") from None
    return cast(Callable[..., None], module[function])


def _bundled_library(bundle: Bundle, target: Target) -> Path:
    library = bundle.library(target)
    # With no driver to ask, the DSL compiles for the newest CUDA that it has.
    needed, present = bundle.entries()[target.key].toolchain.cuda_major, compiler.driver_major()
    if present < needed:
        raise KernelError(
            f"{target} in the bundle {bundle.folder} needs a driver for CUDA {needed}, and this one is for CUDA "
            f"{present}: update the driver, or compile on this machine"
        )
    return library


def _launch_emulated(emulator: Emulator, library: Path, launch: Callable[..., None], *arguments: object) -> None:
    with torch.cuda.device_of(arguments[1]):
        emulator.launch(library, lambda: launch(*arguments))


def suitable_gpus(target: Target) -> dict[torch.device, int]:
    """The SM count of each GPU that can run the target."""
    if not torch.cuda.is_available():
        cause = "torch finds none" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        remedy = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build"
        raise KernelError(
            f"running {target} needs a GPU, and {cause}: {remedy}. `fmhagen build` and `fmhagen compile` need no GPU"
        )
    if (cuda := torch.version.cuda) and tuple(map(int, cuda.split(".")[:2])) < _OLDEST_CUDA:
        raise KernelError(
            f"torch {torch.__version__} was built for CUDA {cuda}, and fmhagen's kernels need "
            f"{'.'.join(map(str, _OLDEST_CUDA))} or later: install a newer build of torch"
        )
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    suitable = {
        torch.device("cuda", index): gpu.multi_processor_count
        for index, gpu in enumerate(gpus)
        if (gpu.major, gpu.minor) == target.capability
    }
    if not suitable:
        major, minor = target.capability
        first = gpus[0]
        raise KernelError(
            f"{target} needs a GPU of compute capability {major}.{minor}, and this machine's {first.name} has "
            f"{first.major}.{first.minor}: {_other_way(target, architecture_with((first.major, first.minor)))}"
        )
    return suitable


def _other_way(target: Target, present: str | None) -> str:
    if present is None:
        return _SUPPORTED
    if target.emulator:
        return "it runs natively here, so leave emulation off"
    emulable = ARCHITECTURES[target.module.interface.arch].emulated_on == present
    emulation = ", or check this kernel slowly with emulate=True (--emulate)" if emulable else ""
    return f"use a spec with `arch: {present}`{emulation}"
