"""The derivative of a score, as another expression. Beside a score's own functions it may call `sign`."""

from collections.abc import Callable

from .expressions import Apply, Expression


def derivative(expression: Expression, name: str) -> Expression:
    """By the chain rule. What does not depend on `name` drops out, and so can bring no NaN."""
    if not isinstance(expression, Apply):
        return float(expression == name)
    partials = _PARTIALS[expression.operation](expression, *expression.arguments)
    total: Expression = 0.0
    for partial, argument in zip(partials, expression.arguments, strict=True):
        total = _plus(total, _times(partial, derivative(argument, name)))
    return total


def _plus(x: Expression, y: Expression) -> Expression:
    if x == 0.0 or y == 0.0:
        return y if x == 0.0 else x
    return Apply("-", (x, *y.arguments)) if isinstance(y, Apply) and y.operation == "neg" else Apply("+", (x, y))


def _times(x: Expression, y: Expression) -> Expression:
    if x == 0.0 or y == 0.0:
        return 0.0
    if x == 1.0 or y == 1.0:
        return y if x == 1.0 else x
    return _negative(y) if x == _MINUS_ONE else Apply("*", (x, y))


def _negative(x: Expression) -> Expression:
    return x.arguments[0] if isinstance(x, Apply) and x.operation == "neg" else Apply("neg", (x,))


def _over(x: Expression, y: Expression) -> Expression:
    return Apply("/", (x, y))


def _above(x: Expression, y: Expression) -> Expression:
    """1 where x is the larger, 0 where y is, and a half at a tie."""
    return _plus(0.5, _times(0.5, Apply("sign", (Apply("-", (x, y)),))))


_MINUS_ONE = _negative(1.0)
# From an operation's result and arguments to its derivative by each argument.
_PARTIALS: dict[str, Callable[..., tuple[Expression, ...]]] = {
    "+": lambda result, x, y: (1.0, 1.0),
    "-": lambda result, x, y: (1.0, _MINUS_ONE),
    "*": lambda result, x, y: (y, x),
    "/": lambda result, x, y: (_over(1.0, y), _negative(_over(result, y))),
    "neg": lambda result, x: (_MINUS_ONE,),
    "abs": lambda result, x: (Apply("sign", (x,)),),
    "exp": lambda result, x: (result,),
    "log": lambda result, x: (_over(1.0, x),),
    "sqrt": lambda result, x: (_over(0.5, result),),
    "tanh": lambda result, x: (Apply("-", (1.0, _times(result, result))),),
    "min": lambda result, x, y: (_above(y, x), _above(x, y)),
    "max": lambda result, x, y: (_above(x, y), _above(y, x)),
}
