"""Time fmhagen's Hopper kernels beside FlashAttention-4, cuDNN and FFPA, and write a table and a chart.

With no step named, all three run. `prepare` needs no GPU, and `run` needs only the folder that `prepare` filled.
They cover the forward pass, or with `--backward` the backward pass.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pydantic

from benchmarks import report
from benchmarks.features import BACKWARD_STUDIES, STUDIES
from benchmarks.grid import BACKWARD_ROWS, ROWS
from benchmarks.results import Results
from fmhagen import KernelError, SpecError

STEPS = ("prepare", "run", "report")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--backward", action="store_true", help="the backward pass in place of the forward")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument(
        "--results", type=Path, help="default: FOLDER/results.json or backward.json; the report goes beside it"
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="only shapes with this in their label, and studies that start with it",
    )
    parser.add_argument("--skip", action="append", default=[], metavar="TEXT", help="none with this in their label")
    args = parser.parse_args(argv)
    texts = tuple(args.only or [""])
    all_rows, all_studies = (BACKWARD_ROWS, BACKWARD_STUDIES) if args.backward else (ROWS, STUDIES)
    rows = [row for row in all_rows if _has(row.label, texts) and not _has(row.label, args.skip)]
    studies = [study for study in all_studies if study.label.startswith(texts) and not _has(study.label, args.skip)]
    if not rows and not studies:
        labels = [row.label for row in all_rows] + [study.label for study in all_studies]
        parser.error(f"no row matches; the rows are {'; '.join(labels)}")
    steps = [args.step] if args.step else STEPS
    results_path = args.results or args.folder / ("backward.json" if args.backward else "results.json")

    right = True
    try:
        if "prepare" in steps or "run" in steps:
            from benchmarks import measure as forward  # imports torch
            from benchmarks.backward import measure as backward

            measure = backward if args.backward else forward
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


def _has(label: str, texts: Sequence[str]) -> bool:
    return any(text in label for text in texts)


def _report(results_path: Path) -> None:
    results = Results.model_validate_json(results_path.read_bytes())
    text = report.markdown(results)
    results_path.with_suffix(".md").write_text(text)
    if results.rows:
        report.chart(results, results_path.with_suffix(".svg"))
    print(text, end="")


if __name__ == "__main__":
    sys.exit(main())
