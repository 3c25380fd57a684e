"""Print the JSON Schema of a spec, for completion and hover text in an editor.

Save it as specs/schema.json, and start each spec with `# yaml-language-server: $schema=schema.json`.
"""

import argparse
import json

from fmhagen.codegen.spec.json_schema import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0
