"""The checks take longer than a small kernel runs, so each kind of call goes through them once."""

import operator
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled

from fmhagen.runtime.call.route import are_plain
from fmhagen.runtime.call.tensors import TMA_ALIGNMENT, Tensors

T = TypeVar("T")
Options = TypeVar("Options", bound=tuple[Any, ...])
Guard = Callable[..., bool]
_MOST_OUTLINES = 1024
_MOST_ALIKE = 32  # kinds of one outline: the same shapes on each GPU, or with other strides
_shape_of = operator.attrgetter("shape")


class Memo(Generic[T]):
    """Two calls are of one kind if they differ only in their tensors' values, and in addresses that align alike."""

    def __init__(self) -> None:
        self._known: dict[object, list[tuple[Guard, object, T]]] = {}

    def recall(self, work_out: Callable[[Tensors, Options], T], given: Tensors, options: Options) -> T:
        """`work_out(given, options)`."""
        return self.if_plain(work_out, given, options) or work_out(given, options)

    def if_plain(self, work_out: Callable[[Tensors, Options], T], given: Tensors, options: Options) -> T | None:
        """None unless the tensors are plain. A guard compares all that decides this, and only plain kinds are kept."""
        tensors = given.values()
        try:
            types = map(type, options)  # as True == 1
            outline = (work_out, is_grad_enabled(), *options, *types, *given, *map(_shape_of, tensors))
            alike = self._known.get(outline, [])
        except (AttributeError, RuntimeError, TypeError):  # the checks will name the argument to blame
            return work_out(given, options) if are_plain(given) else None
        for guard, placement, known in alike:
            if guard(*tensors) and _placement(given) == placement:
                return known
        if not are_plain(given):
            return None
        known = work_out(given, options)
        if len(self._known) >= _MOST_OUTLINES:
            self.clear()
        if not given["q"].is_meta:  # whose addresses tell nothing
            self._known[outline] = [(_guard_of(tensors), _placement(given), known), *alike[: _MOST_ALIKE - 1]]
        return known

    def clear(self) -> None:
        self._known.clear()


def _placement(given: Tensors) -> object:
    """Whether v may be k, and how each tensor is aligned."""
    shared = "v" in given and given["v"].data_ptr() == given["k"].data_ptr()
    return shared, [tensor.data_ptr() % TMA_ALIGNMENT for tensor in given.values()]


def _guard_of(tensors: Collection[Tensor]) -> Guard:
    """Dynamo's guard compares type, dispatch keys, dtype, device, layout and requires_grad far faster than Python.

    It overlooks some dispatch modes, so it cannot stand in for `is_quiet`. One guard never passes a tensor twice.
    """
    if len(set(map(id, tensors))) < len(tensors):
        guards = [_guard_of([tensor]) for tensor in tensors]
        return lambda *others: all(map(operator.call, guards, others))
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    new = cast(Any, torch._C._dynamo.guards.TensorGuards)  # its stub leaves out the tensors
    return cast(Guard, new(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check)
