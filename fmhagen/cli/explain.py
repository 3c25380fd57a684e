"""Show what the planner makes of a spec: its tiles, warp roles, TMEM and SMEM maps, and what bounds a step.

A spec with `backward` has the same shown for its backward module.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from fmhagen.cli import arguments
from fmhagen.codegen.emit.build import programs_in, write
from fmhagen.codegen.model.program import Program
from fmhagen.codegen.report import explain, picture
from fmhagen.codegen.spec.errors import refuse_file
from fmhagen.loading.sources import path_of
from fmhagen.runtime.errors import file_errors
from fmhagen.workbench import layouts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a spec, or the name of a shipped spec")
    arguments.add_settings(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--svg", metavar="FILE", type=Path, help="also draw the memories and pipelines")
    parser.add_argument("--layouts", action="store_true", help="add the DSL's layouts of the MMAs (needs the DSL)")


def run(args: argparse.Namespace) -> int:
    spec = path_of(args.spec)
    programs = programs_in(spec, args.settings)
    fragments = [layouts.fragments(program.main) if args.layouts else [] for program in programs]
    if args.svg:
        _draw(args.svg, picture.svg(programs, spec.stem))
    if args.json:
        forward, *backward = map(_as_json, programs, fragments)
        print(json.dumps(forward | {"backward": backward[0] if backward else None}, indent=2))
    else:
        print(*map(_as_text, programs, fragments), sep="\n\n\n")
    return 0


def _as_json(program: Program, fragments: list[layouts.Fragment]) -> dict[str, object]:
    return explain.as_json(program.main) | ({"layouts": [asdict(each) for each in fragments]} if fragments else {})


def _as_text(program: Program, fragments: list[layouts.Fragment]) -> str:
    more = [layouts.describe(program.main, fragments)] if fragments else []
    return "\n\n".join([explain.describe(program), explain.describe_step(program.main), *more])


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
