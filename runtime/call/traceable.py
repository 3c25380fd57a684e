"""A loaded kernel as a user holds it: one that can be differentiated, traced as a custom op, copied and pickled."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from fmhagen.runtime.call import autograd, checks, gradients, ops, route
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.declared import Declared, by_key
from fmhagen.runtime.call.kernel import Call, Kernel, Result
from fmhagen.runtime.call.memo import Memo, Prepared
from fmhagen.runtime.call.tensors import DTYPES, Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.partial import Partial

# An op takes no objects. The key is a hash of the kernel's code, so a graph that torch has saved cannot name another.
_LOADED: dict[str, "TraceableKernel"] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceableKernel(Kernel):
    key: str
    normalized: bool
    reload: functools.partial[Kernel] = field(repr=False)  # in any process
    backward: Callable[[], BackwardKernel] | None = field(repr=False)  # loads it at the first call
    has_bias_gradient: bool = False
    _calls: Memo[Call] = field(default_factory=Memo, init=False, repr=False)

    def call(self, given: Tensors, scale: float | None, return_lse: bool, num_splits: int | None) -> Result:
        if route.is_quiet() and (call := self._calls.if_plain(self._prepare, given, (return_lse, num_splits))):
            result: Result = call(given, scale)
            return result
        options = {"key": self.key, "scale": scale, "return_lse": return_lse, "num_splits": num_splits}
        out, first, second = ops.call_op(torch.ops.fmhagen.launch, given, **options)
        if not self.normalized:
            return Partial(out, first, second)
        return (out, first) if return_lse else out

    def _prepare(self, given: Tensors, options: tuple[bool, int | None]) -> Prepared[Call]:
        autograd.refuse_lost_gradients(given)
        if not (self.backward and autograd.needing_gradient(given)):
            return self.recipe(given, options).then(self.bound)
        return_lse, num_splits = options
        bias = autograd.bias_needs_gradient(given)
        with torch.no_grad():
            launch = self.recipe(given, (return_lse or _saves_lse(self), num_splits)).then(self.bound)
        _backward_of(self, given, bias)
        keywords = {
            "key": self.key,
            "scale": None,
            "return_lse": return_lse,
            "num_splits": num_splits,
            "backward": True,
            "bias": bias,
        }
        kernel = None if given["q"].is_meta else self.backward
        step = autograd.Step(torch.ops.fmhagen.launch, tuple(given), keywords, kernel)
        return launch.then(functools.partial(autograd.differentiable, step=step))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reload.func, self.reload.args


def traceable(
    kernel: Kernel,
    key: str,
    reload: functools.partial[Kernel],
    backward: Callable[[], BackwardKernel] | None = None,
    has_bias_gradient: bool = False,
) -> TraceableKernel:
    own = {each.name: getattr(kernel, each.name) for each in fields(Kernel) if each.init}
    normalized, once = kernel.interface.normalized, functools.cache(backward) if backward else None
    _LOADED[key] = TraceableKernel(
        **own, key=key, normalized=normalized, reload=reload, backward=once, has_bias_gradient=has_bias_gradient
    )
    return _LOADED[key]


def loaded(key: str) -> TraceableKernel:
    if key not in _LOADED:
        raise KernelError(
            f"this graph calls the kernel {key}, which is not loaded: call fmhagen.load on its spec first"
        )
    return _LOADED[key]


@torch.library.custom_op("fmhagen::launch", mutates_args=())
def _launch(
    tensors: list[Tensor],
    keys: str,
    *,
    key: str,
    scale: float | None,
    return_lse: bool,
    num_splits: int | None,
    backward: bool = False,
    bias: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel, given = loaded(key), ops.received(tensors, keys)
    result = Kernel.call(kernel, given, scale, _returns_lse(kernel, given, return_lse, backward, bias), num_splits)
    results: tuple[Tensor, Tensor, Tensor] = ops.padded(result, 3)
    return results


@torch.library.custom_op("fmhagen::launch_backward", mutates_args=())
def _launch_backward(
    tensors: list[Tensor], keys: str, *, key: str, scale: float | None, num_splits: int | None, bias: bool = False
) -> gradients.Packed:
    given = ops.received(tensors, keys)
    found = gradients.launch(_backward_of(loaded(key), given, bias)(), given, scale, None)
    results: gradients.Packed = ops.padded(gradients.packed(found, given, bias), gradients.COUNT)
    return results


def _backward_of(kernel: TraceableKernel, given: Tensors, bias: bool) -> Callable[[], BackwardKernel]:
    if kernel.backward is None:
        raise checks.no_backward(kernel.interface, next((key for key in given if given[key].requires_grad), "an input"))
    if bias and not kernel.has_bias_gradient:
        raise checks.no_bias_gradient()
    return kernel.backward


def _returns_lse(kernel: TraceableKernel, given: Tensors, return_lse: bool, backward: bool, bias: bool) -> bool:
    if backward:
        _backward_of(kernel, given, bias)
    return return_lse or (backward and _saves_lse(kernel))


def _saves_lse(kernel: TraceableKernel) -> bool:
    return kernel.normalized and not kernel.interface.pointwise


@_launch.register_fake
def _(tensors: list[Tensor], keys: str, **options: Any) -> Any:
    given = by_key(tensors, keys)
    declared = _declare(given, options)
    sizes = declared.sizes(given)
    return ops.padded([given["q"].new_empty(out.shape(sizes), dtype=DTYPES[out.dtype]) for out in declared.outputs], 3)


def _declare(given: Tensors, options: Mapping[str, Any]) -> Declared:
    kernel = loaded(options["key"])
    interface = kernel.interface
    backward, bias = options.get("backward", False), options.get("bias", False)
    return_lse = _returns_lse(kernel, given, options["return_lse"], backward, bias)
    checks.check_options(interface, return_lse, None)
    names = interface.outputs if return_lse or not interface.normalized else ["out"]
    inputs = checks.declarations(interface, given, kernel.spec_keys)
    return Declared(inputs, [interface.arguments[name] for name in names], (interface.score, interface.where))


ops.add_rules(_launch, _launch_backward, _declare)
