"""Loaded kernels as a custom op, which is all that torch.compile and torch.export see of them.

Torch's dispatcher takes longer than a whole launch, so a call goes through the op only while it is being traced.
An op takes a call's tensors as one list, with their keys in one string, so its schema names none of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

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

    def call(self, given: Tensors, scale: float | None, return_lse: bool, num_splits: int | None) -> Result:
        if not is_traced(given.get("q")):
            return Kernel.call(self, given, scale, return_lse, num_splits)
        options = {"key": self.key, "scale": scale, "return_lse": return_lse, "num_splits": num_splits}
        out, first, second = call_op(torch.ops.fmhagen.launch, given, **options)
        if not self.normalized:
            return Partial(out, first, second)
        return (out, first) if return_lse else out


def traceable(kernel: Kernel, key: str) -> TraceableKernel:
    _LOADED[key] = kernel
    own = {each.name: getattr(kernel, each.name) for each in fields(Kernel) if each.init}
    return TraceableKernel(**own, key=key, normalized=kernel.interface.normalized)


def is_traced(q: object) -> bool:
    return torch.compiler.is_compiling() or type(q) is FakeTensor


def call_op(op: Any, given: Tensors, **options: Any) -> Sequence[Tensor]:
    """All of the op's results. It writes in no argument, so `out` costs a copy."""
    inputs = {key: tensor for key, tensor in given.items() if key != "out"}
    refuse_gradients(inputs)
    result, *others = op(list(inputs.values()), "\n".join(inputs), **options)
    if (out := given.get("out")) is not None:
        if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
            raise ValueError("out must have the shape, dtype and device of the result")
        result = out.copy_(result)
    return result, *others


def refuse_gradients(tensors: Mapping[str, Tensor | None]) -> None:
    """An op runs with gradients off, so the kernel's own check comes too late."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(f"{name} requires grad, and fmhagen has no backward: call it under torch.no_grad()")


def by_key(tensors: Sequence[Tensor], keys: str) -> dict[str, Tensor]:
    return dict(zip(keys.split("\n"), tensors, strict=True))


def padded(result: Result | Sequence[Tensor], count: int) -> Any:
    """An op returns a fixed number of tensors, some of them empty: a list of them crashes Inductor's C++ wrapper."""
    results = [result] if isinstance(result, Tensor) else list(result)
    return (*results, *(results[0].new_empty(0) for _ in range(count - len(results))))


@torch.library.custom_op("fmhagen::launch", mutates_args=())
def _launch_op(
    tensors: list[Tensor], keys: str, key: str, scale: float | None, return_lse: bool, num_splits: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    results: tuple[Tensor, Tensor, Tensor] = padded(
        loaded(key).call(by_key(tensors, keys), scale, return_lse, num_splits), 3
    )
    return results


@_launch_op.register_fake
def _(tensors: list[Tensor], keys: str, key: str, scale: Any, return_lse: bool, num_splits: Any) -> Any:
    interface, q = loaded(key).interface, by_key(tensors, keys)["q"]
    sizes = interface.arguments["q"].sizes(q.shape)
    names = interface.outputs if return_lse or not interface.normalized else ["out"]
    outputs = [interface.arguments[name] for name in names]
    return padded([q.new_empty(output.shape(sizes), dtype=DTYPES[output.dtype]) for output in outputs], 3)


def loaded(key: str) -> Kernel:
    if key not in _LOADED:
        raise KernelError(
            f"this graph calls the kernel {key}, which is not loaded: call fmhagen.load on its spec first"
        )
    return _LOADED[key]
