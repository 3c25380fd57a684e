"""Where candidates run: one shape's inputs on the GPU. It lives in a worker process."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, backward_of, ours
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import load_target, suitable_gpus
from fmhagen.runtime.store.target import Target
from fmhagen.verify import PROTOCOL_CASES, verify

# The backward's barriers also meet few CTAs, and jobs that share a tile of keys.
_QUICK_CASES = (*PROTOCOL_CASES, "few_ctas", "few_key_tiles")


class Track:
    def __init__(self, like: Target, bundle: Path, seq: int, batch: int | None, heads: tuple[int, int] | None) -> None:
        device = next(iter(suitable_gpus(like)))
        torch.cuda.set_device(device)
        self.bundle = bundle
        self.workload = Workload.of(like.module.interface, seq, batch, heads)
        try:
            self.inputs = self.workload.inputs(device)
            if like.module.interface.direction == "forward":
                self.check: Callable[[Any], list[str]] = self.workload.checker(self.inputs)
            else:
                self.given = self.workload.backward_inputs(self.inputs)
                self.check = self.workload.backward_checker(self.inputs, self.given)
        except torch.OutOfMemoryError:
            raise KernelError(f"{self.workload} does not fit in the GPU's free memory") from None

    def describe(self) -> str:
        return f"{self.workload} on {torch.cuda.get_device_name()}"

    def misses(self, target: Target, every_case: bool) -> list[str]:
        """What the kernel gets wrong: at this shape, and in every case of `verify` or only those of the barriers."""
        kernel = load_target(target, self.bundle)
        return self.check(self._call_of(kernel)) or _verify(kernel, None if every_case else _QUICK_CASES)

    def seconds(self, targets: Sequence[Target], rounds: int) -> list[float]:
        """Of one call of each, timed in turn."""
        calls = {target.key: self._call_of(load_target(target, self.bundle)) for target in targets}
        method = timing.DECODE if self.workload.decodes else timing.BURSTS
        seconds = timing.compare(calls, replace(method, rounds=rounds))
        return [seconds[target.key] for target in targets]

    def _call_of(self, kernel: Kernel | BackwardKernel) -> Callable[[], object]:
        return ours(kernel, self.inputs) if isinstance(kernel, Kernel) else backward_of(kernel, self.given)


def _verify(kernel: Kernel | BackwardKernel, cases: Collection[str] | None) -> list[str]:
    return [f"{outcome.case}: {miss}" for outcome in verify(kernel, cases) for miss in outcome.misses]
