"""The grammar of `mask.where`: a condition over whole numbers. Like a score, it is parsed into a tree and never run."""

import ast
import difflib
import functools
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .expressions import ScoreError

POSITIONS = ("q_pos", "k_pos")
VARIABLES = (*POSITIONS, "head")
FUNCTIONS = {"abs": 1, "min": 2, "max": 2}  # and their argument counts
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
MAX_LENGTH = 400

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_SIGNS = dict(zip((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), COMPARISONS, strict=True))
_HINTS = {"&": "write `and`", "|": "write `or`", "~": "write `not`", ".": "its numbers are whole"}
_MOST_OPERATIONS = 64
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Label:
    name: str
    at: str  # one of POSITIONS


@dataclass(frozen=True)
class Operation:
    sign: str  # an operator, "neg", a comparison, "and", "or", "not", or one of FUNCTIONS
    operands: tuple["Term", ...]


Term = int | str | Label | Operation
"""A number, one of VARIABLES, a label, or an operation. A condition is a comparison, or `and`, `or` or `not`."""


def parse(text: str, labels: Collection[str] = ()) -> Operation:
    """The tree of `text`, or a `ScoreError` with the offset of the fault."""
    if len(text) > MAX_LENGTH:
        raise ScoreError(0, f"a condition may have {MAX_LENGTH} characters at most")
    if stray := re.search(r"[^A-Za-z0-9_+\-*/%()\[\],<>=! \t\n]", text):
        raise ScoreError(stray.start(), f"{stray[0]!r} has no meaning in a condition", _HINTS.get(stray[0], ""))
    line = re.sub(r"\s", " ", text)
    indent = len(line) - len(line.lstrip())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line.strip(), mode="eval")
        if sum(isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call) for node in ast.walk(tree)) > _MOST_OPERATIONS:
            raise ScoreError(0, f"a condition may have {_MOST_OPERATIONS} operations at most")
        return _condition(tree.body, tuple(labels))
    except SyntaxError as error:
        offset = error.offset - 1 if error.offset else len(line.strip())
        hint = "equality is `==`" if re.search(r"(?<![<>=!])=(?!=)", line) else ""
        raise ScoreError(indent + offset, "the condition is not an expression", hint) from None
    except ScoreError as error:
        raise ScoreError(indent + error.offset, error.message, error.label) from None


def leaves(term: Term) -> Iterator[str | Label]:
    """The variables and labels, as often as they are used."""
    if isinstance(term, Operation):
        for operand in term.operands:
            yield from leaves(operand)
    elif not isinstance(term, int):
        yield term


def _condition(node: ast.expr, labels: tuple[str, ...]) -> Operation:
    match node:
        case ast.BoolOp(op=op, values=values):
            return _joined("and" if isinstance(op, ast.And) else "or", [_condition(each, labels) for each in values])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return Operation("not", (_condition(operand, labels),))
        case ast.Compare(left=left, ops=ops, comparators=others) if all(type(op) in _SIGNS for op in ops):
            terms = [_number(each, labels) for each in (left, *others)]
            return _joined("and", [Operation(_SIGNS[type(op)], (terms[i], terms[i + 1])) for i, op in enumerate(ops)])
    if isinstance(term := _number(node, labels), Label):
        return Operation("!=", (term, 0))
    raise ScoreError(node.col_offset, "this is a number, and a condition is needed", "compare it with something")


def _joined(sign: str, conditions: list[Operation]) -> Operation:
    return functools.reduce(lambda left, right: Operation(sign, (left, right)), conditions)


def _number(node: ast.expr, labels: tuple[str, ...]) -> Term:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            if value > _INT32_MAX:
                raise ScoreError(node.col_offset, "the number is too large for int32")
            return value
        case ast.Name(id=name) if name in labels:
            raise ScoreError(node.col_offset, f"the label `{name}` needs a position", f"{name}[q_pos] or {name}[k_pos]")
        case ast.Name(id=name):
            return _known(node, name, VARIABLES, "name")
        case ast.Subscript(value=ast.Name(id=name), slice=at):
            _known(node, name, labels, "label")
            if not isinstance(at, ast.Name) or at.id not in POSITIONS:
                raise ScoreError(at.col_offset, "a label is read at `q_pos` or at `k_pos`")
            return Label(name, at.id)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            term = _number(operand, labels)
            return -term if isinstance(term, int) else Operation("neg", (term,))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            sign, operands = _OPERATORS[type(op)], (_number(left, labels), _number(right, labels))
            if sign in ("//", "%") and isinstance(operands[1], int) and operands[1] < 1:
                raise ScoreError(right.col_offset, "a divisor must be 1 or more")
            return Operation(sign, operands)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            count = FUNCTIONS[_known(node, name, tuple(FUNCTIONS), "function")]
            if len(arguments) != count:
                raise ScoreError(node.col_offset, f"{name} takes {count} argument{'s' * (count > 1)}")
            return Operation(name, tuple(_number(argument, labels) for argument in arguments))
        case ast.BinOp(op=ast.Div()):
            raise ScoreError(node.col_offset, "a condition's numbers are whole", "divide with `//`")
    message = "a whole number is needed here"
    raise ScoreError(node.col_offset, message, f"of names, labels, + - * // % and {', '.join(FUNCTIONS)}")


def _known(node: ast.expr, name: str, known: tuple[str, ...], kind: str) -> str:
    if name in known:
        return name
    close = difflib.get_close_matches(name, known, n=1)
    listed = f"the {kind}s are {', '.join(known)}" if known else "list it in `labels`"
    message = f"unknown {kind} `{name}` in the condition"
    raise ScoreError(node.col_offset, message, f"did you mean `{close[0]}`?" if close else listed)
