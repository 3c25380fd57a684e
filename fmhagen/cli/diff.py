"""Summarise, as Markdown for a pull request, how the kernels of this git repository have changed since a revision.

For each kernel: the changes to its spec, resources and code, and whether this exact module has passed `verify`.
The working tree is compared with the merge base of REV and HEAD, or for `REV..` with REV itself.
"""

import argparse

from fmhagen.workbench import costs, review
from fmhagen.workbench.changes import changes
from fmhagen.workbench.repository import Tree, base_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("revision", metavar="REV", help="the branch that the changes are for, such as main")
    description = "compile both sides of each change, and add registers, spills and SASS instructions a score"
    parser.add_argument("--compile", action="store_true", help=description)


def run(args: argparse.Namespace) -> int:
    working = Tree.working()
    base, remark = base_of(working.root, args.revision)
    kernels = changes(base, working)
    table, compiled = costs.compare(kernels) if args.compile else ("", True)
    print(review.markdown(working.root, args.revision, remark, kernels, table))
    return 0 if compiled else 1
