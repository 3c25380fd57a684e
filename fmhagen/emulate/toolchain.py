"""Compile the emulator's device code and assemble it with a kernel, using NVIDIA's wheels and no CUDA toolkit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from fmhagen.emulate.faults import rule_enum
from fmhagen.emulate.retarget import Retargeted
from fmhagen.runtime.errors import KernelError

DEVICE_CODE = Path(__file__).with_name("device")


def assemble(kernel: Retargeted) -> bytes:
    """The sm_90a cubin of a retargeted kernel."""
    ptx = (_emulator_ptx(kernel.paired) + kernel.ptx).encode() + b"\0"
    options = ["-arch=sm_90a", f"-maxrregcount={kernel.registers}", "-no-cache"]
    with _wheel("nvidia-nvjitlink"):
        from cuda.bindings import nvjitlink

        linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "emulated")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise KernelError(f"the kernel uses what neither Hopper nor the emulator has:\n{_text(log)}") from None
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


@cache
def _emulator_ptx(paired: bool) -> str:
    source = f'{rule_enum()}#define PAIRED {paired:d}\n#include "emulator.cu"\n'.encode()
    options = [b"-arch=compute_90a", b"-rdc=true", b"-std=c++17", b"-default-device", b"-I" + bytes(DEVICE_CODE)]
    with _wheel("nvidia-cuda-nvrtc"):
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source, b"emulator", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelError(f"NVRTC failed on the emulator's device code:\n{_text(log)}")
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return _text(ptx)


@contextmanager
def _wheel(package: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:  # the bindings open their library at the first call
        raise KernelError(f"compiling for the emulator needs {package}: run `pip install '{package}==13.*'`") from error


def _text(buffer: bytearray) -> str:
    return buffer.rstrip(b"\0").decode(errors="replace")
