"""A generated module as the runtime sees it: text, and an interface that is read without running any of it."""

import ast
import copy
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pydantic

from fmhagen.runtime import format_1
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Interface


@dataclass(frozen=True)
class Origin:
    """What a module was made from, as two digests."""

    spec: str
    generator: str


@dataclass(frozen=True)
class Module:
    name: str
    text: str
    digest: str  # its identity: see `digest_of`
    interface: Interface
    constants: Mapping[str, int]  # the whole numbers at its top level
    origin: Origin | None = None
    file: Path | None = field(default=None, compare=False)  # where its user would read it

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        try:
            tree = ast.parse(text)
            assigned = _assignments(tree)
            interface = Interface.model_validate(_read_interface(assigned))
        except pydantic.ValidationError as error:
            raise KernelError(f"{name} has an INTERFACE that this fmhagen cannot run: {first_fault(error)}") from None
        except (SyntaxError, TypeError, ValueError) as error:
            raise KernelError(f"{name} is not a module that `fmhagen build` wrote: {error}") from None
        values = {name: node.value for name, node in assigned.items() if isinstance(node, ast.Constant)}
        constants = {name: value for name, value in values.items() if isinstance(value, int)}
        return cls(name, text, _digest(text, tree), interface, constants)


def digest_of(text: str) -> str:
    """A module's identity: its code, without comments, docstrings or layout. Other text stands for itself."""
    try:
        return _digest(text, ast.parse(text))
    except (SyntaxError, ValueError):
        return format_1.digest(text)


def file_stem(name: str) -> str:
    """A kernel's name, cut down to what is safe in a file's name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:64]


def first_fault(error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))


def _digest(text: str, tree: ast.Module) -> str:
    match _assignments(tree).get("INTERFACE"):
        case ast.Dict(keys=keys) if any(getattr(key, "value", None) == "arguments" for key in keys):
            words: list[str] = []
            _spell(tree, words)
            return hashlib.sha256(" ".join(words).encode(errors="backslashreplace")).hexdigest()
    return format_1.digest(text)


def _spell(node: object, words: list[str]) -> None:
    """Bundles and records store the result, so it must be the same in every Python, which `ast.dump` is not.

    Newer ones add fields that are empty for this code, and may leave empty strings among an f-string's parts.
    """
    if isinstance(node, ast.Constant):
        words.append(ascii(node.value))
    elif isinstance(node, ast.JoinedStr):
        _spell(["f(", *(part for part in node.values if getattr(part, "value", None) != ""), ")"], words)
    elif isinstance(node, ast.AST):
        words.append(type(node).__name__)
        for name in node._fields:
            if value := getattr(node, name, None):
                words.append(name)
                _spell(value, words)
        words.append(")")
    elif isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):  # a docstring
                _spell(item, words)
    else:
        words.append(ascii(node))


def _assignments(tree: ast.Module) -> dict[str, ast.expr]:
    return {
        target.id: statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _read_interface(assigned: Mapping[str, ast.expr]) -> object:
    class Inline(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return assigned.get(node.id, node)

    if "INTERFACE" not in assigned:
        raise ValueError("it has no INTERFACE")
    return ast.literal_eval(Inline().visit(copy.deepcopy(assigned["INTERFACE"])))
