"""What goes into a backward module and what comes out, as autograd and the backward ops hold them.

An op returns a fixed number of tensors: the gradients of q, k and any v, then those of the per-head tensors as the
columns of one, and then that of a bias if its keyword `bias` asks.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmhagen.runtime.call import checks, masks
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.declared import Declare, Declared
from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.interface import Argument

COUNT = 5
Packed = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_OPERANDS = ("q", "k", "v")
_PER_HEAD = ("sinks", "parameters[")
_RESULTS = ("out", "lse", "d_out", "d_lse")


def is_partial(results: Sequence[Tensor]) -> bool:
    return results[0].dtype is torch.float32


def has_statistics(results: Sequence[Tensor]) -> bool:
    """Pointwise weights have none, and their backward needs no result. What pads an op's results is not in fp32."""
    return len(results) > 1 and results[1].dtype is torch.float32


def normalized(results: Sequence[Tensor], incoming: Sequence[Tensor | None], dtype: torch.dtype) -> Tensors:
    """A call's results and their gradients, as the backward module takes them."""
    if not has_statistics(results):
        return {} if incoming[0] is None else {"d_out": incoming[0]}
    out, d_out = results[0], torch.zeros_like(results[0]) if incoming[0] is None else incoming[0]
    if not is_partial(results):
        given = {"out": out, "lse": results[1], "d_out": d_out}
        return given if incoming[1] is None else given | {"d_lse": incoming[1]}

    # A Partial is `out * sum` and `sum`, where sum = exp(lse - row_max).
    _, row_max, row_sum = results
    d_lse = (d_out * out).sum(-1).mT
    if incoming[2] is not None:
        d_lse = d_lse + incoming[2] * row_sum
    sums = row_sum.mT.unsqueeze(-1)
    out, d_out = (each.masked_fill(sums == 0, 0).to(dtype) for each in (out / sums, d_out * sums))
    return {"out": out, "lse": row_max + row_sum.log(), "d_out": d_out, "d_lse": d_lse.masked_fill(row_sum == 0, 0)}


def launch(kernel: BackwardKernel, given: Tensors, scale: float | None, deterministic: bool | None) -> Tensors:
    """Where V is K and no v is given, its gradient is added to k's."""
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
        if deterministic and "indices" in given and torch.is_deterministic_algorithms_warn_only_enabled():
            warnings.warn(str(checks.not_deterministic()), stacklevel=1)
            deterministic = False
    if "v" in given:
        return kernel.call(given, scale, deterministic)
    width = kernel.interface.head_dim_v
    found = kernel.call({**given, "v": given["k"][..., :width]}, scale, deterministic)
    found["k"][..., :width].add_(found.pop("v"))
    return found


def packed(found: Tensors, given: Tensors, bias: bool) -> list[Tensor]:
    operands, per_head = _keys(given)
    columns = [torch.stack([found[key] for key in per_head], dim=1)] if per_head else []
    return [*(found[key] for key in operands), *columns, *([found[masks.KEY]] if bias else [])]


def unpacked(results: Sequence[Tensor], given: Tensors, bias: bool) -> Tensors:
    operands, per_head = _keys(given)
    columns = {key: results[len(operands)].select(1, index) for index, key in enumerate(per_head)}
    last = {masks.KEY: results[len(operands) + bool(per_head)]} if bias else {}
    return dict(zip(operands, results, strict=False)) | columns | last


def like(given: Tensors, bias: bool) -> list[Tensor]:
    """What `packed` would give, with no values."""
    inputs = {key: given[key] for keys in _keys(given) for key in keys}
    found = {key: t.new_empty_strided(*Layout.ordered_as(t.shape, t.stride())) for key, t in inputs.items()}
    if bias:
        found[masks.KEY] = given[masks.KEY].new_empty(given[masks.KEY].shape)
    return packed(found, given, bias)


def declared(declare: Declare, given: Tensors, options: Mapping[str, Any]) -> Declared:
    """The tensors of a backward op, from the forward's."""
    inputs = {key: tensor for key, tensor in given.items() if key not in _RESULTS}
    forward = declare(inputs, {**options, "return_lse": False, "backward": True})
    operands, per_head = _keys(given)
    columns = [Argument("output", "fp32", ("heads_q", len(per_head)), "rows")] if per_head else []
    returned = dict(zip(("out", "lse"), forward.outputs, strict=False))
    results = {prefix + name: each for prefix in ("", "d_") for name, each in returned.items()}
    last = [forward.inputs[masks.KEY]] if options.get("bias") else []
    outputs = [*(forward.inputs[key] for key in operands), *columns, *last]
    return Declared({**forward.inputs, **results}, outputs, forward.formulas)


def _keys(given: Tensors) -> tuple[list[str], list[str]]:
    """Those of the inputs that have gradients: the operands, and the per-head tensors."""
    return [key for key in _OPERANDS if key in given], [key for key in given if key.startswith(_PER_HEAD)]
