"""Makes a rendered module self-contained: copies in the `device/` helpers that it reaches, and writes its imports."""

import ast
import functools
import re
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DEVICE = Path(__file__).parents[1] / "device"
IMPORTS_MARK = "# <imports>\n"
HELPERS_HEADING = "# Helpers, copied from fmhagen's codegen/device/.\n"


@dataclass(frozen=True, order=True)
class Import:
    module: str
    member: str  # empty for `import module`
    alias: str


@dataclass(frozen=True)
class Library:
    helpers: dict[str, str]  # the text of each top-level function, class and constant, in the order of copying
    imports: dict[str, Import]


def link(body: str) -> str:
    """`body` with its imports in place of `IMPORTS_MARK` and its helpers at the end."""
    library = _library()
    reached: set[str] = set()
    pending = set(_free_names(body))
    while pending:
        name = pending.pop()
        reached.add(name)
        if name in library.helpers:
            pending |= _uses(name) - reached
    imports = _import_block([source for name, source in library.imports.items() if name in reached])
    helpers = [text for name, text in library.helpers.items() if name in reached]
    return "\n\n".join([body.replace(IMPORTS_MARK, imports), HELPERS_HEADING, *helpers])


@functools.cache
def _library() -> Library:
    library = Library({}, {})
    for path in sorted(DEVICE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.splitlines(keepends=True)
        for node in ast.parse(source).body:
            library.imports.update(_imports(node))
            if name := _defined_name(node):
                if name in library.helpers:
                    raise RuntimeError(f"two device helpers are named {name}")
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                text = re.sub(r"  # type: ignore\S*", "", "".join(lines[first - 1 : node.end_lineno]))
                library.helpers[name] = text
    return library


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


@functools.cache
def _uses(helper: str) -> frozenset[str]:
    return _free_names(_library().helpers[helper])


def _free_names(source: str) -> frozenset[str]:
    """The global names that `source` reads and does not define. Walking the `ast` for them takes four times as long."""
    module = symtable.symtable(source, "<module>", "exec")
    return frozenset(_globals(module) - {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned()})


def _globals(scope: symtable.SymbolTable) -> set[str]:
    if isinstance(scope, symtable.Function):
        names = set(scope.get_globals())
    else:
        names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_globals, scope.get_children()))


def _imports(node: ast.stmt) -> Iterator[tuple[str, Import]]:
    """The names that `node` imports from outside `device/`."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name, Import(alias.name, "", alias.asname or "")
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        for alias in node.names:
            yield alias.asname or alias.name, Import(node.module, alias.name, alias.asname or "")


def _import_block(imports: list[Import]) -> str:
    """In isort's order. Annotations are left unevaluated because they name helpers that come later."""
    standard = [source for source in imports if source.module.partition(".")[0] in sys.stdlib_module_names]
    others = [source for source in imports if source not in standard]
    sections = ["from __future__ import annotations\n", _import_lines(standard), _import_lines(others)]
    return "\n".join(filter(None, sections))


def _import_lines(imports: list[Import]) -> str:
    whole, members = [], defaultdict(list)
    for source in sorted(imports):
        renamed = f" as {source.alias}" if source.alias else ""
        if source.member:
            members[source.module].append(source.member + renamed)
        else:
            whole.append(f"import {source.module}{renamed}\n")
    return "".join([*whole, *(f"from {module} import {', '.join(names)}\n" for module, names in members.items())])
