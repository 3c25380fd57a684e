"""Where a module is to run: on its own architecture, or on Hopper through an emulator."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fmhagen.runtime.hardware import ARCHITECTURES
from fmhagen.runtime.module import Module


class Emulator(Protocol):
    """Runs an sm_100a kernel on an sm_90a GPU."""

    @property
    def name(self) -> str:
        """Changes whenever the emulator would build a different library."""

    def link_inputs(self, ptx: str, workdir: Path) -> list[str]:
        """The linker arguments that put the retargeted image in place of the real one."""

    def launch(self, library: Path, call: Callable[[], None]) -> None:
        """Make the launch `call`, wait for it, and raise an error if the kernel faulted or deadlocked."""


@dataclass(frozen=True)
class Target:
    module: Module
    emulator: Emulator | None = None

    @property
    def key(self) -> str:
        """What bundles and the cache know the kernel by. The module's text holds its architecture."""
        emulator = self.emulator.name if self.emulator else ""
        return hashlib.sha256(f"{self.module.digest} {emulator}".encode()).hexdigest()[:32]

    @property
    def capability(self) -> tuple[int, int]:
        """That of the GPUs that run it."""
        arch = self.module.interface.arch
        return ARCHITECTURES[(self.emulator and ARCHITECTURES[arch].emulated_on) or arch].capability

    def __str__(self) -> str:
        return f"{self.module.name} ({self.module.interface.arch}{', emulated on Hopper' if self.emulator else ''})"
