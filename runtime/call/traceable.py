"""A loaded kernel as a user holds it: one that can be traced as a custom op, copied and pickled."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from fmhagen.runtime.call import checks, ops, route
from fmhagen.runtime.call.declared import Declared, by_key
from fmhagen.runtime.call.kernel import Kernel, Result
from fmhagen.runtime.call.tensors import DTYPES, Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.partial import Partial

# An op takes no objects. The key is a hash of the kernel's code, so a graph that torch has saved cannot name another.
_LOADED: dict[str, Kernel] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceableKernel(Kernel):
    key: str
    normalized: bool
    reload: functools.partial[Kernel] = field(repr=False)  # in any process

    def call(self, given: Tensors, scale: float | None, return_lse: bool, num_splits: int | None) -> Result:
        if route.is_quiet() and (recipe := self._recipes.if_plain(self.recipe, given, (return_lse, num_splits))):
            return self.run(recipe, given, scale)
        options = {"key": self.key, "scale": scale, "return_lse": return_lse, "num_splits": num_splits}
        out, first, second = ops.call_op(torch.ops.fmhagen.launch, given, **options)
        if not self.normalized:
            return Partial(out, first, second)
        return (out, first) if return_lse else out

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reload.func, self.reload.args


def traceable(kernel: Kernel, key: str, reload: functools.partial[Kernel]) -> TraceableKernel:
    _LOADED[key] = kernel
    own = {each.name: getattr(kernel, each.name) for each in fields(Kernel) if each.init}
    return TraceableKernel(**own, key=key, normalized=kernel.interface.normalized, reload=reload)


def loaded(key: str) -> Kernel:
    if key not in _LOADED:
        raise KernelError(
            f"this graph calls the kernel {key}, which is not loaded: call fmhagen.load on its spec first"
        )
    return _LOADED[key]


@torch.library.custom_op("fmhagen::launch", mutates_args=())
def _launch(
    tensors: list[Tensor], keys: str, *, key: str, scale: float | None, return_lse: bool, num_splits: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    results: tuple[Tensor, Tensor, Tensor] = ops.padded(
        loaded(key).call(ops.received(tensors, keys), scale, return_lse, num_splits), 3
    )
    return results


@_launch.register_fake
def _(tensors: list[Tensor], keys: str, **options: Any) -> Any:
    given = by_key(tensors, keys)
    declared = _declare(given, options)
    sizes = declared.sizes(given)
    return ops.padded([given["q"].new_empty(out.shape(sizes), dtype=DTYPES[out.dtype]) for out in declared.outputs], 3)


def _declare(given: Tensors, options: Mapping[str, Any]) -> Declared:
    kernel = loaded(options["key"])
    interface = kernel.interface
    checks.check_options(interface, options["return_lse"], None)
    names = interface.outputs if options["return_lse"] or not interface.normalized else ["out"]
    inputs = checks.declarations(interface, given, kernel.spec_keys)
    return Declared(inputs, [interface.arguments[name] for name in names], interface.score)


ops.add_rules(_launch, _declare)
