"""The grammar of `softmax.score`: arithmetic over a few names. An expression is parsed into a tree, and never run."""

import ast
import difflib
import math
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

VARIABLES = ("score", "q_pos", "k_pos", "head")
FUNCTIONS = {"abs": 1, "exp": 1, "log": 1, "sqrt": 1, "tanh": 1, "min": 2, "max": 2}  # and their argument counts
MAX_LENGTH = 200

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "neg": 3}
_FLOAT32_MAX = 3.4028234e38


@dataclass(frozen=True)
class Apply:
    """`operation` is one of + - * /, "neg", or a name in FUNCTIONS."""

    operation: str
    arguments: tuple["Expression", ...]


Expression = float | str | Apply
"""A number, the name of a variable or parameter, or an operation."""


class ScoreError(ValueError):
    def __init__(self, offset: int, message: str, label: str = "") -> None:
        super().__init__(message)
        self.offset, self.message, self.label = offset, message, label


def parse(text: str, parameters: Collection[str] = ()) -> Expression:
    """The tree of `text`, or a `ScoreError` with the offset of the fault."""
    if len(text) > MAX_LENGTH:
        raise ScoreError(0, f"a score may have {MAX_LENGTH} characters at most")
    if stray := re.search(r"[^A-Za-z0-9_+\-*/(),. \t\n]", text):
        raise ScoreError(stray.start(), f"{stray[0]!r} has no meaning in a score", "the operators are + - * /")
    line = re.sub(r"\s", " ", text)
    indent = len(line) - len(line.lstrip())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line.strip(), mode="eval")
        return _expression(tree.body, (*VARIABLES, *parameters))
    except SyntaxError as error:
        offset = error.offset - 1 if error.offset else len(line.strip())
        raise ScoreError(indent + offset, "the score is not an arithmetic expression") from None
    except ScoreError as error:
        raise ScoreError(indent + error.offset, error.message, error.label) from None


def names(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from names(argument)


def source(expression: Expression, name: str = "{}", function: str = "{}", number: str = "{}", above: int = 0) -> str:
    """The expression as text, with each name, function and number put through its format."""
    if not isinstance(expression, Apply):
        return (name if isinstance(expression, str) else number).format(expression)
    operation, rank = expression.operation, _PRECEDENCE.get(expression.operation, 0)
    # Floating point is not associative, so a right operand of equal rank keeps its brackets.
    parts = [source(a, name, function, number, rank + i if rank else 0) for i, a in enumerate(expression.arguments)]
    if not rank:
        return f"{function.format(operation)}({', '.join(parts)})"
    text = f"-{parts[0]}" if operation == "neg" else f" {operation} ".join(parts)
    return f"({text})" if rank < above else text


def _expression(node: ast.expr, known: tuple[str, ...]) -> Expression:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            if value > _FLOAT32_MAX or not math.isfinite(value):
                raise ScoreError(node.col_offset, "the number is too large for fp32")
            return float(value)
        case ast.Name(id=name):
            return _known(node, name, known, "name")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return Apply("neg", (_expression(operand, known),))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return Apply(_OPERATORS[type(op)], (_expression(left, known), _expression(right, known)))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            count = FUNCTIONS[_known(node, name, tuple(FUNCTIONS), "function")]
            if len(arguments) != count:
                raise ScoreError(node.col_offset, f"{name} takes {count} argument{'s' * (count > 1)}")
            return Apply(name, tuple(_expression(argument, known) for argument in arguments))
    raise ScoreError(node.col_offset, f"a score has only numbers, names, + - * / and {', '.join(FUNCTIONS)}")


def _known(node: ast.expr, name: str, known: tuple[str, ...], kind: str) -> str:
    if name in known:
        return name
    close = difflib.get_close_matches(name, known, n=1)
    label = f"did you mean `{close[0]}`?" if close else f"the {kind}s are {', '.join(known)}"
    raise ScoreError(node.col_offset, f"unknown {kind} `{name}` in the score", label)
