"""A custom op's arguments: the keys of its tensors, and the named dimensions that its rules follow from."""

import html
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import Argument, Sizes

_HARMLESS = string.ascii_letters + string.digits + " _.,+-*/()[]'"


class Declared(NamedTuple):
    inputs: Mapping[str, Argument]  # by key
    outputs: Sequence[Argument]  # those that the call returns
    formulas: Sequence[str | None]  # the score and the condition

    def sizes(self, given: Tensors) -> Sizes:
        """A tensor of the wrong rank says nothing here: the kernel's checks name it."""
        sizes: dict[str, int] = {}
        for key, argument in self.inputs.items():
            if key in given and given[key].dim() == len(argument.caller_dims):
                sizes = argument.sizes(given[key].shape) | sizes
        return sizes


Declare = Callable[[Tensors, Mapping[str, Any]], Declared]  # takes the op's tensors and its keywords
DECLARE: dict[Any, Declare] = {}  # for each op


def escaped(text: str) -> str:
    """Inductor pastes an op's strings into Python and C++ as they are. `html.unescape` gives the text back."""
    return "".join(each if each in _HARMLESS else f"&#{ord(each)};" for each in text)


def joined(keys: Iterable[str]) -> str:
    return "|".join(escaped(key) for key in keys)


def keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """As an op takes them."""
    return {name: escaped(value) if isinstance(value, str) else value for name, value in options.items()}


def split(keys: str) -> tuple[str, ...]:
    return tuple(map(html.unescape, keys.split("|")))


def by_key(tensors: Sequence[Tensor], keys: str) -> dict[str, Tensor]:
    return dict(zip(split(keys), tensors, strict=True))
