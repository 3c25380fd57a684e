"""A spec's two formulas, the score and the mask's condition, each with the names that it declares."""

import keyword
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ..spec import conditions, expressions
from ..spec.errors import Key, Refusal
from ..spec.schema import Spec
from .rules import refuse_if_set

T = TypeVar("T")


def read_score(spec: Spec) -> expressions.Expression | None:
    key, text, taken = ("softmax", "score"), spec.softmax.score, (*expressions.VARIABLES, *expressions.FUNCTIONS)
    parameters, constants = spec.softmax.parameters, spec.softmax.constants
    _check_free(("softmax", "parameters"), parameters, taken)
    _check_free(("softmax", "constants"), constants, (*taken, *parameters))
    score = _parsed(key, expressions.parse, text, (*parameters, *constants))
    used = set(() if score is None else expressions.names(score))
    _check_used(("softmax", "parameters"), parameters, key, used)
    _check_used(("softmax", "constants"), constants, key, used)
    if score is not None and "score" not in used:
        raise Refusal(key, "`softmax.score` must use `score`, the scaled product of query and key")
    if score == "score":
        refuse_if_set(key, text, "it leaves the score as it is")
    return score


def read_where(spec: Spec) -> conditions.Operation | None:
    key, labels = ("mask", "where"), spec.mask.labels
    _check_free(("mask", "labels"), labels, (*conditions.VARIABLES, *conditions.FUNCTIONS))
    where = _parsed(key, conditions.parse, spec.mask.where, labels)
    leaves = list(conditions.leaves(where)) if where else []
    _check_used(("mask", "labels"), labels, key, [leaf.name for leaf in leaves if isinstance(leaf, conditions.Label)])
    if where and not leaves:
        raise Refusal(key, "`mask.where` must use a position, the head or a label")
    return where


def _parsed(key: Key, parse: Callable[[str, Sequence[str]], T], text: str | None, names: Sequence[str]) -> T | None:
    try:
        return None if text is None else parse(text, names)
    except expressions.ScoreError as error:
        raise Refusal(key, error.message, label=error.label, offset=error.offset) from None


def _check_free(key: Key, names: Sequence[str], taken: Collection[str]) -> None:
    for index, name in enumerate(names):
        if name in taken or name in names[:index] or keyword.iskeyword(name):
            raise Refusal((*key, str(index)), f"the name `{name}` is taken", offset=0)


def _check_used(key: Key, names: Sequence[str], formula: Key, used: Collection[str]) -> None:
    for index, name in enumerate(names):
        if name not in used:
            raise Refusal((*key, str(index)), f"`{'.'.join(formula)}` does not use `{name}`", offset=0)
