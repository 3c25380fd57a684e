"""Time fmhagen's Hopper kernels beside FlashAttention-4, cuDNN and FFPA, and write a table and a chart.

With no step named, all three run. `prepare` needs no GPU, and `run` needs only the folder that `prepare` filled.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pydantic

from benchmarks import report
from benchmarks.features import STUDIES
from benchmarks.grid import ROWS
from benchmarks.results import Results
from fmhagen import KernelError, SpecError

STEPS = ("prepare", "run", "report")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument("--results", type=Path, help="default: FOLDER/results.json; the report goes beside it")
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="only shapes with this in their label, and studies that start with it",
    )
    args = parser.parse_args(argv)
    texts = tuple(args.only or [""])
    rows = [row for row in ROWS if any(text in row.label for text in texts)]
    studies = [study for study in STUDIES if study.label.startswith(texts)]
    if not rows and not studies:
        labels = [row.label for row in ROWS] + [study.label for study in STUDIES]
        parser.error(f"no row matches; the rows are {'; '.join(labels)}")
    steps = [args.step] if args.step else STEPS
    results_path = args.results or args.folder / "results.json"

    right = True
    try:
        if "prepare" in steps or "run" in steps:
            from benchmarks import measure  # imports torch
        if "prepare" in steps:
            measure.prepare(rows, studies, args.folder)
        if "run" in steps:
            right = measure.run(rows, studies, args.folder, results_path)
        if "report" in steps:
            _report(results_path)
    except (KernelError, SpecError, OSError, pydantic.ValidationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if right else 1


def _report(results_path: Path) -> None:
    results = Results.model_validate_json(results_path.read_bytes())
    text = report.markdown(results)
    results_path.with_suffix(".md").write_text(text)
    if results.rows:
        report.chart(results, results_path.with_suffix(".svg"))
    print(text, end="")


if __name__ == "__main__":
    sys.exit(main())
