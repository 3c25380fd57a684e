"""The `where` condition of a mask function that a model wrote itself, found by calling it on symbols.

Whatever the function computes from one position alone is computed for each position, and becomes a label. Only the
steps that join a query with a key become text. So a prefix's length or a table's contents need no kernel of their own.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmhagen.integrations.transformers.rules import Frame, NoRuleError, holds

_LARGEST = 2**24  # a condition adds at most 65 numbers, so with these no sum wraps
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SIGNS = {"add": "+", "sub": "-", "floordiv": "//", "mod": "%"}
_OPERATORS = (*_SIGNS, "mul", "and", "or", "xor")
_ALIASES = {"logical_and": "and", "logical_or": "or", "logical_not": "invert", "remainder": "mod"}
_ELEMENTWISE = ("div", "floor_divide", "minimum", "maximum", "clamp", "where")


class _Symbol:
    """Python's operators, and torch's functions of the same meaning, all end in `_apply`."""

    def __bool__(self) -> NoReturn:
        raise NoRuleError("a symbol has no one value")

    @classmethod
    def __torch_function__(cls, function: Any, _: object, arguments: tuple[Any, ...], options: Any = None) -> "_Symbol":
        name = function.__name__.strip("_")
        if name == "getitem":
            return _look_up(*arguments)
        if options and name not in _ELEMENTWISE:
            raise NoRuleError(f"{name} has options")
        return _apply(_ALIASES.get(name, name), functools.partial(function, **options or {}), *arguments)

    def abs(self) -> "_Symbol":
        return _apply("abs", torch.abs, self)


@dataclass(frozen=True, eq=False)
class _Known(_Symbol):
    """A value for each row of the batch, and for each query or each key if `at` says so."""

    frame: Frame
    at: str | None
    values: Tensor
    is_position: bool = False


@dataclass(frozen=True, eq=False)
class _Text(_Symbol):
    text: str
    is_condition: bool


def _method(name: str, reflected: bool = False) -> Callable[..., _Symbol]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: _apply(name, function, *(operands[::-1] if reflected else operands))


for _name in (*_OPERATORS, *_COMPARISONS, "neg", "abs", "invert"):
    setattr(_Symbol, f"__{_name}__", _method(_name))
for _name in _OPERATORS:
    setattr(_Symbol, f"__r{_name}__", _method(_name, reflected=True))


def condition_of(function: Callable[..., Any], frame: Frame) -> str:
    if frame.positions is None:
        queries = torch.arange(frame.q_length, device=frame.device)[None] + frame.q_offset
    else:
        queries = frame.positions
    batch = _Known(frame, None, torch.arange(frame.batch, device=frame.device)[:, None])
    q, k = (
        _Known(frame, at, each, frame.positions is None) for at, each in (("q_pos", queries), ("k_pos", frame.keys()))
    )
    try:
        return _condition(function(batch, _Known(frame, None, batch.values * 0), q, k))  # all heads get head 0's mask
    except (TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
        raise NoRuleError("the function does more than a condition can") from error


def _apply(name: str, function: Callable[..., Tensor], *operands: Any) -> _Symbol:
    if any(isinstance(each, Tensor) and each.dim() for each in operands):
        raise NoRuleError("a tensor is not indexed")
    if _is_one_sided(operands) and name in (*_OPERATORS, *_COMPARISONS, *_ELEMENTWISE, "neg", "abs", "invert"):
        return _computed(function, operands)
    match name, operands:
        case "and" | "or", (left, right):
            return _Text(f"({_condition(left)} {name} {_condition(right)})", True)
        case "invert", (operand,):
            return _Text(f"(not {_condition(operand)})", True)
        case _, (left, right) if name in _COMPARISONS:
            left, right = _numbers(left, right, flags=True)
            return _Text(f"{left} {_COMPARISONS[name]} {right}", True)
        case "add" | "sub", (left, right):
            left, right = _numbers(left, right, cancels=name == "sub")
            return _Text(f"({left} {_SIGNS[name]} {right})", False)
        case "floordiv" | "mod", (left, int(right)) if right > 0:
            return _Text(f"({_number(left)} {_SIGNS[name]} {_number(right)})", False)
        case "neg" | "abs", (operand,):
            return _Text(f"{'-' if name == 'neg' else name}({_number(operand)})", False)
    raise NoRuleError(f"a condition has no {name}")


def _is_one_sided(operands: tuple[Any, ...]) -> bool:
    sides = {each.at for each in operands if isinstance(each, _Known)} - {None}
    return len(sides) <= 1 and not any(isinstance(each, _Text) for each in operands)


def _computed(function: Callable[..., Tensor], operands: tuple[Any, ...]) -> _Known:
    known = [each for each in operands if isinstance(each, _Known)]
    values = function(*(each.values if isinstance(each, _Known) else each for each in operands))
    return _Known(known[0].frame, next((each.at for each in known if each.at), None), values)


def _look_up(table: Tensor, index: Any) -> _Known:
    index = index if isinstance(index, tuple) else (index,)
    if len(index) != table.dim() or not _is_one_sided(index) or not all(isinstance(n, _Known | int) for n in index):
        raise NoRuleError("the table has more than one number for a position")
    return _computed(lambda *places: table[places], index)


def _condition(operand: object) -> str:
    if isinstance(operand, _Text) and operand.is_condition:
        return operand.text
    if isinstance(operand, _Known) and operand.values.dtype is torch.bool:
        return _label(operand)
    raise NoRuleError("this is no condition")


def _numbers(left: object, right: object, cancels: bool = True, flags: bool = False) -> tuple[str, str]:
    """The kernel counts positions from the first key that it gets, which leaves only their difference as it was."""
    if isinstance(left, _Known) and isinstance(right, _Known):
        if cancels and left.is_position and right.is_position:
            return f"{left.at}", f"{right.at}"
        if flags and left.values.dtype is right.values.dtype is torch.bool:
            return _label(left), _label(right)
    return _number(left), _number(right)


def _number(operand: object) -> str:
    match operand:
        case _Text(text, False):
            return text
        case int() if abs(operand) <= _LARGEST:
            return str(int(operand))
        case _Known(values=values) if values.dtype in (torch.int32, torch.int64) and holds(values.abs() <= _LARGEST):
            return _label(operand)
    raise NoRuleError("this is no small whole number")


def _label(known: _Known) -> str:
    frame, values = known.frame, known.values
    if known.at == "q_pos":
        values = values[:, frame.rows().clamp(0, frame.q_length - 1)]
    values = values.int().expand(frame.batch, frame.kv_length)
    kept = (name for name, each in frame.labels.items() if holds(each == values))
    return f"{next(kept, None) or frame.label('own', values)}[{known.at or 'k_pos'}]"
