"""The arguments that several commands share."""

import argparse
from pathlib import Path


def add_specs(parser: argparse.ArgumentParser) -> None:
    description = "a spec, a folder of specs, the name of a shipped spec, or a generated module"
    parser.add_argument("specs", metavar="SPEC", nargs="+", help=description)


def add_bundle(parser: argparse.ArgumentParser) -> None:
    description = "take the kernels from this folder and compile nothing (default: FMHAGEN_BUNDLE)"
    parser.add_argument("--bundle", type=Path, help=description)


def add_emulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="emulate sm_100a kernels on a Hopper GPU")
