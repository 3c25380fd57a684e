"""A library is known by its module's code, so a module that was edited by hand must hold its whole kernel."""

import ast
from collections.abc import Iterator
from pathlib import Path

from fmhagen.runtime.errors import KernelError

# The DSL, whose version a library records, and the parts of the standard library that only compute.
_PACKAGES = {
    *("cutlass", "cuda", "__future__", "abc", "bisect", "collections", "contextlib", "copy", "dataclasses", "decimal"),
    *("enum", "fractions", "functools", "heapq", "itertools", "logging", "math", "numbers", "operator", "re", "string"),
    *("struct", "textwrap", "types", "typing", "typing_extensions", "warnings"),
}
_READERS = ("__import__", "eval", "exec", "open")


def check_whole(path: Path, text: str) -> None:
    """Refuses a module that takes code or values from elsewhere, as a change there would leave a stale library."""
    traced = [statement for statement in ast.parse(text).body if not _runs_only_as_a_program(statement)]
    for line, what in sorted(found for statement in traced for node in ast.walk(statement) for found in _outside(node)):
        raise KernelError(
            f"{path}:{line} {what}, and a change there would not compile the kernel again: write what it needs into "
            f'the module, or move the line under `if __name__ == "__main__":`'
        )


def _runs_only_as_a_program(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _outside(node: ast.AST) -> Iterator[tuple[int, str]]:
    match node:
        case ast.Import(names=names):
            yield from ((node.lineno, f"imports {each.name}") for each in names if _is_foreign(each.name))
        case ast.ImportFrom(module=name, level=level) if level or _is_foreign(name or ""):
            yield node.lineno, f"imports from {'.' * level}{name or ''}"
        case ast.Call(func=ast.Name(id=name)) if name in _READERS:
            yield node.lineno, f"calls {name}"


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] not in _PACKAGES
