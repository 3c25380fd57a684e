"""Time kernels on a GPU beside torch's fused attention backends.

The figures are TFLOP/s, or for a decode kernel the GB/s at which one query reads the cache.
They count only the keys that are seen. Labels, masks and indices are random.
A contender is timed only if its result is right. Torch's backends take no FP8.
A spec with `backward` gets a second table, for its whole backward pass.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fmhagen.cli import arguments
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.errors import KernelError

if TYPE_CHECKING:
    from fmhagen.bench.workload import Workload
    from fmhagen.runtime.call.backward import BackwardKernel
    from fmhagen.runtime.call.kernel import Kernel
    from fmhagen.verify.inputs import Inputs

LENGTHS = (1024, 4096, 16384)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_specs(parser)
    arguments.add_bundle(parser)
    lengths = "a length; may be repeated (default: 1k, 4k, 16k)"
    parser.add_argument("--seq", type=arguments.count, action="append", help=lengths)
    arguments.add_batch_and_heads(parser)


def run(args: argparse.Namespace) -> int:
    targets = targets_of(args.specs, settings=args.settings)

    import torch

    from fmhagen.bench.workload import BACKENDS, Workload
    from fmhagen.runtime.loader import load_target

    right = True
    for target in targets:
        kernel = load_target(target, args.bundle)
        with torch.cuda.device(next(iter(kernel.sm_counts))):
            workloads = [Workload.of(kernel.interface, seq, args.batch, args.heads) for seq in args.seq or LENGTHS]
            print(f"{target} on {torch.cuda.get_device_name()}, {'GB/s' if workloads[0].decodes else 'TFLOP/s'}")
            print(_row("", ["fmhagen", *BACKENDS, "ratio"]))
            for workload in workloads:
                try:
                    right &= _report(kernel, workload)
                except torch.OutOfMemoryError:
                    raise KernelError(f"{workload} does not fit in the GPU's free memory") from None
    return 0 if right else 1


def _report(kernel: "Kernel | BackwardKernel", workload: "Workload") -> bool:
    """Print one row, whose ratio is ours to the best backend's. Returns whether our result was right."""
    from fmhagen.bench import timing
    from fmhagen.bench.workload import BACKENDS

    inputs = workload.inputs(next(iter(kernel.sm_counts)))
    check, own, backends = _field(kernel, workload, inputs)
    contenders = {"fmhagen": own}
    if misses := check(own):
        print(f"fmhagen: error: {kernel.name} is wrong at {workload}: {misses[0]}", file=sys.stderr)
        return False
    cells = dict.fromkeys(["fmhagen", *BACKENDS, "ratio"], "-")
    if kernel.interface.kv_dtype:
        cells |= dict.fromkeys(BACKENDS, "no FP8")
    for name, call in backends.items():
        if check(call):
            cells[name] = "wrong"
        else:
            contenders[name] = call
    seconds = timing.compare(contenders, timing.DECODE if workload.decodes else timing.BURSTS)
    work = workload.work(inputs) / (1e9 if workload.decodes else 1e12)
    cells |= {name: f"{work / taken:.0f}" for name, taken in seconds.items()}
    if others := [taken for name, taken in seconds.items() if name != "fmhagen"]:
        cells["ratio"] = f"{min(others) / seconds['fmhagen']:.2f}"
    print(_row(str(workload), list(cells.values())), flush=True)
    return True


def _field(
    kernel: "Kernel | BackwardKernel", workload: "Workload", inputs: "Inputs"
) -> tuple[Callable[[Any], list[str]], Callable[[], object], Mapping[str, Callable[[], object]]]:
    """The check of a contender, our call, and those of torch's backends."""
    from fmhagen.bench.workload import backward_of, ours, torch_backends, torch_backwards
    from fmhagen.runtime.call.kernel import Kernel

    if isinstance(kernel, Kernel):
        return workload.checker(inputs), ours(kernel, inputs), torch_backends(kernel.interface, inputs)
    given = workload.backward_inputs(inputs)
    backends = torch_backwards(kernel.interface, inputs, given["d_out"])
    return workload.backward_checker(inputs, given), backward_of(kernel, given), backends


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:36}" + "".join(f"{cell:>10}" for cell in cells)
