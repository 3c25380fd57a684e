"""Markdown in which a repository's own text stays text."""

import re
from collections.abc import Iterable, Sequence

from fmhagen.codegen.spec.errors import printable

DIFF_LINES = 150  # for one block; a comment on a pull request has limited room


def fenced(lines: Sequence[str]) -> str:
    more = [f"... and {len(lines) - DIFF_LINES} more lines"] if len(lines) > DIFF_LINES else []
    body = "\n".join(map(printable, [*lines[:DIFF_LINES], *more]))
    fence = _backticks(body) + "``"
    return f"{fence}diff\n{body}\n{fence}"


def code(value: object) -> str:
    """A span that shows the value as it is, whatever markup it holds."""
    text = str(value)
    ticks, pad = _backticks(text), " " * ("`" in text)
    return f"{ticks}{pad}{printable(text)}{pad}{ticks}" if text else ""


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (heading, ["---"] * len(heading), *rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _backticks(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
