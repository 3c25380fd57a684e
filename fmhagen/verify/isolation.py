"""Runs cases in a child process, so that one that faults or hangs does not hide those after it."""

import functools
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.tune.worker import Worker
from fmhagen.verify import Outcome, Run, gpu_of, run_case

DEATHS_IN_A_ROW = 3  # after which the other cases would only say the same

Load = Callable[[], tuple[Kernel | BackwardKernel, Kernel | None]]
"""Gives the kernel, and the forward kernel of a backward one. It is pickled."""


class Isolated:
    def __init__(self, load: Load, seconds: float) -> None:
        self._worker, self._seconds = Worker(functools.partial(_Child, load)), seconds
        self.gpu: str = self._worker.call("gpu")

    def outcomes(self, runs: Sequence[Run]) -> Iterator[Outcome]:
        deaths = 0
        try:
            for run in runs:
                if deaths == DEATHS_IN_A_ROW:
                    yield Outcome(str(run), (f"not run, as {deaths} cases in a row ended their process",), 0, 0.0, 0.0)
                    continue
                self._worker.start()
                start = time.monotonic()
                try:
                    outcome, deaths = self._worker.call("run", run, self._seconds), 0
                except KernelError as error:
                    seconds, deaths = time.monotonic() - start, deaths + 1
                    cause = f"did not end in {self._seconds:g} s" if seconds >= self._seconds else str(error)
                    outcome = Outcome(str(run), (cause,), 0, 0.0, seconds)
                yield outcome
        finally:
            self._worker.close()


class _Child:
    def __init__(self, load: Load) -> None:
        self.kernel, self.forward = load()

    def gpu(self) -> str:
        return gpu_of(self.kernel)

    def run(self, run: Run, seconds: float) -> Outcome:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # with no handler, it ends even a process that waits for the GPU
        outcome = run_case(self.kernel, *run, self.forward)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return outcome
