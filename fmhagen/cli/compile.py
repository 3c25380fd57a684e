"""Compile kernels into a bundle, with no GPU.

A machine that has the bundle runs them with neither the DSL nor a C compiler. The bundle keeps what it already holds.
A spec with `backward` gives two kernels.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from tqdm import tqdm

from fmhagen.cli import arguments
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store import lints
from fmhagen.runtime.store.bundle import Bundle, Entry
from fmhagen.runtime.store.compiler import Build
from fmhagen.runtime.store.jobs import on_every_core
from fmhagen.runtime.store.target import Target
from fmhagen.workbench import sass
from fmhagen.workbench.machine_code import Inspection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_specs(parser)
    parser.add_argument("-o", dest="bundle", type=Path, help="the bundle's folder; needed unless --keep is given")
    arguments.add_emulate(parser)
    keep = "leave NAME.ptx, NAME.cubin and, with nvdisasm installed, NAME.sass in this folder"
    parser.add_argument("--keep", metavar="DIR", type=Path, help=keep)
    lineinfo = "tie each instruction to its line of the module, for Nsight Compute and in NAME.sass"
    parser.add_argument("--lineinfo", action="store_true", help=lineinfo)
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    if not (args.bundle or args.keep):
        args.usage_error("give -o BUNDLE, --keep DIR or both")
    targets = targets_of(args.specs, args.emulate, args.settings)
    if not (args.keep or args.lineinfo):
        return 0 if compile_all(targets, Bundle(args.bundle)) else 1
    inspection = Inspection(args.bundle and Bundle(args.bundle), args.keep, args.lineinfo)
    inspection.prepare(targets)
    if args.keep and not sass.disassembler():
        print(f"fmhagen: note: {sass.MISSING}", file=sys.stderr)
    with on_every_core(inspection.compile, targets) as jobs:
        return 0 if _report_all(targets, jobs) else 1


def compile_all(targets: Sequence[Target], bundle: Bundle) -> bool:
    with bundle.compiling(targets) as jobs:
        return _report_all(targets, jobs)


def _report_all(targets: Sequence[Target], jobs: Sequence[Future[Entry] | Future[Build]]) -> bool:
    """A line for each kernel. One that fails does not stop the rest."""
    with tqdm(total=len(targets), unit="kernel", leave=False, disable=None) as bar:  # drawn on a terminal only
        for job in jobs:
            job.add_done_callback(lambda _: bar.update())
        outcomes = [_report(target, job) for target, job in zip(targets, jobs, strict=True)]
    return all(outcomes)


def _report(target: Target, job: Future[Entry] | Future[Build]) -> bool:
    try:
        entry = job.result()
    except KernelError as error:
        tqdm.write(f"{target}: error: {error}", file=sys.stderr)
        return False
    costs = f"{entry.registers} registers, {entry.spill_bytes} bytes of spills"
    calm, others = lints.report(entry.lints, target.module.constants)
    tqdm.write(f"{target}: {costs}, compiled in {entry.seconds:.1f} s\n{calm}".rstrip())
    sys.stdout.flush()
    if others:
        tqdm.write(others, file=sys.stderr)
    return True
