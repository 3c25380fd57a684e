"""Loaded kernels as a custom op, which is all that torch.compile and torch.export see of them.

Torch's dispatcher takes longer than a whole launch, so a call goes through the op only while it is being traced.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fmhagen.runtime.call.kernel import Kernel, Result
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.partial import Partial

# An op takes no objects. The key is a hash of the kernel's code, so a graph that torch has saved cannot name another.
_LOADED: dict[str, Kernel] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceableKernel(Kernel):
    key: str

    def __call__(self, q: Tensor, k: Tensor, v: Tensor | None = None, **options: Any) -> Result:
        if is_traced(q):
            return call_op(torch.ops.fmhagen.kernel, q, k, v, key=self.key, **options)
        return Kernel.__call__(self, q, k, v, **options)


def traceable(kernel: Kernel, key: str) -> TraceableKernel:
    _LOADED[key] = kernel
    return TraceableKernel(**{each.name: getattr(kernel, each.name) for each in fields(Kernel) if each.init}, key=key)


def is_traced(q: object) -> bool:
    return torch.compiler.is_compiling() or type(q) is FakeTensor


def call_op(op: Any, q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Result:
    """Put a call into the forms that an op's schema has, and its list of results back into the caller's."""
    out, parameters = options.pop("out", None), options.pop("parameters", None) or {}
    refuse_gradients({**parameters, "q": q, "k": k, "v": v, "sinks": options.get("sinks")})
    result, *statistics = op(q, k, v, list(parameters.values()), ",".join(parameters), **options)
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
            raise ValueError("out must have the shape, dtype and device of the result")
        result = out.copy_(result)
    if len(statistics) == 2:
        return Partial(result, statistics[0], statistics[1])
    return (result, statistics[0]) if statistics else result


def refuse_gradients(tensors: dict[str, Tensor | None]) -> None:
    """An op runs with gradients off, so the kernel's own check comes too late."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(f"{name} requires grad, and fmhagen has no backward: call it under torch.no_grad()")


def by_name(names: str, parameters: Iterable[Tensor]) -> dict[str, Tensor] | None:
    return dict(zip(names.split(","), parameters, strict=True)) if names else None


def as_list(result: Result) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def empty_results(q: Tensor, head_dim_v: int, dtype: torch.dtype, statistics: int) -> list[Tensor]:
    *batch, seq, heads, _ = q.shape
    rows = [q.new_empty((*batch, heads, seq), dtype=torch.float32) for _ in range(statistics)]
    return [q.new_empty((*batch, seq, heads, head_dim_v), dtype=dtype), *rows]


@torch.library.custom_op("fmhagen::kernel", mutates_args=())
def _kernel_op(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    parameters: list[Tensor],
    parameter_names: str,
    key: str,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    scale: float | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> list[Tensor]:
    result = _loaded(key)(
        q,
        k,
        v,
        scale=scale,
        return_lse=return_lse,
        sinks=sinks,
        parameters=by_name(parameter_names, parameters),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_k=seqlens_k,
        page_table=page_table,
        num_splits=num_splits,
    )
    return as_list(result)


@_kernel_op.register_fake
def _(
    q: Tensor, k: Tensor, v: Any, parameters: Any, names: str, key: str, *tensors: Any, **options: Any
) -> list[Tensor]:
    interface = _loaded(key).interface
    if not interface.normalized:
        return empty_results(q, interface.head_dim_v, torch.float32, statistics=2)
    return empty_results(q, interface.head_dim_v, q.dtype, statistics=int(options.get("return_lse", False)))


def _loaded(key: str) -> Kernel:
    if key not in _LOADED:
        raise KernelError(
            f"this graph calls the kernel {key}, which is not loaded: call fmhagen.load on its spec first"
        )
    return _LOADED[key]
