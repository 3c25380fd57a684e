"""Attention with no spec to write: each call derives one from its arguments and its GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fmhagen.api import append_op
from fmhagen.api.derive import Options, Window, band_of, document_of, explained, traits_of
from fmhagen.api.fp8 import asks_for_fp16
from fmhagen.api.kernels import CALLS, default_arch, prepare
from fmhagen.codegen.check import plan_document
from fmhagen.runtime import loader
from fmhagen.runtime.call import autograd, checks, dropout, ops, route
from fmhagen.runtime.call.kernel import Call
from fmhagen.runtime.call.memo import Prepared
from fmhagen.runtime.call.tensors import Tensors, gather
from fmhagen.runtime.hardware import ARCHITECTURES


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window = None,
    align: str = "bottom_right",
    scale: float | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score: str | None = None,
    parameters: Mapping[str, Tensor] | None = None,
    where: str | None = None,
    labels: Mapping[str, Tensor] | None = None,
    attn_mask: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    decode: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    dropout_p: float = 0.0,
    out: Tensor | None = None,
) -> Any:
    """Attention on (batch, seq, heads, dim) tensors: the output, or with `return_lse` (out, lse).

    `window=n` shows a query the keys fewer than n positions away, and `window=(left, right)` those from `left` before
    it to `right` after it. `align` says whether the last query or the first lines up with the same end of the keys.
    k and v may be in FP8, and then q too, whose output is bf16 unless `out` is fp16. Such a tensor stands for itself
    times its `q_scale`, `k_scale` or `v_scale`: an fp32 tensor of one number, or of one a head.
    `where` is a condition over q_pos, k_pos, head and the int32 `labels`, such as "doc[q_pos] == doc[k_pos]".
    `attn_mask` is true where a key is seen, or is added to the logits. It broadcasts to (batch, heads, seq_q, seq_k).
    `indices` lists the keys that each query sees, as (batch, seq_q, n) int32. Each of the three narrows the window.
    `decode` forces or forbids the decode kernel. The default, which chooses by the call, is the fast one.
    `num_splits` fixes how short sequences' keys are split, so that a sequence has the same bits in any batch.
    `deterministic` asks for gradients with the same bits in each run; None follows torch.use_deterministic_algorithms.
    `dropout_p` is the share of the weights that are dropped, by draws from torch's generator.
    `out` is written in place and returned. Such a call has no gradient.
    The first call of each kind loads its kernel as `fmhagen.load` does. The rest are as for a loaded kernel.
    """
    given = {"q": q, "k": k, "v": v}  # a serving step has no time for `gather`
    if sinks is not None:
        given["sinks"] = sinks
    if cu_seqlens_q is not None:
        given["cu_seqlens_q"] = cu_seqlens_q
    if cu_seqlens_k is not None:
        given["cu_seqlens_k"] = cu_seqlens_k
    if seqlens_k is not None:
        given["seqlens_k"] = seqlens_k
    if page_table is not None:
        given["page_table"] = page_table
    if out is not None:
        given["out"] = out
    if q_scale is not None:
        given["q_scale"] = q_scale
    if k_scale is not None:
        given["k_scale"] = k_scale
    if v_scale is not None:
        given["v_scale"] = v_scale
    if not (parameters is labels is None and attn_mask is indices is None):
        given |= gather(parameters=parameters, labels=labels, attn_mask=attn_mask, indices=indices)
    if dropout_p:
        checks.check_dense("q", q)
        given[dropout.KEY] = dropout.draw(dropout_p, q.device)
    # A tuple is quicker than Options.
    options: tuple[Any, ...] = (*band_of(causal, window), align, softcap, score, decode, num_splits, return_lse)
    if deterministic is not None or where is not None:
        options += (deterministic, where)
    return attend(given, options, scale)


def attend(given: Tensors, options: tuple[Any, ...], scale: float | None) -> Any:
    """`options` are the leading fields of Options."""
    if route.is_quiet() and (call := CALLS.if_plain(_prepare, given, options)):
        return call(given, scale)
    settings = Options(*options)
    if "k_new" in given:
        out, lse = append_op.call(given, settings, scale)
    else:
        keywords = settings.keywords() | ({"fp16": True} if asks_for_fp16(given) else {})
        out, lse = ops.call_op(torch.ops.fmhagen.attend, given, scale=scale, **keywords)
    return (out, lse) if settings.return_lse else out


def _prepare(given: Tensors, options: tuple[Any, ...]) -> Prepared[Call]:
    return prepare(given, Options(*options))


def spec_for(q: Tensor, k: Tensor, v: Tensor, *, arch: str | None = None, **options: Any) -> str:
    """The YAML text of the spec that `attention(q, k, v, **options)` uses.

    The tensors may be on any device, `meta` included. If one needs a gradient, the spec has `backward`. `arch`
    defaults to that of q's GPU, or else to FMHAGEN_ARCH, or else to that of the current GPU.
    """
    if unknown := options.keys() - (attention.__kwdefaults__ or {}).keys():
        raise TypeError(f"spec_for() got an unexpected keyword argument {min(unknown)!r}")
    if options.get("cu_seqlens_k") is not None and options.get("cu_seqlens_q") is None:
        raise TypeError("cu_seqlens_k needs cu_seqlens_q")
    band = band_of(options.pop("causal", False), options.pop("window", None))
    settings = Options(*band, **{name: options.pop(name) for name in Options._fields if name in options})
    if p := options.pop("dropout_p", 0.0):
        options[dropout.KEY] = dropout.draw(p, torch.device("meta"))
    given = gather(q=q, k=k, v=v, **options | {"scale": None})
    autograd.refuse_lost_gradients(given)
    backward, bias = bool(autograd.needing_gradient(given)), autograd.bias_needs_gradient(given)
    traits = traits_of(given, settings._replace(backward=backward, bias=bias))
    arch = arch or (loader.arch_of(q.device) if q.is_cuda else default_arch())
    if arch is None:
        choices = " or ".join(f"arch={name!r}" for name in ARCHITECTURES)
        raise ValueError(f"there is no GPU to take the architecture from: pass {choices}")
    document = document_of(traits, arch)
    with explained(traits, arch):
        plan_document(document)
    return document.text
