"""Time the plain `fmhagen.attention` call on serving steps, short sequences, neighbouring sizes and a shared GPU.

With no step named, all three run. `prepare` needs no GPU, and `run` needs only the folder that `prepare` filled.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pydantic

from benchmarks.__main__ import STEPS
from benchmarks.results import Results
from benchmarks.workloads import report
from benchmarks.workloads.sections import SECTIONS
from fmhagen import KernelError, SpecError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("build/workloads"), help="default: %(default)s")
    parser.add_argument("--results", type=Path, help="default: FOLDER/workloads.json")
    parser.add_argument("--only", nargs="+", action="extend", choices=SECTIONS, help="only these sections")
    parser.add_argument("--label", action="append", metavar="TEXT", help="only rows with this in their label")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="only fmhagen")
    args = parser.parse_args(argv)
    rows = [row for section in dict.fromkeys(args.only or SECTIONS) for row in SECTIONS[section]]
    if not (chosen := [row for row in rows if any(text in row.label for text in args.label or [""])]):
        parser.error(f"no row matches; the rows are {'; '.join(row.label for row in rows)}")
    steps = [args.step] if args.step else STEPS
    results_path = args.results or args.folder / "workloads.json"

    right = True
    try:
        if "prepare" in steps or "run" in steps:
            from benchmarks.workloads import measure  # imports torch
        if "prepare" in steps:
            right &= measure.prepare(chosen, args.folder, args.peers)
        if "run" in steps:
            right &= measure.run(chosen, args.folder, results_path, args.peers)
        if "report" in steps:
            print(report.markdown(Results.model_validate_json(results_path.read_bytes())), end="")
    except (KernelError, SpecError, OSError, pydantic.ValidationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
