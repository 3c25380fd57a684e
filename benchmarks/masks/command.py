"""The command line of a benchmark that a crew runs."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pydantic

from benchmarks.__main__ import STEPS
from benchmarks.masks import crew, report
from benchmarks.masks.results import Results
from fmhagen import KernelError, SpecError

EPILOG = "With no step named, all three run. `prepare` needs no GPU, and `run` only the folder that `prepare` filled."


def main(
    name: str,
    description: str,
    sections: Mapping[str, Sequence[crew.Row]],
    markdown: Callable[[Results], str],
    seconds: float,
    argv: Sequence[str] | None = None,
) -> int:
    package = f"benchmarks.{name}"
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description, epilog=EPILOG)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("build", name), help="default: %(default)s")
    parser.add_argument("--results", type=Path, help=f"default: FOLDER/{name}.json")
    parser.add_argument("--only", nargs="+", action="extend", choices=sections, help="only these sections")
    parser.add_argument("--label", action="append", metavar="TEXT", help="only rows with this in their label")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="no FlexAttention, SDPA or cuDNN")
    parser.add_argument("--seconds", type=float, default=seconds, help="start no row later (default: %(default)s)")
    args = parser.parse_args(argv)
    rows = [row for section in dict.fromkeys(args.only or sections) for row in sections[section]]
    if not (chosen := [row for row in rows if any(text in row.label for text in args.label or [""])]):
        parser.error(f"no row matches; the rows are {'; '.join(row.label for row in rows)}")
    steps = [args.step] if args.step else STEPS
    results_path = args.results or args.folder / f"{name}.json"

    right = True
    try:
        if "prepare" in steps:
            from benchmarks.masks import worker  # imports torch

            right &= worker.prepare(package, chosen, args.folder)
        if "run" in steps:
            if not (args.folder / "bundle").exists():
                raise KernelError(f"there is no {args.folder / 'bundle'}: run the prepare step")
            serve = functools.partial(crew.serve_from, package, args.folder, args.peers)
            right &= run(chosen, serve, results_path, args.seconds)
        if "report" in steps:
            print(markdown(Results.model_validate_json(results_path.read_bytes())), end="")
    except (KernelError, SpecError, OSError, pydantic.ValidationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if right else 1


def run(rows: Sequence[crew.Row], serve: crew.Serve, results_path: Path, seconds: float) -> bool:
    """Saves the results after each row. Returns whether every contender ran and was right."""
    results_path.parent.mkdir(parents=True, exist_ok=True)
    right = True
    for results in crew.measure(rows, serve, seconds):
        results_path.write_text(results.model_dump_json(indent=2) + "\n")
        label, measured = next(reversed(results.rows.items()))
        print(report.summary(label, measured), flush=True)
        right &= measured.right
    return right
