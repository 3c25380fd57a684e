"""Show what the planner makes of a spec: its tiles, warp roles, and TMEM and SMEM maps."""

import argparse
import json
from pathlib import Path

from fmhagen.codegen.build import plan_file
from fmhagen.codegen.explain import as_json, describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", type=Path, help="a spec file")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    plan = plan_file(args.spec)
    print(json.dumps(as_json(plan), indent=2) if args.json else describe(plan))
    return 0
