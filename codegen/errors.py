"""What a refused spec says: the planner's `Refusal`, and the `SpecError` that places it in a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .plan.model import Plan

Key = tuple[str, ...]
"""A path into a spec: `("tmem", "s", "stages")`."""


class SpecError(ValueError):
    """A spec that cannot be built. `str()` is the whole message, with file, line, column and cause."""


@dataclass(frozen=True)
class Fix:
    """An edit that may cure a refusal: set `changes` in the mapping at `key`. None removes an entry."""

    key: Key
    changes: Mapping[str, object]


class Refusal(Exception):  # noqa: N818
    """A rule of the planner that a spec breaks.

    `offset` points into the text at `key`. `fixes` are guesses. One reaches the user only if the edited spec plans,
    with `measure` of that plan beside it.
    """

    def __init__(
        self,
        key: Key,
        message: str,
        *,
        label: str = "",
        offset: int | None = None,
        notes: Sequence[str] = (),
        fixes: Sequence[Fix] = (),
        measure: Callable[[Plan], str] | None = None,
    ) -> None:
        super().__init__(message)
        self.key, self.message, self.label, self.offset = key, message, label, offset
        self.notes, self.fixes, self.measure = notes, fixes, measure


@dataclass(frozen=True)
class Position:
    """A place in a file, counted from 1."""

    line: int = 1
    column: int = 1


def diagnostic(path: str, text: str, at: Position, message: str, label: str = "", notes: Sequence[str] = ()) -> str:
    """A compiler-style message: the cause, the offending line with a caret, then the notes."""
    lines = [f"{path}:{at.line}:{at.column}: error: {message}"]
    source = text.splitlines()[at.line - 1 : at.line]
    if source:
        gutter = " " * len(str(at.line))
        lines += [f"  {at.line} | {source[0]}", f"  {gutter} | {' ' * (at.column - 1)}^ {label}".rstrip()]
    return "\n".join(printable(line) for line in [*lines, *(f"  {note}" for note in notes)])


def printable(text: str) -> str:
    """`text` on one line with no control characters, one character for one so that columns keep their place."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)
