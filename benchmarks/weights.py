"""Time a fixed maximum, a sigmoid and a ReLU beside the softmax: causal, 4k tokens, forward and backward.

With no step named, all three run. `prepare` needs no GPU, and `run` needs only the folder that `prepare` filled.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import pydantic
import torch

from benchmarks.__main__ import STEPS
from benchmarks.measure import check_prepared, compile_specs
from benchmarks.results import Measurement
from fmhagen import KernelError, SpecError
from fmhagen.bench import timing
from fmhagen.bench.workload import Workload, backward_of, ours
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.loader import load_target

SEQ = 4096
HEAD_DIMS = (64, 128, 256)
WEIGHTS = {
    "softmax": "{}",
    "fixed maximum": "{offset: 8}",
    "sigmoid": "{function: sigmoid, offset: 8.3}",  # the logarithm of the length
    "ReLU": "{function: relu}",
}
METHOD = timing.Method(rounds=4, burst_seconds=0.02, rest_seconds=0.04)  # each goes first once


class Results(pydantic.BaseModel):
    gpu: str
    rows: dict[str, Measurement]  # by label


def spec_of(head_dim: int, weights: str) -> str:
    return (
        f"arch: sm_90a\ndtype: bf16\nhead_dim: {head_dim}\nmask: causal\nbackward: true\nsoftmax: {WEIGHTS[weights]}\n"
    )


def spec_paths(folder: Path) -> dict[str, Path]:
    names = {spec_of(dim, name): f"{name.replace(' ', '_').lower()}_d{dim}" for dim in HEAD_DIMS for name in WEIGHTS}
    return {text: folder / "specs" / f"{name}.yaml" for text, name in names.items()}


def measure(head_dim: int, folder: Path) -> Iterator[tuple[str, Measurement]]:
    """Both directions. A contender is timed only if it is right, and a backward is given its own forward's results."""
    pairs = {}
    for name in WEIGHTS:
        targets = targets_of([str(spec_paths(folder)[spec_of(head_dim, name)])])
        pairs[name] = cast(tuple[Kernel, BackwardKernel], tuple(load_target(t, folder / "bundle") for t in targets))
    first = pairs["softmax"][0]
    inputs = Workload.of(first.interface, SEQ).inputs(next(iter(first.sm_counts)))
    for direction in ("forward", "backward"):
        calls: dict[str, Callable[[], object]] = {}
        misses = {}
        for name, (forward, backward) in pairs.items():
            workload = Workload.of((forward if direction == "forward" else backward).interface, SEQ)
            if direction == "forward":
                calls[name] = attend = ours(forward, inputs)
                misses[name] = workload.checker(inputs)(attend)
            else:
                given = workload.backward_inputs(inputs, forward)
                calls[name] = differentiate = backward_of(backward, given)
                misses[name] = workload.backward_checker(inputs, given)(differentiate)
        seconds = timing.compare({name: call for name, call in calls.items() if not misses[name]}, METHOD)
        tflops = {name: workload.flops / taken / 1e12 for name, taken in seconds.items()}
        yield f"d{head_dim} {direction}", Measurement(tflops=tflops, misses={n: m for n, m in misses.items() if m})


def run(folder: Path, results_path: Path) -> bool:
    """Saves the results after each row. Returns whether every contender was right."""
    check_prepared(spec_paths(folder))
    results_path.parent.mkdir(parents=True, exist_ok=True)
    rows: dict[str, Measurement] = {}
    for head_dim in HEAD_DIMS:
        for label, row in measure(head_dim, folder):
            rows[label] = row
            results_path.write_text(
                Results(gpu=torch.cuda.get_device_name(), rows=rows).model_dump_json(indent=2) + "\n"
            )
            for name, misses in row.misses.items():
                print(f"{label}: {name} is wrong: {misses[0]}", file=sys.stderr)
    return not any(row.misses for row in rows.values())


def markdown(results: Results) -> str:
    def cell(row: Measurement, name: str) -> str:
        if name not in row.tflops:
            return "wrong"
        base = None if name == "softmax" else row.tflops.get("softmax")
        return f"{row.tflops[name]:.0f}" + (f" ({row.tflops[name] / base:.2f})" if base else "")

    table = [["", *WEIGHTS], ["---", *["---:"] * len(WEIGHTS)]]
    table += [[label, *(cell(row, name) for name in WEIGHTS)] for label, row in results.rows.items()]
    title = f"TFLOP/s on {results.gpu}, causal, 4k tokens, bf16. In brackets, the speed over the softmax's.\n\n"
    return title + "".join(f"| {' | '.join(cells)} |\n" for cells in table)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("build/weights"), help="default: %(default)s")
    parser.add_argument("--results", type=Path, help="default: FOLDER/weights.json")
    args = parser.parse_args(argv)
    steps, results_path = [args.step] if args.step else STEPS, args.results or args.folder / "weights.json"
    try:
        if "prepare" in steps:
            compile_specs(spec_paths(args.folder), args.folder)
        right = "run" not in steps or run(args.folder, results_path)
        if "report" in steps:
            print(markdown(Results.model_validate_json(results_path.read_bytes())), end="")
    except (KernelError, SpecError, OSError, pydantic.ValidationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
