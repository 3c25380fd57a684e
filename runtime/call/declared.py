"""The named dimensions of a custom op's call, from which its sharding and its arithmetic follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import Argument, Sizes


class Declared(NamedTuple):
    inputs: Mapping[str, Argument]  # by key
    outputs: Sequence[Argument]  # those that the call returns
    score: str | None

    def sizes(self, given: Tensors) -> Sizes:
        """A tensor of the wrong rank says nothing here: the kernel's checks name it."""
        sizes: dict[str, int] = {}
        for key, argument in self.inputs.items():
            if key in given and given[key].dim() == len(argument.caller_dims):
                sizes = argument.sizes(given[key].shape) | sizes
        return sizes


Declare = Callable[[Tensors, Mapping[str, Any]], Declared]  # takes the op's tensors and its keywords
DECLARE: dict[Any, Declare] = {}  # for each op


def by_key(tensors: Sequence[Tensor], keys: str) -> dict[str, Tensor]:
    return dict(zip(keys.split("\n"), tensors, strict=True))
