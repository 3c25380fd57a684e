"""What fmhagen's custom ops share. An op is all that torch's tracers, modes, transforms and subclasses see of a call.

It takes a call's tensors as one list, with their keys in one string, so its schema names none of them. Its other
arguments are keywords, and it returns a fixed number of tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fmhagen.runtime.call import autograd, flops, gradients, masks
from fmhagen.runtime.call.checks import check_dense
from fmhagen.runtime.call.declared import DECLARE, Declare, by_key, joined, keywords
from fmhagen.runtime.call.kernel import Result
from fmhagen.runtime.call.route import has_forward_mode
from fmhagen.runtime.call.tensors import Tensors


def add_rules(op: Any, backward_op: Any, declare: Declare) -> None:
    """Teaches autograd, vmap, DTensor and the flop counter an op, and the op that gives its gradients."""
    autograd.add_formula(op, backward_op)
    backward_op.register_fake(_fake_gradients)
    op.register_vmap(functools.partial(_one_by_one, functools.partial(autograd.invoke, op._opoverload.overloadpacket)))
    backward_op.register_vmap(functools.partial(_one_by_one, backward_op))
    DECLARE[op._opoverload] = declare
    DECLARE[backward_op._opoverload] = functools.partial(gradients.declared, declare)
    flops.register()


def _fake_gradients(tensors: Sequence[Tensor], keys: str, *, bias: bool = False, **_: Any) -> Any:
    return padded(gradients.like(by_key(tensors, keys), bias), gradients.COUNT)


def call_op(op: Any, given: Tensors, **options: Any) -> Sequence[Tensor]:
    """All of the op's results. It writes in no argument, so `out` costs a copy."""
    for key in ("q", "k", *given):
        check_dense(key, given.get(key))
        if hasattr(given[key], "placements"):
            import fmhagen.runtime.call.sharding  # noqa: F401  (it imports DTensor, which takes a second)
    if masks.KEY in given and masks.is_causal_bias(given[masks.KEY]):
        raise TypeError("attn_mask is a CausalBias, which holds no values: ask for a causal mask instead")
    if "k_new" in given:
        raise ValueError("k_new is written into the cache, which this op cannot do: pass plain tensors, and no tracer")
    refuse_tangents(given)
    autograd.refuse_lost_gradients(given)
    if not torch.compiler.is_compiling():
        flops.register()
    inputs = {key: tensor for key, tensor in given.items() if key != "out"}
    result, *others = autograd.invoke(op, list(inputs.values()), joined(inputs), **keywords(options))
    if (out := given.get("out")) is not None:
        if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
            raise ValueError("out must have the shape, dtype and device of the result")
        result = out.copy_(result)
    return result, *others


def received(tensors: Sequence[Tensor], keys: str) -> Tensors:
    """The tensors of an op that is about to launch. A graph calls it with no `call_op` before it."""
    given = by_key(tensors, keys)
    if has_forward_mode():
        # The dispatcher has switched views off, and reading a tangent makes one.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            refuse_tangents(given)
    return given


def refuse_tangents(tensors: Tensors) -> None:
    """An op would drop them."""
    for name, tensor in tensors.items():
        if has_forward_mode() and _has_tangent(tensor):
            raise ValueError(f"{name} has a tangent, and fmhagen has no forward mode derivative")


def _has_tangent(tensor: Tensor) -> bool:
    """Under vmap there is no telling until its rule has the tensor."""
    return not torch._C._functorch.is_batchedtensor(tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def padded(result: Result | Sequence[Tensor], count: int) -> Any:
    """Some of an op's results are empty, as returning a list crashes Inductor's C++ wrapper."""
    results = [result] if isinstance(result, Tensor) else list(result)
    return (*results, *(results[0].new_empty(0) for _ in range(count - len(results))))


def _one_by_one(
    op: Callable[..., Any], info: Any, in_dims: Any, tensors: Sequence[Tensor], keys: str, **options: Any
) -> Any:
    """The rule for vmap. Any tensor may be mapped, a page table or the sinks too, so each slice is a call."""
    refuse_tangents(by_key(tensors, keys))
    mapped = list(zip(tensors, in_dims[0], strict=True))
    slices = ([each if dim is None else each.select(dim, i) for each, dim in mapped] for i in range(info.batch_size))
    results = tuple(map(torch.stack, zip(*(op(inputs, keys, **options) for inputs in slices), strict=True)))
    return results, (0,) * len(results)
