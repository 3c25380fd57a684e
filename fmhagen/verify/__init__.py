"""Try a kernel against a float64 reference, on the inputs that break attention kernels."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fmhagen.emulate import Schedule, under
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Interface
from fmhagen.verify.cases import cases_for, cases_of
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.gradient_trial import GradientTrial

# Between them these take every path through the barriers: tile after tile, rescaling, and tiles with no keys.
PROTOCOL_CASES = ("many_tiles", "growing_maximum", "visible_keys")


@dataclass(frozen=True)
class Outcome:
    case: str
    misses: tuple[str, ...]
    checks: int
    worst_error: float  # relative L2
    seconds: float


class Run(NamedTuple):
    case: str
    schedule: Schedule | None = None

    def __str__(self) -> str:
        return f"{self.case}, {self.schedule.name}" if self.schedule else self.case


def verify(
    kernel: Kernel | BackwardKernel,
    names: Collection[str] | None = None,
    schedules: Sequence[Schedule] = (),
    forward: Kernel | None = None,
) -> Iterator[Outcome]:
    """Run the named cases, by default all, leaving out those that do not apply to the kernel.

    An emulated kernel then repeats them, by default only PROTOCOL_CASES, under each of the further `schedules`. A
    backward module is given the results of `forward`, or else of the reference.
    """
    for run in runs_of(kernel.interface, names, schedules):
        yield run_case(kernel, *run, forward)


def runs_of(interface: Interface, names: Collection[str] | None, schedules: Sequence[Schedule]) -> list[Run]:
    chosen = [name for name in cases_for(interface) if names is None or name in names]
    repeated = [name for name in PROTOCOL_CASES if name in chosen] if names is None else chosen
    return [*map(Run, chosen), *(Run(name, schedule) for schedule in schedules for name in repeated)]


def run_case(
    kernel: Kernel | BackwardKernel, name: str, schedule: Schedule | None = None, forward: Kernel | None = None
) -> Outcome:
    start = time.monotonic()
    trial = ForwardTrial(kernel) if isinstance(kernel, Kernel) else GradientTrial(kernel, forward)
    run = cases_of(kernel.interface)[name].run
    try:
        with under(schedule) if schedule else contextlib.nullcontext():
            run(trial)
    except Exception as error:
        cause = f"{type(error).__name__} after {trial.checks} checks: {error}".strip()
        if not _still_works(trial.device):
            raise KernelError(
                f"{kernel.name} faulted in case {name}, so no more can run in this process. {cause}"
            ) from None
        trial.misses.append(cause)
    trial.close()
    return Outcome(
        str(Run(name, schedule)), tuple(trial.misses), trial.checks, trial.worst_error, time.monotonic() - start
    )


def gpu_of(kernel: Kernel | BackwardKernel) -> str:
    device = next(iter(kernel.sm_counts))
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _still_works(device: torch.device) -> bool:
    """After a kernel faults, every later CUDA call in the process fails."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
