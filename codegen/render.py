"""Writes a plan down as the text of a module."""

import functools
import json
from pathlib import Path

import jinja2

from .explain import describe
from .link import link
from .plan.model import Plan

_TENSOR_NAMES = {"out": "mO", "lse": "mLSE", "row_max": "mRowMax", "row_sum": "mRowSum"}


def render(plan: Plan) -> str:
    """The module for `plan`, less the header that names its spec. Nothing that a user typed as text reaches it."""
    return link(_environment().get_template(f"{plan.family}/module.py.j2").render(plan=plan))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(describe=describe, cute_name=_cute_name, quoted=json.dumps)
    return environment


def _cute_name(tensor: str) -> str:
    return _TENSOR_NAMES.get(tensor, f"m{tensor.upper()}")
