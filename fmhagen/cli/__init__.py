"""Compile short YAML specs to fused-attention kernels."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from fmhagen.codegen.spec.errors import SpecError
from fmhagen.runtime.errors import KernelError

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`; its docstring is its help.
COMMANDS = ("build", "explain", "compile", "verify", "bench", "tune", "diff", "schema")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 for success, 1 for a refused spec or a failed check, and 2 for wrong usage."""
    argv = sys.argv[1:] if argv is None else argv
    # Importing only the command that was asked for keeps `build` quick.
    args = _parser(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS).parse_args(argv)
    try:
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except SpecError as error:
        print(error, file=sys.stderr)
    except KernelError as error:
        print(f"fmhagen: error: {error}", file=sys.stderr)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as in `fmhagen schema | head`
            place = f"{error.filename}: " if error.filename else ""
            print(f"fmhagen: error: {place}{error.strerror or error}", file=sys.stderr)
        _end_output()
    except KeyboardInterrupt:
        return 130
    return 1


def _end_output() -> None:
    """Drops what cannot be written, or Python would try again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from fmhagen.runtime.store.compiler import DSL_PACKAGE, installed_version

        print(", ".join(f"{name} {installed_version(name) or '(not installed)'}" for name in ("fmhagen", DSL_PACKAGE)))
        parser.exit()


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fmhagen", description=__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions of fmhagen and the DSL")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in commands:
        command = importlib.import_module(f"{__name__}.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
