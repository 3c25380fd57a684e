"""Dense and ragged batches, which are differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.functional import attend
from fmhagen.flash_attn import translate
from fmhagen.flash_attn.probabilities import probabilities
from fmhagen.flash_attn.translate import ALIBI, NO_WINDOW, SLOPES
from fmhagen.runtime.call import autograd, dropout
from fmhagen.runtime.call.checks import check_dense


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, seq, heads, dim) tensors, with the last query in line with the last key.

    With `return_attn_probs` the result is (out, lse, weights), where the dropped weights are negative.
    """
    given = {"q": q, "k": k, "v": v}
    return _attend(
        given, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (batch, seq, 2, heads, dim)."""
    options = causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend({"q": q, **_unpacked("kv", kv, "batch, seq")}, dropout_p, softmax_scale, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, seq, 3, heads, dim)."""
    options = causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(_unpacked("qkv", qkv, "batch, seq"), dropout_p, softmax_scale, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Sequences that lie end to end in (tokens, heads, dim) tensors. With `block_table`, k and v are pages.

    The kernels find the lengths on the GPU, so the two maxima only give the shape of the returned weights.
    """
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    if block_table is None:
        given["cu_seqlens_k"] = cu_seqlens_k
    else:
        check_dense("cu_seqlens_k", cu_seqlens_k)
        given |= {"seqlens_k": cu_seqlens_k.diff(), "page_table": block_table}
    options = causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    arguments = (given, dropout_p, softmax_scale, *options, (max_seqlen_q, max_seqlen_k))
    if block_table is None or not autograd.needing_gradient(given):
        return _attend(*arguments)
    with torch.no_grad():
        result = _attend(*arguments)
    return (_from_pages(result[0], q, k, v), *result[1:]) if return_attn_probs else _from_pages(result, q, k, v)


class _FromPages(torch.autograd.Function):
    """flash_attn lets a paged call's inputs require grad, so only asking for their gradient is an error."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        raise RuntimeError("flash_attn_varlen_func has no gradient with block_table")


_from_pages: Callable[..., Tensor] = _FromPages.apply


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (tokens, 2, heads, dim)."""
    given = {"q": q, **_unpacked("kv", kv, "tokens"), "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options = causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(given, dropout_p, softmax_scale, *options, (max_seqlen_q, max_seqlen_k))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (tokens, 3, heads, dim)."""
    given = {**_unpacked("qkv", qkv, "tokens"), "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    options = causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(given, dropout_p, softmax_scale, *options, (max_seqlen, max_seqlen))


def _unpacked(name: str, packed: Tensor, leading: str) -> dict[str, Tensor]:
    """`name` spells the keys of its parts."""
    check_dense(name, packed)
    if packed.dim() != leading.count(",") + 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(packed.shape)}, and must be ({leading}, {len(name)}, heads, dim)")
    return dict(zip(name, packed.unbind(-3), strict=True))


def _attend(
    given: dict[str, Tensor],
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    with_weights: bool,
    longest: tuple[int, int] | None = None,
) -> Any:
    left, right = band = translate.band_from(causal, window_size)
    cap, score = translate.cap_from(softcap) if softcap else None, None
    if dropout_p or alibi_slopes is not None:
        for key, tensor in given.items():
            check_dense(key, tensor)
        if alibi_slopes is not None:
            given[SLOPES], score = translate.slopes_from(alibi_slopes, given), ALIBI
        if dropout_p:
            given[dropout.KEY] = dropout.draw(dropout_p, given["q"].device)
    options = (left, right, "bottom_right", cap, score, None, None, bool(with_weights), True if deterministic else None)
    try:
        if columns := translate.odd_head_dim(given["q"]):
            result = attend(translate.padded(given), options, columns**-0.5 if scale is None else scale)
            result = (result[0][..., :columns], result[1]) if with_weights else result[..., :columns]
        else:
            result = attend(given, options, scale)
    except (TypeError, ValueError) as error:
        raise translate.reworded(error, {"seqlens_k": "cu_seqlens_k"}) from None
    return (*result, probabilities(given, band, scale, cap, longest)) if with_weights else result
