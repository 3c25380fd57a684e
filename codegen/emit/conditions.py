"""A mask's condition as code: for one query and one key, and for bounds on those of a whole tile."""

import json
import textwrap
from collections.abc import Callable

from ..model.attention import Attention
from ..spec.conditions import COMPARISONS, Label, Operation, Term

_LONGEST = 100
_CALLS = {"//": "floor_div", "%": "floor_mod", "abs": "whole_abs", "min": "cutlass.min", "max": "cutlass.max"}
_INFIX = {"and": "&", "or": "|"}
_ON_BOUNDS = {
    "+": "bounds_add({}, {})",
    "-": "bounds_sub({}, {})",
    "*": "bounds_mul({}, {})",
    "//": "bounds_div({}, {})",
    "%": "bounds_mod({}, {})",
    "neg": "bounds_neg({})",
    "abs": "bounds_abs({})",
    "min": "bounds_min({}, {})",
    "max": "bounds_max({}, {})",
    "<": "is_less({}, {})",
    ">": "is_less({1}, {0})",
    "<=": "negated(is_less({1}, {0}))",
    ">=": "negated(is_less({}, {}))",
    "==": "is_equal({}, {})",
    "!=": "negated(is_equal({}, {}))",
    "not": "negated({})",
    "and": "both_hold({}, {})",
    "or": "either_holds({}, {})",
}


def fields(a: Attention, side: str) -> list[str]:
    """Those of `Query` or `Key`: what the condition reads of that side."""
    return [name for own, name in map(_field, a.where_leaves) if own == side]


def pair_code(condition: Operation) -> str:
    """The body of a function."""
    return _statements(condition, _on_numbers)


def bounds_code(condition: Operation) -> str:
    return _statements(condition, lambda operation, parts: _ON_BOUNDS[operation.sign].format(*parts), "exactly({})")


def wrapped_text(text: str) -> str:
    """A string literal, in brackets if it needs several lines."""
    lines = textwrap.wrap(" ".join(text.split()), _LONGEST, drop_whitespace=False)
    return (
        json.dumps(lines[0])
        if len(lines) == 1
        else "\n".join(["(", *(f"        {json.dumps(x)}" for x in lines), "    )"])
    )


def _statements(condition: Operation, write: Callable[[Operation, list[str]], str], number: str = "{}") -> str:
    """Operands that would make a line too long get lines of their own."""
    lines: list[str] = []

    def code(term: Term) -> str:
        if not isinstance(term, Operation):
            return number.format(term) if isinstance(term, int) else ".".join(_field(term))
        parts = [code(operand) for operand in term.operands]
        while len(text := write(term, parts)) > _LONGEST:
            longest = parts.index(max(parts, key=len))
            lines.append(f"part_{len(lines)} = {parts[longest]}")
            parts[longest] = f"part_{len(lines) - 1}"
        return text

    result = code(condition)
    return "\n".join([*lines, f"return {result}"])


def _on_numbers(operation: Operation, parts: list[str]) -> str:
    sign, operands = operation.sign, operation.operands
    if all(isinstance(operand, int) for operand in operands):  # Python's numbers would not wrap round
        parts = [f"Int32({parts[0]})", *parts[1:]]
    if sign in _CALLS:
        return f"{_CALLS[sign]}({', '.join(parts)})"
    bare = [part.isidentifier() or not _binds_less(each, sign) for each, part in zip(operands, parts, strict=True)]
    parts = [part if is_bare else f"({part})" for part, is_bare in zip(parts, bare, strict=True)]
    return {"neg": f"-{parts[0]}", "not": f"~{parts[0]}"}.get(sign, f" {_INFIX.get(sign, sign)} ".join(parts))


def _binds_less(operand: Term, sign: str) -> bool:
    if not isinstance(operand, Operation) or operand.sign in _CALLS:
        return False
    return sign not in COMPARISONS and not (sign in _INFIX and operand.sign in (sign, "not"))


def _field(leaf: str | Label) -> tuple[str, str]:
    """A prefix keeps a user's name from hiding any other."""
    at, name = (leaf.at, f"label_{leaf.name}") if isinstance(leaf, Label) else (leaf, leaf)
    return "key" if at == "k_pos" else "query", name
