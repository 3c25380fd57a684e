"""The helpers in `device/`, read as text and cut into the pieces that a module may or may not need."""

import ast
import functools
import re
import symtable
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

DEVICE = Path(__file__).parents[1] / "device"


@dataclass(frozen=True, order=True)
class Import:
    module: str
    member: str  # empty for `import module`
    alias: str


@dataclass(frozen=True)
class Helper:
    """A function, a constant, or a class with all that it inherits from other helpers."""

    head: str  # of a class, what comes before its fields; of the others, everything
    fields: Mapping[str, str] = field(default_factory=dict)
    methods: Mapping[str, str] = field(default_factory=dict)

    def text(self, attributes: set[str]) -> str:
        """With only the methods that are named among `attributes`, and those that Python calls itself."""
        kept = [text for name, text in self.methods.items() if name in attributes or name.startswith("__")]
        body = "\n".join(filter(None, ["".join(self.fields.values()), *kept]))
        if self.head.endswith(":\n"):
            return self.head + (body or "    pass\n")
        return f"{self.head}\n{body}" if body else self.head


@dataclass(frozen=True)
class Library:
    helpers: dict[str, Helper]  # by name, in the order of copying
    imports: dict[str, Import]


@dataclass(frozen=True)
class Uses:
    defined: frozenset[str]
    names: frozenset[str]  # global, read and not defined
    attributes: frozenset[str]


@functools.cache
def library() -> Library:
    found = Library({}, {})
    for path in sorted(DEVICE.rglob("*.py")):
        source = re.sub(r"  # type: ignore\S*", "", path.read_text(encoding="utf-8"))
        lines, classes = source.splitlines(keepends=True), dict[str, type]()
        for node in ast.parse(source).body:
            found.imports.update(_imports(node))
            if name := _defined_name(node):
                if name in found.helpers:
                    raise RuntimeError(f"two device helpers are named {name}")
                helper = _class(node, lines, classes) if isinstance(node, ast.ClassDef) else Helper(_text(node, lines))
                found.helpers[name] = helper
    return found


@functools.lru_cache(maxsize=1024)
def uses(source: str) -> Uses:
    module = symtable.symtable(source, "<module>", "exec")
    defined = frozenset(symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned())
    attributes = frozenset(node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return Uses(defined, frozenset(_globals(module) - defined), attributes)


def _class(node: ast.ClassDef, lines: list[str], classes: dict[str, type]) -> Helper:
    """A class takes in the members of its bases from the same file, so that a module shows one class and no variants.

    `classes` has a stand-in for each earlier class of the file, so that Python says which member prevails.
    """
    bases = [classes[base.id] for base in node.bases if isinstance(base, ast.Name) and base.id in classes]
    classes[node.name] = type(node.name, tuple(bases), {"node": node})
    lineage: list[ast.ClassDef] = [vars(each)["node"] for each in classes[node.name].__mro__[-2::-1]]
    inherited = {name: member for each in lineage for member in each.body if (name := _defined_name(member))}

    docstring = _text(node.body[0], lines) if ast.get_docstring(node) else ""
    head = "".join(lines[_first_line(node) - 1 : node.lineno - 1])
    head += re.sub(r"\w+(?=[(:])", node.name, lines[lineage[0].lineno - 1], count=1)
    methods = {name: _text(m, lines) for name, m in inherited.items() if isinstance(m, ast.FunctionDef)}
    fields = {name: _text(m, lines) for name, m in inherited.items() if name not in methods}
    return Helper(head + docstring, fields, methods)


def _text(node: ast.stmt, lines: list[str]) -> str:
    return "".join(lines[_first_line(node) - 1 : node.end_lineno])


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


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
