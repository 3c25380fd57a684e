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
from fmhagen.runtime.store.target import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_specs(parser)
    parser.add_argument("-o", dest="bundle", type=Path, required=True, help="the bundle's folder")
    arguments.add_emulate(parser)


def run(args: argparse.Namespace) -> int:
    return 0 if compile_all(targets_of(args.specs, args.emulate), Bundle(args.bundle)) else 1


def compile_all(targets: Sequence[Target], bundle: Bundle) -> bool:
    """Compile on every core, with a line for each kernel. One that fails does not stop the rest."""
    with (
        bundle.compiling(targets) as jobs,
        tqdm(total=len(targets), unit="kernel", leave=False, disable=None) as bar,  # drawn on a terminal only
    ):
        for job in jobs:
            job.add_done_callback(lambda _: bar.update())
        outcomes = [_report(target, job) for target, job in zip(targets, jobs, strict=True)]
    return all(outcomes)


def _report(target: Target, job: Future[Entry]) -> bool:
    try:
        entry = job.result()
    except KernelError as error:
        tqdm.write(f"{target}: error: {error}", file=sys.stderr)
        return False
    costs = f"{entry.registers} registers, {entry.spill_bytes} bytes of spills"
    calm, others = lints.report(entry.lints, target.module.constants)
    tqdm.write(f"{target}: {costs}, compiled in {entry.seconds} s\n{calm}".rstrip())
    sys.stdout.flush()
    if others:
        tqdm.write(others, file=sys.stderr)
    return True
