"""The checks take longer than a small kernel runs, so each kind of call goes through them once."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled

from fmhagen.runtime.call.route import are_plain
from fmhagen.runtime.call.tensors import TMA_ALIGNMENT, Tensors

T = TypeVar("T")
U = TypeVar("U")
Options = TypeVar("Options", bound=tuple[Any, ...])
Guard = Callable[..., bool]
Shapes = Sequence[tuple[int, ...]]  # of a call's tensors, in their order
Resize = Callable[[Tensors, Shapes], T | None]
_MOST_KEYS = 1024
_MOST_ALIKE = 32  # under one key: on each GPU, of each type, or with other strides
_shape_of = operator.attrgetter("shape")


class Prepared(NamedTuple, Generic[T]):
    """What was worked out for a call. `resize` gives the same for another of its kind, or declines with None."""

    value: T
    resize: Resize[T] | None = None

    def then(self, step: Callable[[T], U]) -> "Prepared[U]":
        resize = self.resize

        def resized(given: Tensors, shapes: Shapes) -> U | None:
            value = resize and resize(given, shapes)
            return None if value is None else step(value)

        return Prepared(step(self.value), resize and resized)


class Memo(Generic[T]):
    """Calls are of one kind if they share their options, and their tensors' keys, types, devices and ranks.

    A call is warm if an earlier one differed only in its tensors' values, and in addresses that align alike.
    """

    def __init__(self) -> None:
        self._warm: dict[object, list[tuple[object, Guard, object, T]]] = {}  # by outline: a hash of kind and shapes
        self._kinds: dict[object, list[tuple[Guard, Resize[T]]]] = {}  # by the options and keys
        self._seen: set[int] = set()  # the outlines that were resized to

    def recall(self, work_out: Callable[[Tensors, Options], Prepared[T]], given: Tensors, options: Options) -> T:
        """The value of `work_out(given, options)`."""
        return self.if_plain(work_out, given, options) or work_out(given, options).value

    def if_plain(
        self, work_out: Callable[[Tensors, Options], Prepared[T]], given: Tensors, options: Options
    ) -> T | None:
        """None unless the tensors are plain. A guard compares all that decides this, and only plain kinds are kept."""
        tensors = given.values()
        try:
            # The options' types count, as True == 1. Reading the shapes stops a nested tensor, which aborts a guard.
            kind = (work_out, is_grad_enabled(), options, *map(type, options), *given)
            shapes = [*map(_shape_of, tensors)]
            outline = hash((kind, *shapes))
        except (AttributeError, RuntimeError, TypeError):  # the checks will name the argument to blame
            return work_out(given, options).value if are_plain(given) else None
        for its_kind, guard, placement, known in self._warm.get(outline, ()):
            if its_kind == kind and guard(*tensors) and _placement(given) == placement:
                return known

        for guard, resize in self._kinds.get(kind, ()):
            if guard(*tensors) and (value := resize(given, shapes)) is not None:
                if self._is_repeated(outline):  # many shapes never are, and would not repay a guard
                    _keep(self._warm, outline, (kind, _guard_of(tensors, exact=True), _placement(given), value))
                return value

        if not are_plain(given):
            return None
        prepared = work_out(given, options)
        if not given["q"].is_meta:  # whose addresses tell nothing
            _keep(self._warm, outline, (kind, _guard_of(tensors, exact=True), _placement(given), prepared.value))
            if prepared.resize and prepared.resize(given, shapes) is not None:
                _keep(self._kinds, kind, (_guard_of(tensors, exact=False), prepared.resize))
        return prepared.value

    def clear(self) -> None:
        self._warm.clear()
        self._kinds.clear()
        self._seen.clear()

    def _is_repeated(self, outline: int) -> bool:
        if outline in self._seen:
            return True
        if len(self._seen) >= _MOST_KEYS:
            self._seen.clear()
        self._seen.add(outline)
        return False


def _keep(table: dict[object, list[U]], key: object, entry: U) -> None:
    if len(table) >= _MOST_KEYS:
        table.clear()
    table[key] = [entry, *table.get(key, [])[: _MOST_ALIKE - 1]]


def _placement(given: Tensors) -> object:
    """Whether v may be k, and how each tensor is aligned."""
    shared = "v" in given and given["v"].data_ptr() == given["k"].data_ptr()
    return shared, [tensor.data_ptr() % TMA_ALIGNMENT for tensor in given.values()]


def _guard_of(tensors: Collection[Tensor], exact: bool) -> Guard:
    """Dynamo's guard compares type, dispatch keys, dtype, device, rank and requires_grad far faster than Python.

    An `exact` one compares extents and strides too. It overlooks some dispatch modes, so it cannot stand in for
    `is_quiet`. One guard never passes a tensor twice.
    """
    if len(set(map(id, tensors))) < len(tensors):
        guards = [_guard_of([tensor], exact) for tensor in tensors]
        return lambda *others: all(map(operator.call, guards, others))
    sizes: list[list[Any]] = [list(each.shape) if exact else [None] * each.dim() for each in tensors]
    strides = [list(each.stride()) for each in tensors] if exact else sizes
    new = cast(Any, torch._C._dynamo.guards.TensorGuards)  # its stub leaves out the tensors
    return cast(Guard, new(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check)
