"""Autograd's side of a call: what it saves, and how its gradients are asked of the backward module.

A plain call is an autograd.Function round the launch. An op has the same formula, which calls a second op.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_compiling

from fmhagen.runtime.call import flops, fp8, gradients, masks, route
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.checks import checked_scale, no_fp8_gradient
from fmhagen.runtime.call.declared import joined, split
from fmhagen.runtime.call.kernel import Call, Result
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.partial import Partial

_BACKWARD_OPS: dict[Any, Any] = {}  # by the forward's


class Step(NamedTuple):
    """All of a forward call but its tensors."""

    op: Any
    keys: tuple[str, ...]  # of its tensors
    options: Mapping[str, Any]  # the op's keywords
    kernel: Callable[[], BackwardKernel] | None = None  # for a backward that may skip the op


def needing_gradient(given: Tensors) -> str | None:
    """The key of the first tensor that does. Whatever is no tensor is left for the checks to refuse."""
    if torch.is_grad_enabled():
        for key, tensor in given.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return key
    return None


def bias_needs_gradient(given: Tensors) -> bool:
    return torch.is_grad_enabled() and getattr(given.get(masks.KEY), "requires_grad", False)


def refuse_lost_gradients(given: Tensors) -> None:
    if getattr(given.get("k"), "dtype", None) in fp8.NAMES and (key := needing_gradient(given)):
        raise no_fp8_gradient(key)
    if key := needing_gradient({key: given[key] for key in given if key.startswith("constants[")}):
        raise ValueError(f"{key} requires grad, and a constant has no gradient: detach it")
    if "out" in given and (key := needing_gradient(given)):
        raise ValueError(
            f"{key} requires grad, and a call with out= has no gradient: leave out= out, or use torch.no_grad()"
        )


def add_formula(op: Any, backward_op: Any) -> None:
    """`op` takes the keyword `backward`, with which it returns its statistics. `backward_op` takes the others.

    Both take `bias`, which says that attn_mask is to have a gradient too.
    """
    packet = op._opoverload.overloadpacket
    _BACKWARD_OPS[packet] = backward_op._opoverload.overloadpacket

    def setup_context(ctx: Any, inputs: Any, keyword_only_inputs: Mapping[str, Any], output: Sequence[Tensor]) -> None:
        _save(ctx, Step(packet, split(inputs[1]), keyword_only_inputs), inputs[0], output)

    op.register_autograd(lambda ctx, *incoming: (_backward(ctx, incoming), None), setup_context=setup_context)
    backward_op.register_autograd(_refuse_second_derivative)


def invoke(op: Any, tensors: list[Tensor], keys: str, **options: Any) -> Any:
    """Call an op that has a formula, so that it keeps what the backward needs if there can be one."""
    if not torch.is_grad_enabled():
        return op(tensors, keys, **options)
    transformed = not is_compiling() and _is_in_func_grad()
    needs = [_requires_grad_within(tensor) if transformed else tensor.requires_grad for tensor in tensors]
    if not any(needs):
        return op(tensors, keys, **options)
    options["backward"] = True
    if dict(zip(keys.split("|"), needs, strict=True)).get(masks.KEY):
        options["bias"] = True
    if transformed:
        return _transformed(functools.partial(Step, op, split(keys), options), *tensors)
    return op(tensors, keys, **options)


def _is_in_func_grad() -> bool:
    return any(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack() or ())


def _requires_grad_within(tensor: Tensor) -> bool:
    """A transform's wrapper speaks only for its own level."""
    wraps = _functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.requires_grad or (wraps and _requires_grad_within(_functorch.get_unwrapped(tensor)))


def differentiable(launch: Call, step: Step) -> Call:
    """`launch` gives the statistics too, and the result has them if the step's options ask."""
    return_lse = step.options["return_lse"]

    def call(given: Tensors, scale: float | None) -> Result:
        own = step if scale is None else step._replace(options={**step.options, "scale": checked_scale(scale)})
        results = _launched(launch, own, *given.values())
        result: Result = Partial(*results) if len(results) == 3 else results if return_lse else results[0]
        return result

    return call


class _Launched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Call, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = launch(dict(zip(step.keys, tensors, strict=True)), step.options.get("scale"))
        results = (result,) if isinstance(result, Tensor) else tuple(result)
        _save(ctx, step, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, incoming)


class _Transformed(torch.autograd.Function):
    """torch.func refuses an op's own formula. It would also take a Step apart, so that comes as a function."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: Callable[[], Step], *tensors: Tensor) -> Any:
        op, keys, options, _ = step()
        return op(list(tensors), joined(keys), **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0](), inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, incoming)


def _save(ctx: Any, step: Step, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.step = step
    ctx.set_materialize_grads(False)
    if gradients.is_partial(results):
        ctx.mark_non_differentiable(results[1])
    ctx.save_for_backward(*tensors, *(results if gradients.has_statistics(results) else ()))


def _backward(ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A gradient for each of the call's tensors. `incoming` are those of its results."""
    saved = ctx.saved_tensors
    inputs, results = dict(zip(ctx.step.keys, saved, strict=False)), saved[len(ctx.step.keys) :]
    if not torch.is_grad_enabled():
        found = _gradients(ctx.step, inputs, results, incoming)
    else:
        with torch.no_grad():
            found = _gradients(ctx.step, inputs, results, incoming)
        sources = [each for each in (*inputs.values(), *incoming) if each is not None]
        found = dict(zip(found, _final(len(found), *found.values(), *sources), strict=True))
    return [found.get(key) for key in inputs]


def _gradients(step: Step, inputs: Tensors, results: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> Tensors:
    options = step.options
    if not options["backward"]:  # a graph that was traced with no gradients kept no LSE
        results = step.op(list(inputs.values()), joined(inputs), **{**options, "backward": True})
    if incoming[0] is None and not gradients.has_statistics(results):
        return {}
    if masks.KEY in inputs and inputs[masks.KEY].requires_grad:  # likewise, it may not have known
        options = {**options, "bias": True}
    given = {**inputs, **gradients.normalized(results, incoming, inputs["q"].dtype)}
    if step.kernel and route.is_quiet() and route.are_plain(given):
        return gradients.launch(step.kernel(), given, options.get("scale"), options.get("deterministic"))
    if not is_compiling():
        flops.register()
    others = {name: value for name, value in options.items() if name not in ("backward", "return_lse", "fp16")}
    found = _BACKWARD_OPS[step.op](list(given.values()), joined(given), **others)
    return gradients.unpacked(found, given, options.get("bias", False))


def _refuse_second_derivative(ctx: Any, *incoming: Tensor) -> Any:
    raise RuntimeError("fmhagen has no second derivative: a gradient of its attention cannot be differentiated again")


class _Final(torch.autograd.Function):
    """Ties gradients to all that they depend on. `once_differentiable` would let them pass for constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    backward = staticmethod(_refuse_second_derivative)


_launched: Callable[..., Any] = _Launched.apply
_transformed: Callable[..., Any] = _Transformed.apply
_final: Callable[..., Any] = _Final.apply
