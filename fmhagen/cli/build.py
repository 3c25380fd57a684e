"""Write the CuTe DSL modules of each spec.

STEM.yaml gives STEM.py, and with the key `backward` also STEM_backward.py.
A folder stands for the specs in it. If any spec is refused, no file is written.
"""

import argparse
import sys
from pathlib import Path

from fmhagen.codegen.emit import build
from fmhagen.codegen.spec.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", metavar="SPEC", nargs="+", type=Path, help="a spec file, or a folder of them")
    parser.add_argument(
        "-o", "--output", metavar="DIR", type=Path, help="where to write (default: generated/ beside the spec's folder)"
    )
    parser.add_argument(
        "--check", action="store_true", help="write nothing; show stale, missing and orphaned modules, and fail on any"
    )


def run(args: argparse.Namespace) -> int:
    modules = build.generate(build.find_specs(args.specs), args.output)
    if args.check:
        return _report(build.check(modules), len(modules))
    changed = build.write(modules)
    for path in modules:
        print(f"{'wrote' if path in changed else 'unchanged'} {printable(str(path))}")
    return 0


def _report(problems: list[str], modules: int) -> int:
    if not problems:
        print(f"{modules} module{'s' * (modules > 1)} up to date")
        return 0
    print(*problems, sep="\n")
    print("fmhagen: error: run this command without --check, and delete any orphaned module", file=sys.stderr)
    return 1
