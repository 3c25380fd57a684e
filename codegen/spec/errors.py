"""What a refused spec says: the planner's `Refusal`, and the `SpecError` that places it in a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

MAX_PROBLEMS = 20  # shown for one file
_EXCERPT = 100  # columns shown to each side of the caret

Key = tuple[str, ...]
"""A path into a spec: `("tmem", "s", "stages")`."""


class SpecError(ValueError):
    """A spec that cannot be built. `str()` is the whole message, with file, line, column and cause."""


@dataclass(frozen=True)
class Fix:
    """An edit that may cure a refusal: set `changes` in the mapping at `key`. None removes an entry."""

    key: Key
    changes: Mapping[str, object]


class Refusal(Exception):
    """A rule of the planner that a spec breaks.

    `offset` points into the text at `key`. `fixes` are guesses. One reaches the user only if the edited spec plans,
    and if the refusal is of a `memory` that overflows, with how much of it that plan uses.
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
        memory: str | None = None,
    ) -> None:
        super().__init__(message)
        self.key, self.message, self.label, self.offset = key, message, label, offset
        self.notes, self.fixes, self.memory = notes, fixes, memory


@dataclass(frozen=True, order=True)
class Position:
    """A place in a file, or in an option of the command line, counted from 1."""

    line: int = 1
    column: int = 1
    option: str = ""  # its whole text


@dataclass(frozen=True)
class Problem:
    """One error in a file. `label` stands beside the caret, and `notes` below it."""

    at: Position
    message: str
    label: str = ""
    notes: tuple[str, ...] = ()


def report(path: str, text: str, problems: Iterable[Problem]) -> SpecError:
    """The problems in the file's order and then those in options, each as a compiler shows it."""
    ordered = sorted(dict.fromkeys(problems), key=lambda problem: (problem.at.option, problem.at))
    source = text.splitlines()
    lines = [line for problem in ordered[:MAX_PROBLEMS] for line in _diagnostic(path, source, problem)]
    if len(ordered) > MAX_PROBLEMS:
        lines.append(f"{path}: and {len(ordered) - MAX_PROBLEMS} more")
    return SpecError("\n".join(map(printable, lines)))


def refuse_file(path: object, message: str) -> SpecError:
    """An error about a file as a whole."""
    return SpecError(printable(f"{path}: error: {message}"))


def _diagnostic(path: str, source: Sequence[str], problem: Problem) -> Iterator[str]:
    at = problem.at
    if at.option:
        yield f"{path}: error: {problem.message}"
        yield from _excerpt("", at.option, problem)
    else:
        yield f"{path}:{at.line}:{at.column}: error: {problem.message}"
        yield from _excerpt(f"{at.line} ", source[at.line - 1], problem) if at.line <= len(source) else ()
    yield from (f"  {note}" for note in problem.notes)


def _excerpt(margin: str, line: str, problem: Problem) -> Iterator[str]:
    start = max(0, problem.at.column - _EXCERPT)
    yield f"  {margin}| {line[start : start + 2 * _EXCERPT]}".rstrip()
    yield f"  {' ' * len(margin)}| {' ' * (problem.at.column - 1 - start)}^ {problem.label}".rstrip()


def printable(text: str) -> str:
    """`text` on one line with no control characters, one character for one so that columns keep their place."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)


def clipped(text: str) -> str:
    """What a user wrote, short enough to quote."""
    return text if len(text) <= 40 else f"{text[:37]}..."
