"""A function that is written line by line, for work in which loops and tables would take most of the time."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any


class Script:
    """It makes up every name in its text, and any other value comes in as a constant."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def function({', '.join(parameters)}):"]
        self._names = (f"x{number}" for number in itertools.count())
        self._constants: dict[str, Any] = {}
        self._known: dict[str, str] = {}

    def add(self, *lines: str) -> None:
        self._lines += (f"    {line}" for line in lines)

    def constant(self, value: object) -> str:
        self._constants[name := next(self._names)] = value
        return name

    def call(self, function: Callable[..., object], *arguments: object) -> str:
        return f"{self.constant(function)}{listed(arguments)}"

    def let(self, expression: str) -> str:
        """A name or a number for the expression, which is worked out once."""
        if expression.isalnum():
            return expression
        if expression not in self._known:
            self._known[expression] = next(self._names)
            self.add(f"{self._known[expression]} = {expression}")
        return self._known[expression]

    def unpack(self, expression: str, count: int) -> tuple[str, ...]:
        names = tuple(itertools.islice(self._names, count))
        self.add(f"{listed(names)} = {expression}")
        return names

    def require(self, *conditions: str) -> None:
        """The function gives None unless they hold."""
        self.add(*(f"if not ({condition}): return None" for condition in conditions))

    def returning(self, expression: str) -> Callable[..., Any]:
        self.add(f"return {expression}")
        exec(compile("\n".join(self._lines), "<fmhagen script>", "exec"), self._constants)
        function: Callable[..., Any] = self._constants["function"]
        return function


def listed(expressions: Iterable[object]) -> str:
    """As a tuple."""
    return f"({''.join(f'{each}, ' for each in expressions)})"
