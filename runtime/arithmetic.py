"""The whole-number formulas in which a module gives the extents of its scratch memory. They are never run as code."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping

Formula = Callable[[Mapping[str, int]], int]

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "ceil_div": ceil_div}


@functools.lru_cache(maxsize=256)
def formula(text: str, names: frozenset[str]) -> Formula:
    """A ValueError unless it uses only whole numbers, `names`, + - * //, min, max and ceil_div."""

    def fold(step: Callable[[int, int], int], *operands: ast.expr) -> Formula:
        first = read(operands[0]) if len(operands) == 2 else fold(step, *operands[:-1])
        last = read(operands[-1])
        return lambda sizes: step(first(sizes), last(sizes))

    def read(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(value=int(value)):
                return lambda sizes: value
            case ast.Name(id=name) if name in names:
                return operator.itemgetter(name)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return fold(_OPERATORS[type(sign)], left, right)
            case ast.Call(ast.Name(id=name), [_, _, *more] as operands, []) if name in _FUNCTIONS:
                if name != "ceil_div" or not more:
                    return fold(_FUNCTIONS[name], *operands)
        raise ValueError(f"the size {text!r} cannot use {ast.unparse(node)}")

    try:
        return read(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(f"the size {text!r} is no formula") from None
