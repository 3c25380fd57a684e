"""Verify every Blackwell kernel on this GPU, time it beside FlashAttention-4, cuDNN and FFPA, and write a report.

With no step named, both run. `prepare` needs no GPU if `--arch` is given, and `run` needs the folder that it filled.
"""

import argparse
import importlib.metadata
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.blackwell import measure
from benchmarks.blackwell.report import Report
from benchmarks.blackwell.subjects import BLACKWELLS, write_specs
from benchmarks.grid import LENGTHS
from benchmarks.measure import own_versions
from fmhagen import KernelError, SpecError
from fmhagen.cli.arguments import count
from fmhagen.cli.compile import compile_all
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.hardware import architecture_with
from fmhagen.runtime.store.bundle import Bundle

PACKAGES = ("flash-attn-4", "ffpa-attn")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blackwell", description=__doc__)
    parser.add_argument("step", nargs="?", choices=("prepare", "run"))
    parser.add_argument("--folder", type=Path, default=Path("build/blackwell"), help="default: %(default)s")
    parser.add_argument("--arch", choices=BLACKWELLS, help="default: that of the GPU")
    parser.add_argument("--only", action="append", metavar="TEXT", help="only specs with this in their name")
    parser.add_argument("--seq", type=count, action="append", help="a length; may be repeated (default: 1k, 4k, 16k)")
    parser.add_argument("--batch", type=count, help="default: as many as make 32k tokens")
    parser.add_argument("--emulate", action="store_true", help="try this command on Hopper, with a small --seq")
    args = parser.parse_args(argv)
    present = architecture_with(torch.cuda.get_device_capability()) if torch.cuda.is_available() else None
    if (arch := args.arch or (BLACKWELLS[0] if args.emulate else present)) not in BLACKWELLS:
        parser.error("this machine has no B200 or B300: give --arch to prepare for one, or --emulate on Hopper")
    try:
        every = write_specs(arch, args.folder / "specs")
        if not (specs := {name: path for name, path in every.items() if any(t in name for t in args.only or [""])}):
            parser.error(f"no spec matches; they are {', '.join(every)}")
        targets = targets_of(map(str, specs.values()), args.emulate)
        if args.step != "run" and not compile_all(targets, Bundle(args.folder / "bundle")):
            raise KernelError("some of our kernels did not compile")
        return 0 if args.step == "prepare" or _run(specs, args) else 1
    except (KernelError, SpecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def gpu_name() -> str:
    if not torch.cuda.is_available():
        raise KernelError("the run step needs a GPU, and torch finds none")
    return torch.cuda.get_device_name()


def _run(specs: Mapping[str, Path], args: argparse.Namespace) -> bool:
    """The report is written anew after each step, so that a fault of the GPU loses nothing."""
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    gpu = gpu_name()
    versions = {name: installed.get(name, "not installed") for name in PACKAGES} | own_versions(args.folder)
    report = Report(gpu, versions, args.emulate)
    bundle, path = args.folder / "bundle", args.folder / "report.md"
    for name, spec in specs.items():
        report.verdicts[name] = verdict = measure.verify(spec, bundle, args.emulate)
        path.write_text(report.markdown())
        print(f"{name}: {'passed' if verdict.passed else 'FAILED'}", flush=True)
    for spec in (specs[name] for name, verdict in report.verdicts.items() if verdict.passed):
        for speeds in measure.time_spec(spec, bundle, args.emulate, args.seq or LENGTHS, args.batch):
            report.speeds.append(speeds)
            path.write_text(report.markdown())
            print(f"{speeds.module}, {speeds.shape}: timed", flush=True)
    print(f"wrote {path}")
    return report.is_right


if __name__ == "__main__":
    sys.exit(main())
