"""Where candidates run: one shape's inputs on the GPU. It lives in a worker process."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, ours
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import load_target, suitable_gpus
from fmhagen.runtime.store.target import Target
from fmhagen.verify import PROTOCOL_CASES, verify


class Track:
    def __init__(self, like: Target, bundle: Path, seq: int, batch: int | None, heads: tuple[int, int] | None) -> None:
        device = next(iter(suitable_gpus(like)))
        torch.cuda.set_device(device)
        self.bundle = bundle
        self.workload = Workload.of(like.module.interface, seq, batch, heads)
        try:
            self.inputs = self.workload.inputs(device)
            self.check = self.workload.checker(self.inputs)
        except torch.OutOfMemoryError:
            raise KernelError(f"{self.workload} does not fit in the GPU's free memory") from None

    def describe(self) -> str:
        return f"{self.workload} on {torch.cuda.get_device_name()}"

    def misses(self, target: Target, every_case: bool) -> list[str]:
        """What the kernel gets wrong: at this shape, and in every case of `verify` or only those of the barriers."""
        kernel = load_target(target, self.bundle)
        return self.check(ours(kernel, self.inputs)) or _verify(kernel, None if every_case else PROTOCOL_CASES)

    def seconds(self, targets: Sequence[Target], rounds: int) -> list[float]:
        """Of one call of each, timed in turn."""
        calls = {target.key: ours(load_target(target, self.bundle), self.inputs) for target in targets}
        method = timing.DECODE if self.workload.interface.decode else timing.BURSTS
        seconds = timing.compare(calls, replace(method, rounds=rounds))
        return [seconds[target.key] for target in targets]


def _verify(kernel: Kernel, cases: Collection[str] | None) -> list[str]:
    return [f"{outcome.case}: {miss}" for outcome in verify(kernel, cases) for miss in outcome.misses]
