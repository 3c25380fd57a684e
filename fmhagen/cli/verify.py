"""Check kernels on a GPU against a float64 reference.

Runs every case that applies to each kernel, and fails on any miss. The outcome is recorded in verified/ beside the
kernel's module, where `fmhagen diff` reads it.
"""

import argparse
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from fmhagen.cli import arguments
from fmhagen.loading.sources import paths_of, target_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store import lints
from fmhagen.runtime.store.bundle import bundle_in_use
from fmhagen.runtime.store.cache import cached_bundle
from fmhagen.runtime.store.target import Target
from fmhagen.workbench import records

if TYPE_CHECKING:
    from fmhagen.runtime.call.kernel import Kernel

MISSES_SHOWN = 6  # for each case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_specs(parser)
    arguments.add_bundle(parser)
    arguments.add_emulate(parser)
    parser.add_argument("--case", action="append", metavar="NAME", help="run only this case; may be repeated")


def run(args: argparse.Namespace) -> int:
    targets = {path: target_of(path, args.emulate) for path in paths_of(args.specs)}

    from fmhagen.runtime.loader import load_target
    from fmhagen.verify.cases import CASES

    if unknown := [name for name in args.case or () if name not in CASES]:
        print(f"fmhagen verify: error: no case is named {unknown[0]}; they are {', '.join(CASES)}", file=sys.stderr)
        return 2
    failed = []
    for path, target in targets.items():
        print(target, flush=True)
        try:
            kernel = load_target(target, args.bundle)
        except KernelError as error:
            print(f"fmhagen: error: {error}", file=sys.stderr)
            failed.append(target.module.name)
            continue
        _report_lints(target, args.bundle)
        if not _report_and_record(path, target, kernel, args):
            failed.append(target.module.name)
    summary = f"{len(targets) - len(failed)} of {len(targets)} kernels passed"
    print(f"{summary}; failed: {', '.join(failed)}" if failed else summary)
    return 1 if failed else 0


def _report_lints(target: Target, bundle: Path | None) -> None:
    """A kernel that is compiled into the cache has shown them to nobody. False alarms are left out."""
    entry = (bundle_in_use(bundle) or cached_bundle(target)).entries().get(target.key)
    if entry and (others := lints.report(entry.lints, target.module.constants)[1]):
        print(others, file=sys.stderr)


def _report_and_record(path: Path, target: Target, kernel: "Kernel", args: argparse.Namespace) -> bool:
    """Any miss or fault is recorded, but only a run of every case is a pass."""
    import torch

    device = next(iter(kernel.sm_counts))
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    try:
        verdicts = _report(target, kernel, args.case)
    except KernelError:
        print(f"  {records.keep(path, target, args.bundle, gpu, passed=False)}")
        raise
    if not all(verdicts) or not args.case:
        print(f"  {records.keep(path, target, args.bundle, gpu, all(verdicts))}")
    return bool(verdicts) and all(verdicts)


def _report(target: Target, kernel: "Kernel", names: Collection[str] | None) -> list[bool]:
    from fmhagen.emulate import schedules_for
    from fmhagen.verify import verify

    further = schedules_for(target.module.constants)[1:] if target.emulator else []  # the first is the default
    verdicts = []
    for outcome in verify(kernel, names, further):
        verdicts.append(not outcome.misses)
        figures = f"{outcome.checks:2} checks, relative error {outcome.worst_error:.1e}, {outcome.seconds:.2f} s"
        lines = [f"  {'FAIL' if outcome.misses else 'ok':4} {outcome.case:34} {figures}"]
        lines += [f"       {miss}" for miss in outcome.misses[:MISSES_SHOWN]]
        if len(outcome.misses) > MISSES_SHOWN:
            lines.append(f"       and {len(outcome.misses) - MISSES_SHOWN} more")
        print("\n".join(lines), flush=True)
    if not verdicts:
        print("  FAIL none of the named cases applies to this kernel")
    return verdicts
