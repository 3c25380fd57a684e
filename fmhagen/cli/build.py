"""Write the CuTe DSL modules of each spec.

STEM.yaml gives STEM.py, and with the key `backward` also STEM_backward.py.
A folder stands for the specs in it. If any spec is refused, no file is written.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from fmhagen.cli import arguments
from fmhagen.codegen.emit import build
from fmhagen.codegen.emit.header import output_folder
from fmhagen.codegen.spec.errors import printable
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store.scratch import scratch
from fmhagen.workbench.repository import export_staged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", metavar="SPEC", nargs="+", type=Path, help="a spec file, or a folder of them")
    arguments.add_settings(parser)
    parser.add_argument(
        "-o", "--output", metavar="DIR", type=Path, help="where to write (default: generated/ beside the spec's folder)"
    )
    parser.add_argument(
        "--check", action="store_true", help="write nothing; show stale, missing and orphaned modules, and fail on any"
    )
    parser.add_argument("--staged", action="store_true", help="with --check: judge git's index, as a hook should")
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    if args.staged:
        return _check_staged(args) if args.check else int(args.usage_error("--staged needs --check"))
    modules = build.generate(build.find_specs(args.specs), args.output, args.settings)
    if args.check:
        return _check(modules, "run this command without --check, and delete any orphaned module")
    changed = build.write(modules)
    for path in modules:
        print(f"{'wrote' if path in changed else 'unchanged'} {printable(str(path))}")
    return 0


def _check_staged(args: argparse.Namespace) -> int:
    specs = [Path(os.path.relpath(path)) for path in args.specs]
    output = args.output and Path(os.path.relpath(args.output))
    folders = [output_folder(path if path.is_dir() else path.parent, output) for path in specs]
    with scratch() as copy, contextlib.chdir(export_staged([*specs, *folders], copy)):
        if absent := [path for path in specs if not path.exists()]:
            raise KernelError(f"git's index has no {printable(str(absent[0]))}: run `git add` on it")
        modules = build.generate(build.find_specs(specs), output, args.settings)
        return _check(modules, "that is what is staged: build, delete any orphaned module, and `git add` the modules")


def _check(modules: Mapping[Path, str], remedy: str) -> int:
    if not (problems := build.check(modules)):
        print(f"{len(modules)} module{'s' * (len(modules) > 1)} up to date")
        return 0
    print(*problems, sep="\n")
    print(f"fmhagen: error: {remedy}", file=sys.stderr)
    return 1
