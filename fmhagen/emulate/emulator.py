"""The emulator as the runtime sees it: extra inputs when a library is linked, and a wrapper around each launch."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from fmhagen.emulate import schedule
from fmhagen.emulate.faults import fault_in
from fmhagen.emulate.names import Names, names_in
from fmhagen.emulate.retarget import EXTRA_THREADS, retarget
from fmhagen.emulate.toolchain import DEVICE_CODE, assemble

if TYPE_CHECKING:
    import torch

_WORKSPACE_BYTES = 64 << 20  # the state of about 140 CTAs, more than a Hopper GPU runs at once
_SETTING_WORDS, _FAULT_WORDS = 4, 5 + 32  # the two parts of Report in device/state.cuh
RELEASED = ("566002222c99",)  # versions whose libraries this code must go on launching, with the same Report
_one_launch_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Emulator:
    names: Names = field(default_factory=Names, compare=False)
    lenient: bool = False  # for other projects' kernels, which leave out waits and fences that the ISA asks for
    version: str = ""  # one of RELEASED, for a library that it built

    @classmethod
    def for_module(cls, constants: Mapping[str, int]) -> "Emulator":
        """One whose messages name the warps and barriers of the generated module with these constants."""
        return cls(names_in(constants))

    @property
    def name(self) -> str:
        return f"emulated-{self.version or _sources_digest()}"

    def link_inputs(self, ptx: str, workdir: Path) -> list[str]:
        """Arguments for `cc -shared`, run in `workdir`, that swap in the retargeted kernel."""
        kernel = retarget(ptx)
        (workdir / "emulated.cubin").write_bytes(assemble(kernel))
        return [
            str(DEVICE_CODE / "launch.c"),
            '-DIMAGE_FILE="emulated.cubin"',
            f'-DKERNEL_NAME="{kernel.name}"',
            f"-DKERNEL_PARAMETERS={kernel.parameters}",
            f"-DEXTRA_THREADS={EXTRA_THREADS}",
            "-Wl,--wrap=cudaLibraryLoadData,--wrap=cudaLibraryGetKernel,--wrap=cudaLaunchKernelExC,-Bsymbolic",
        ]

    def launch(self, library: Path, call: Callable[[], None]) -> None:
        """Make the call under the current schedule, wait for it, and raise its fault if it had one."""
        import torch

        with _one_launch_at_a_time:
            workspace = _workspace(torch.cuda.current_device())
            _open(library).fmhagen_emulator_attach(ctypes.c_void_p(workspace.data_ptr()))
            if torch.cuda.is_current_stream_capturing():
                call()  # a graph cannot wait for the host, so its replays keep the last schedule and raise nothing
                return
            chosen = schedule.current.get()
            held = sum(1 << warp for warp in set(chosen.held_warps))
            report = [_WORKSPACE_BYTES, held, int(chosen.late_mma), int(self.lenient), *[0] * _FAULT_WORDS]
            workspace[: len(report)].copy_(torch.tensor(report, dtype=torch.int32))
            call()
            words = workspace[_SETTING_WORDS : len(report)].tolist()
        if fault := fault_in(words, chosen.name, self.names):
            raise fault


@cache
def _workspace(device: int) -> "torch.Tensor":
    import torch

    with torch.inference_mode(False):  # it is written in place long after the first call
        return torch.zeros(_WORKSPACE_BYTES // 4, dtype=torch.int32, device=f"cuda:{device}")


@cache
def _open(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library.resolve()))


@cache
def _sources_digest() -> str:
    """Covers what goes into a library, the report's layout included."""
    here = Path(__file__).parent
    sources = [*sorted(DEVICE_CODE.iterdir()), *(here / f"{stem}.py" for stem in ("faults", "lowering", "retarget"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
