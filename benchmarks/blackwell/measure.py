"""Verifies a spec in a process of its own, and times its modules in turn with the peers."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from benchmarks.backward.shelter import described
from benchmarks.blackwell import peers
from benchmarks.blackwell.report import Speeds, Verdict
from benchmarks.grid import OURS
from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, backward_of, ours
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.loader import load_target

CASE_SECONDS = 120


def verify(spec: Path, bundle: Path, emulate: bool) -> Verdict:
    options = ["--bundle", str(bundle), "--timeout", str(CASE_SECONDS), *["--emulate"] * emulate]
    command = [sys.executable, "-m", "fmhagen", "verify", str(spec), *options]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = run.stdout.splitlines()
    others = [line for line in lines if not line.startswith("  ok")]
    return Verdict(passed=run.returncode == 0, cases=len(lines) - len(others), output="\n".join(others))


def time_spec(spec: Path, bundle: Path, emulate: bool, lengths: Sequence[int], batch: int | None) -> Iterator[Speeds]:
    kernels = {target.module.name: load_target(target, bundle) for target in targets_of([str(spec)], emulate)}
    for name, kernel in kernels.items():
        for seq in lengths:
            yield _time(name, kernel, cast(Kernel, kernels[spec.stem]), Workload.of(kernel.interface, seq, batch))


def _time(module: str, kernel: Kernel | BackwardKernel, forward: Kernel, workload: Workload) -> Speeds:
    """Whoever fails or is wrong is left out, with the reason."""
    inputs = workload.inputs(next(iter(kernel.sm_counts)))
    check: Any
    if isinstance(kernel, Kernel):
        given, check, own = None, workload.checker(inputs), cast(peers.Call, ours(kernel, inputs))
    else:
        given = workload.backward_inputs(inputs, forward)
        check, own = workload.backward_checker(inputs, given), backward_of(kernel, given)
    contenders, problems = {}, {}
    for name in (OURS, *peers.peers_for(kernel.interface, inputs)):
        try:
            call = own if name == OURS else peers.call_of(name, kernel.interface, inputs, given)
            if call and (misses := check(call)):
                problems[name] = f"wrong: {misses[0]}"
            elif call:
                contenders[name] = call
        except Exception as error:
            problems[name] = described(error)
    seconds = timing.compare(contenders, timing.DECODE if workload.decodes else timing.BURSTS)
    work, unit = (
        (workload.work(inputs) / 1e9, "GB/s") if workload.decodes else (workload.work(inputs) / 1e12, "TFLOP/s")
    )
    rates = {name: work / taken for name, taken in seconds.items()}
    return Speeds(module=module, shape=str(workload), unit=unit, rates=rates, problems=problems)
