"""Check kernels on a GPU against a float64 reference.

Runs every case that applies to each kernel, and to its backward module if it has one, and fails on any miss. Each
outcome is recorded in verified/ beside the module, where `fmhagen diff` reads it.
"""

import argparse
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast, get_args

from fmhagen.cli import arguments
from fmhagen.loading.sources import modules_of, paths_of, target_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.store import lints
from fmhagen.runtime.store.bundle import bundle_in_use
from fmhagen.runtime.store.cache import cached_bundle
from fmhagen.runtime.store.target import Target
from fmhagen.tune.worker import TIME_LIMIT
from fmhagen.workbench import records

if TYPE_CHECKING:
    from fmhagen.runtime.call.backward import BackwardKernel
    from fmhagen.runtime.call.kernel import Kernel
    from fmhagen.verify import Outcome

MISSES_SHOWN = 6  # for each case


class Subject(NamedTuple):
    source: Path  # the spec, or the module's own file
    target: Target
    forward: Target | None  # of a backward module that was not named alone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_specs(parser)
    arguments.add_bundle(parser)
    arguments.add_emulate(parser)
    parser.add_argument("--case", action="append", metavar="NAME", help="run only this case; may be repeated")
    parser.add_argument("--direction", choices=get_args(Direction), help="check only the modules of this direction")
    description = "run the cases in a child process, and go on in a new one if a case faults or takes longer than this"
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help=description)


def _seconds(text: str) -> int:
    if (seconds := arguments.count(text)) > TIME_LIMIT:
        raise argparse.ArgumentTypeError(f"{seconds} is more than the longest timeout, {TIME_LIMIT}")
    return seconds


def run(args: argparse.Namespace) -> int:
    by_source = [list(_subjects(path, args)) for path in paths_of(args.specs)]

    from fmhagen.verify.cases import CASES, GRADIENT_CASES, cases_for

    known = CASES | GRADIENT_CASES
    if unknown := [name for name in args.case or () if name not in known]:
        print(f"fmhagen verify: error: no case is named {unknown[0]}; they are {', '.join(known)}", file=sys.stderr)
        return 2
    subjects: dict[tuple[Path, str], Subject] = {}
    for group in by_source:  # a case of one direction is no reason to fail the other's module
        concerned = [each for each in group if set(args.case or known) & set(cases_for(each.target.module.interface))]
        for subject in concerned or group:
            subjects.setdefault((subject.source, subject.target.module.name), subject)
    if not subjects:
        raise KernelError(f"none of these has a {args.direction} module")
    failed = [subject.target.module.name for subject in subjects.values() if not _passes(subject, args)]
    summary = f"{len(subjects) - len(failed)} of {len(subjects)} kernels passed"
    print(f"{summary}; failed: {', '.join(failed)}" if failed else summary)
    return 1 if failed else 0


def _subjects(path: Path, args: argparse.Namespace) -> Iterator[Subject]:
    first, *_ = targets = [target_of(module, args.emulate) for module in modules_of(path, args.settings)]
    for target in targets:
        if args.direction in (None, target.module.interface.direction):
            source = path.with_stem(target.module.name) if path.suffix == ".py" else path
            yield Subject(source, target, None if target is first else first)


def _load(subject: Subject, bundle: Path | None) -> tuple["Kernel | BackwardKernel", "Kernel | None"]:
    from fmhagen.runtime.loader import load_target

    forward = cast("Kernel", load_target(subject.forward, bundle)) if subject.forward else None
    return load_target(subject.target, bundle), forward


def _start(subject: Subject, args: argparse.Namespace) -> tuple[str, Iterable["Outcome"]]:
    """Loads the kernel. Gives its GPU's name, and its outcomes as they come."""
    from fmhagen.emulate import schedules_for
    from fmhagen.verify import gpu_of, runs_of, verify
    from fmhagen.verify.isolation import Isolated

    module = subject.target.module
    further = schedules_for(module.constants)[1:] if subject.target.emulator else []  # the first is the default
    if args.timeout:
        isolated = Isolated(functools.partial(_load, subject, args.bundle), args.timeout)
        return isolated.gpu, isolated.outcomes(runs_of(module.interface, args.case, further))
    kernel, forward = _load(subject, args.bundle)
    return gpu_of(kernel), verify(kernel, args.case, further, forward)


def _passes(subject: Subject, args: argparse.Namespace) -> bool:
    """Any miss or fault is recorded, but only a run of every case is a pass."""
    source, target, forward = subject
    alone = target.module.interface.direction == "backward" and not forward
    print(f"{target}{', on the results of the reference' * alone}", flush=True)
    try:
        gpu, outcomes = _start(subject, args)
    except KernelError as error:
        print(f"fmhagen: error: {error}", file=sys.stderr)
        return False
    _report_lints(target, args.bundle)
    try:
        verdicts = [_report(outcome) for outcome in outcomes]
    except KernelError as error:
        print(f"  {records.keep(source, target, args.bundle, gpu, passed=False)}")
        raise KernelError(f"{error}\nWith --timeout, the other cases go on in a new process.") from None
    if not verdicts:
        print("  FAIL none of the named cases applies to this kernel")
    if not all(verdicts) or not args.case:
        print(f"  {records.keep(source, target, args.bundle, gpu, all(verdicts))}")
    return bool(verdicts) and all(verdicts)


def _report_lints(target: Target, bundle: Path | None) -> None:
    """A kernel that is compiled into the cache has shown them to nobody. False alarms are left out."""
    entry = (bundle_in_use(bundle) or cached_bundle(target)).entries().get(target.key)
    if entry and (others := lints.report(entry.lints, target.module.constants)[1]):
        print(others, file=sys.stderr)


def _report(outcome: "Outcome") -> bool:
    figures = f"{outcome.checks:2} checks, relative error {outcome.worst_error:.1e}, {outcome.seconds:.2f} s"
    lines = [f"  {'FAIL' if outcome.misses else 'ok':4} {outcome.case:34} {figures}"]
    lines += [f"       {miss}" for miss in outcome.misses[:MISSES_SHOWN]]
    if len(outcome.misses) > MISSES_SHOWN:
        lines.append(f"       and {len(outcome.misses) - MISSES_SHOWN} more")
    print("\n".join(lines), flush=True)
    return not outcome.misses
