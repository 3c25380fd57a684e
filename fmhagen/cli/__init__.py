"""Compile short YAML specs to fused-attention kernels."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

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
        return int(args.run(args))
    except SpecError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:  # as in `fmhagen schema | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (KernelError, OSError) as error:
        print(f"fmhagen: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fmhagen", description=__doc__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in commands:
        command = importlib.import_module(f"{__name__}.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
