"""`attention` as a custom op, and its gradients as another."""

import html
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Options, arguments_of, traits_of
from fmhagen.api.fp8 import output_dtype
from fmhagen.api.kernels import CALLS, backward_kernel, prepare
from fmhagen.runtime.call import gradients, ops, route
from fmhagen.runtime.call.declared import Declared, by_key
from fmhagen.runtime.call.tensors import Tensors


@torch.library.custom_op("fmhagen::attend", mutates_args=())
def _attend(
    tensors: list[Tensor],
    keys: str,
    *,
    scale: float | None = None,
    left: int | None = None,
    right: int | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    score: str | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backward: bool = False,
    where: str | None = None,
    bias: bool = False,
    fp16: bool = False,
) -> tuple[Tensor, Tensor]:
    """The kernel is chosen when the graph runs, so one graph serves every length, and any process can run it."""
    given = ops.received(tensors, keys)
    leading = (left, right, align, softcap, score, decode, num_splits, return_lse, deterministic, where, backward, bias)
    options = _unescaped(Options(*leading, fp16=fp16))
    results: tuple[Tensor, Tensor] = ops.padded(CALLS.recall(prepare, given, options)(given, scale), 2)
    return results


@torch.library.custom_op("fmhagen::attend_backward", mutates_args=())
def _attend_backward(
    tensors: list[Tensor],
    keys: str,
    *,
    scale: float | None = None,
    left: int | None = None,
    right: int | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    score: str | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    deterministic: bool | None = None,
    where: str | None = None,
    bias: bool = False,
) -> gradients.Packed:
    given = ops.received(tensors, keys)
    options = _unescaped(
        Options(left, right, align, softcap, score, decode, num_splits, where=where, backward=True, bias=bias)
    )
    found = gradients.launch(backward_kernel(traits_of(given, options)), given, scale, deterministic)
    results: gradients.Packed = ops.padded(gradients.packed(found, given, bias), gradients.COUNT)
    return results


@_attend.register_fake
def _(tensors: list[Tensor], keys: str, **options: Any) -> Any:
    return fake_results(by_key(tensors, keys), options)


def fake_results(given: Tensors, options: Mapping[str, Any]) -> Any:
    """Meta tensors come here too. For fake ones no spec is derived, as that would fix a graph's open sizes."""
    settings = options_from(options)
    if route.are_plain(given):
        return ops.padded(prepare(given, settings).value(given, options.get("scale")), 2)
    q, (*batch, seq, heads, _) = given["q"], given["q"].shape
    lse = [q.new_empty((*batch, heads, seq), dtype=torch.float32)] * (settings.return_lse or settings.backward)
    out = q.new_empty((*batch, seq, heads, given["v"].shape[-1]), dtype=output_dtype(given, settings.fp16))
    return ops.padded([out, *lse], 2)


def options_from(keywords: Mapping[str, Any]) -> Options:
    return _unescaped(Options(**{name: value for name, value in keywords.items() if name != "scale"}))


def _unescaped(options: Options) -> Options:
    score, where = (text and html.unescape(text) for text in (options.score, options.where))
    return options._replace(align=html.unescape(options.align), score=score, where=where)


def _declare(given: Tensors, options: Mapping[str, Any]) -> Declared:
    arguments = arguments_of(given, settings := options_from(options))
    inputs = {argument.key(name): argument for name, argument in arguments.items() if argument.role == "input"}
    outputs = [each for each in arguments.values() if each.role == "output"]
    return Declared(inputs, outputs, (settings.score, settings.where))


ops.add_rules(_attend, _attend_backward, _declare)
