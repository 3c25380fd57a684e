"""Time the plain `fmhagen.attention` call with `where`, `attn_mask` and `indices`, forward and backward.

With no step named, all three run. `prepare` needs no GPU, and `run` needs only the folder that `prepare` filled.
"""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import pydantic

from benchmarks.__main__ import STEPS
from benchmarks.masks import crew, report
from benchmarks.masks.results import Results
from benchmarks.masks.rows import SECTIONS, Row
from fmhagen import KernelError, SpecError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.masks", description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("build/masks"), help="default: %(default)s")
    parser.add_argument("--results", type=Path, help="default: FOLDER/masks.json")
    parser.add_argument("--only", nargs="+", action="extend", choices=SECTIONS, help="only these sections")
    parser.add_argument("--label", action="append", metavar="TEXT", help="only rows with this in their label")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="no FlexAttention and no SDPA")
    parser.add_argument("--seconds", type=float, default=97, help="start no row later than this (default: %(default)s)")
    args = parser.parse_args(argv)
    rows = [row for section in dict.fromkeys(args.only or SECTIONS) for row in SECTIONS[section]]
    if not (chosen := [row for row in rows if any(text in row.label for text in args.label or [""])]):
        parser.error(f"no row matches; the rows are {'; '.join(row.label for row in rows)}")
    steps = [args.step] if args.step else STEPS
    results_path = args.results or args.folder / "masks.json"

    right = True
    try:
        if "prepare" in steps:
            from benchmarks.masks import worker  # imports torch

            right &= worker.prepare(chosen, args.folder)
        if "run" in steps:
            if not (args.folder / "bundle").exists():
                raise KernelError(f"there is no {args.folder / 'bundle'}: run the prepare step")
            right &= run(
                chosen, functools.partial(crew.serve_from, args.folder, args.peers), results_path, args.seconds
            )
        if "report" in steps:
            print(report.markdown(Results.model_validate_json(results_path.read_bytes())), end="")
    except (KernelError, SpecError, OSError, pydantic.ValidationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if right else 1


def run(rows: Sequence[Row], serve: crew.Serve, results_path: Path, seconds: float) -> bool:
    """Saves the results after each row. Returns whether every contender ran and was right."""
    results_path.parent.mkdir(parents=True, exist_ok=True)
    right = True
    for results in crew.measure(rows, serve, seconds):
        results_path.write_text(results.model_dump_json(indent=2) + "\n")
        label, measured = next(reversed(results.rows.items()))
        print(report.summary(label, measured), flush=True)
        right &= measured.right
    return right


if __name__ == "__main__":
    sys.exit(main())
