"""Try a kernel against a float64 reference, on the inputs that break attention kernels."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fmhagen.emulate import Schedule, under
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.verify.cases import CASES, cases_for
from fmhagen.verify.trial import Trial

# Between them these take every path through the barriers: tile after tile, rescaling, and tiles with no keys.
PROTOCOL_CASES = ("many_tiles", "growing_maximum", "visible_keys")


@dataclass(frozen=True)
class Outcome:
    case: str
    misses: tuple[str, ...]
    checks: int
    worst_error: float  # relative L2
    seconds: float


def verify(
    kernel: Kernel, names: Collection[str] | None = None, schedules: Sequence[Schedule] = ()
) -> Iterator[Outcome]:
    """Run the named cases, by default all, leaving out those that do not apply to the kernel.

    An emulated kernel then repeats them, by default only PROTOCOL_CASES, under each of the further `schedules`.
    """
    chosen = [name for name in cases_for(kernel.interface) if names is None or name in names]
    for name in chosen:
        yield run_case(kernel, name)
    for schedule in schedules:
        for name in PROTOCOL_CASES if names is None else chosen:
            with under(schedule):
                outcome = run_case(kernel, name)
            yield replace(outcome, case=f"{name}, {schedule.name}")


def run_case(kernel: Kernel, name: str) -> Outcome:
    start = time.monotonic()
    trial = Trial(kernel)
    try:
        CASES[name].run(trial)
    except (RuntimeError, ValueError) as error:
        cause = f"{type(error).__name__} after {trial.checks} checks: {error}".strip()
        if not _still_works(trial.device):
            raise KernelError(
                f"{kernel.name} faulted in case {name}, so no more can run in this process. {cause}"
            ) from None
        trial.misses.append(cause)
    return Outcome(name, tuple(trial.misses), trial.checks, trial.worst_error, time.monotonic() - start)


def _still_works(device: torch.device) -> bool:
    """After a kernel faults, every later CUDA call in the process fails."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
