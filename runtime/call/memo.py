"""The checks take longer than a small kernel runs, so each kind of call goes through them once."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from fmhagen.runtime.call.tensors import TMA_ALIGNMENT as _ALIGNMENT
from fmhagen.runtime.call.tensors import Tensors

T = TypeVar("T")
Options = TypeVar("Options", bound=tuple[Any, ...])
_MOST_KINDS = 1024


class Memo(Generic[T]):
    """Two calls are of one kind if they differ only in their tensors' values, and in addresses that align alike."""

    def __init__(self) -> None:
        self._known: dict[object, T] = {}

    def recall(self, work_out: Callable[[Tensors, Options], T], given: Tensors, options: Options) -> T:
        """`work_out(given, options)`."""
        try:
            kind: object = (
                work_out,
                options,
                tuple(map(type, options)),  # as True == 1
                torch.is_grad_enabled(),
                "v" not in given or given["v"].data_ptr() == given["k"].data_ptr(),  # whether v may be k
                *[
                    (key, type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.data_ptr() % _ALIGNMENT)
                    for key, t in given.items()
                ],
            )
            known = self._known.get(kind)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # the checks will name the argument to blame
            kind = known = None
        if known is None:
            known = work_out(given, options)
            if len(self._known) >= _MOST_KINDS:
                self.clear()
            if kind is not None and not given["q"].is_meta:  # whose addresses tell nothing
                self._known[kind] = known
        return known

    def clear(self) -> None:
        self._known.clear()
