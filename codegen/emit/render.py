"""Writes a plan down as the text of a module."""

import functools
import json
from pathlib import Path

import jinja2

from ..model.plan import Plan
from ..report.explain import describe
from ..spec import expressions
from .link import link

_TENSOR_NAMES = {"out": "mO", "lse": "mLSE"}


def render(plan: Plan) -> str:
    """The module for `plan`, less the header that names its spec.

    A user's text never reaches it: a score is printed from its tree, and parameter names are plain identifiers.
    """
    return link(_environment().get_template(f"families/{plan.family}/module.py.j2").render(plan=plan))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # folding constants takes longer than it saves
    )
    environment.filters.update(describe=describe, cute_name=_cute_name, quoted=json.dumps)
    environment.filters.update(score_text=expressions.source, score_code=_score_code, has_numbers=_has_numbers)
    return environment


def _cute_name(tensor: str) -> str:
    if tensor.startswith("parameter_"):  # users' names may differ only in their underscores
        return f"mP{tensor[1:]}"
    return _TENSOR_NAMES.get(tensor, "m" + tensor.title().replace("_", ""))


def _score_code(expression: expressions.Expression) -> str:
    return expressions.source(_lowered(expression), function="score_{}", number="splat({})")


def _lowered(expression: expressions.Expression) -> expressions.Expression:
    """Division would call a slow routine. A prefix keeps users' parameters from hiding any name of the module."""
    if isinstance(expression, expressions.Apply):
        arguments = tuple(map(_lowered, expression.arguments))
        if expression.operation == "/":
            return expressions.Apply("*", (arguments[0], expressions.Apply("reciprocal", arguments[1:])))
        return expressions.Apply(expression.operation, arguments)
    return (
        f"head_{expression}" if isinstance(expression, str) and expression not in expressions.VARIABLES else expression
    )


def _has_numbers(expression: expressions.Expression) -> bool:
    return "splat(" in _score_code(expression)
