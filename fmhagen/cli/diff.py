"""Summarise, as Markdown for a pull request, how the kernels of this git repository differ from those at a revision.

For each kernel: the changes to its spec, resources and code, and whether this exact module has passed `verify`.
"""

import argparse

from fmhagen.workbench import review


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("revision", metavar="REV", help="what to compare the working tree with, such as main")


def run(args: argparse.Namespace) -> int:
    print(review.markdown(args.revision, review.changes(args.revision)))
    return 0
