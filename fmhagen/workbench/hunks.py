"""The differences between two modules' code, and those that several modules share."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fmhagen.codegen.emit.header import without_header


@dataclass(frozen=True)
class Hunk:
    """Two are equal if they remove and add the same lines, whatever stands around those."""

    edits: tuple[str, ...]
    lines: tuple[str, ...] = field(compare=False)
    places: tuple[str, ...] = field(compare=False)  # the top-level functions and classes that it touches


def unified(old: str, new: str, context: int) -> list[str]:
    return list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=context, lineterm=""))[2:]


def hunks(old: str, new: str) -> list[Hunk]:
    """The header and the docstring are left out, as the spec and the resources tell their changes."""
    (start, before), (end, after) = _code(old), _code(new)
    names = _places(before), _places(after)
    found = []
    for group in difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(2):
        lines, places = [f"@@ -{start + group[0][1]} +{end + group[0][3]} @@"], []
        for tag, i, j, k, m in group:
            if tag == "equal":
                lines += [f" {line}" for line in before[i:j]]
            else:
                lines += [*(f"-{line}" for line in before[i:j]), *(f"+{line}" for line in after[k:m])]
                places += [*names[0][i:j], *names[1][k:m]]
        found.append(Hunk(tuple(line for line in lines if line[0] in "+-"), tuple(lines), tuple(dict.fromkeys(places))))
    return found


def shared(by_module: Mapping[Path, Sequence[Hunk]]) -> dict[tuple[Path, ...], list[Hunk]]:
    """The hunks that are in several modules, by those modules."""
    holders: dict[Hunk, list[Path]] = {}
    for path, own in by_module.items():
        for hunk in dict.fromkeys(own):
            holders.setdefault(hunk, []).append(path)
    groups: dict[tuple[Path, ...], list[Hunk]] = {}
    for hunk, paths in holders.items():
        if len(paths) > 1:
            groups.setdefault(tuple(paths), []).append(hunk)
    return groups


def _code(module: str) -> tuple[int, list[str]]:
    """The number of its first line, and its lines."""
    code = re.sub(r'(?s)\A((?:#[^\n]*\n|\n)*)""".*?"""\n', r"\1", without_header(module))
    return module.count("\n") - code.count("\n") + 1, code.splitlines()


def _places(lines: Sequence[str]) -> list[str]:
    """For each line, the function or class that it is in. Two blank lines part them."""
    places = []
    for part in "\n".join(lines).split("\n\n\n"):
        name = match[1] if (match := re.search(r"^(?:def|class) (\w+)", part, re.MULTILINE)) else "the constants"
        places += [name] * (part.count("\n") + 3)
    return places
