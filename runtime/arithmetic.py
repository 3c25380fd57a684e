"""The whole-number formulas in which a module gives the extents of its scratch memory.

Their text is never run. What runs is printed from their trees, which hold only numbers, known names and operators.
"""

import ast
import functools
from collections.abc import Callable, Mapping

Formula = Callable[[Mapping[str, int]], int]

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


@functools.lru_cache(maxsize=256)
def formula(text: str, names: frozenset[str]) -> Formula:
    """A ValueError unless it uses only whole numbers, `names`, + - * //, min, max and ceil_div."""
    code = printed(text, {name: f"sizes[{name!r}]" for name in names})
    function: Formula = eval(f"lambda sizes: {code}", {})
    return function


def printed(text: str, variables: Mapping[str, str]) -> str:
    """The formula as a Python expression, with what `variables` gives in place of each name."""

    def read(node: ast.expr) -> str:
        match node:
            case ast.Constant(value=int(value)):
                return str(int(value))
            case ast.Name(id=name) if name in variables:
                return variables[name]
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return f"({read(left)} {_OPERATORS[type(sign)]} {read(right)})"
            case ast.Call(ast.Name(id="ceil_div"), [total, size], []):
                return f"(-(-{read(total)} // {read(size)}))"
            case ast.Call(ast.Name(id="min" | "max" as name), [_, _, *_] as operands, []):
                return f"{name}({', '.join(map(read, operands))})"
        raise ValueError(f"the size {text!r} cannot use {ast.unparse(node)}")

    return read(_tree(text))


@functools.lru_cache(maxsize=256)
def _tree(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"the size {text!r} is no formula") from None
