"""Show what the planner makes of a spec: its tiles, warp roles, TMEM and SMEM maps, and what bounds a step."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from fmhagen.codegen.emit.build import plan_file, write
from fmhagen.codegen.report import explain, picture
from fmhagen.codegen.spec.errors import refuse_file
from fmhagen.loading.sources import path_of
from fmhagen.runtime.errors import file_errors
from fmhagen.workbench import layouts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a spec, or the name of a shipped spec")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--svg", metavar="FILE", type=Path, help="also draw the memories and pipelines")
    parser.add_argument("--layouts", action="store_true", help="add the DSL's layouts of S, P and O (needs the DSL)")


def run(args: argparse.Namespace) -> int:
    spec = path_of(args.spec)
    program = plan_file(spec)
    plan = program.main
    fragments = layouts.fragments(plan) if args.layouts else []
    if args.svg:
        _draw(args.svg, picture.svg(program, spec.stem))
    if args.json:
        more = {"layouts": [asdict(fragment) for fragment in fragments]} if fragments else {}
        print(json.dumps(explain.as_json(plan) | more, indent=2))
    else:
        more_text = [layouts.describe(plan, fragments)] if fragments else []
        print(explain.describe(program), explain.describe_step(plan), *more_text, sep="\n\n")
    return 0


def _draw(file: Path, svg: str) -> None:
    """`--svg` comes just before or after the spec's name, so a slip must not cost the spec."""
    if file.is_file() and file.stat().st_size and picture.MARK.encode() not in file.read_bytes()[:100]:
        raise refuse_file(file, "it exists and was not drawn by fmhagen; name another file")
    if file.exists() and not file.is_file():  # such as /dev/stdout
        with file_errors(f"write {file}"):
            file.write_text(svg, encoding="utf-8")
    else:
        write({file: svg})
    print(f"wrote {file}", file=sys.stderr)
