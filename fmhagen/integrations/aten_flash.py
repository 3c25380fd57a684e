"""Our kernels as aten's flash-attention ops. These run below autograd and every tracer, on plain tensors.

Torch's meta functions have promised each result's strides: those of `empty_like` on the input that it belongs to.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Options, band_of, traits_of
from fmhagen.api.kernels import CALLS, backward_kernel, prepare
from fmhagen.runtime.call import autograd, dropout, gradients
from fmhagen.runtime.call.layout import Layout

_SEED = torch.uint64  # the type of torch's rng_state, which carries our own draw to the backward


def _forward_into(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    rng_state: Tensor | None = None,
) -> Tensor:
    """The LSE. Torch 2.11 has neither this op, nor `block_table` and `num_splits`. `rng_state` is our own addition."""
    if return_debug_mask:
        raise ValueError("return_debug_mask must be False: fmhagen never writes the weights out")
    if alibi_slopes is not None:
        raise ValueError("alibi_slopes must be None, as torch keeps it from the backward: use fmhagen.attention")
    if dropout_p and rng_state is None:
        raise ValueError(f"dropout_p is {dropout_p}, and must be 0 in the op that writes in place")
    given = _inputs(query, key, value, cum_seq_q, cum_seq_k, rng_state if dropout_p else None)
    if seqused_k is not None:
        given = _with_cache(given, seqused_k, block_table)
    elif block_table is not None:
        raise ValueError("block_table needs seqused_k")
    if out.stride(-1) == 1:
        given["out"] = out
    left, right = _band(is_causal, window_size_left, window_size_right)
    options = Options(left, right, num_splits=num_splits or None, return_lse=True)
    with torch.no_grad():
        result, lse = CALLS.recall(prepare, given, options)(given, scale)
    if result is not out:
        out.copy_(result)
    found: Tensor = lse
    return found


def _forward(query: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
    *_, dropout_p, _, _ = others
    state = dropout.draw(dropout_p, query.device).view(_SEED) if dropout_p else query.new_empty(2, dtype=_SEED)
    out = torch.empty_like(query)
    lse = _forward_into(out, query, *others, **options, rng_state=state)
    return out, lse, state, state.new_empty(()), query.new_empty(0)


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    given = _inputs(query, key, value, cum_seq_q, cum_seq_k, rng_state if dropout_p else None)
    given |= {"out": out, "lse": logsumexp, "d_out": grad_out}
    options = Options(*_band(is_causal, window_size_left, window_size_right), backward=True)
    with torch.no_grad():
        found = gradients.launch(backward_kernel(traits_of(given, options)), given, scale, None)
    return tuple(_laid_out_like(given[name], found[name]) for name in "qkv")


def _heads_first_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    lengths = query.shape[2], key.shape[2]
    out, lse, *others = _forward(
        *_transposed(query, key, value), None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *others


def _heads_first_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, *others: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    arguments: tuple[Any, ...] = (*_transposed(grad_out, query, key, value, out), *others)
    return _transposed(*_backward(*arguments, scale=scale))


def _transposed(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple([tensor.transpose(1, 2) for tensor in tensors])


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor | None, starts_k: Tensor | None, state: Tensor | None
) -> dict[str, Tensor]:
    state = None if state is None else state.view(torch.int64)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k, dropout.KEY: state}
    return {name: tensor for name, tensor in given.items() if tensor is not None}


def _with_cache(given: dict[str, Tensor], lengths: Tensor, table: Tensor | None) -> dict[str, Tensor]:
    if autograd.needing_gradient(given):
        raise ValueError("seqused_k has no gradient, as torch keeps it from the backward: use torch.no_grad()")
    starts = given.pop("cu_seqlens_k", None)
    if table is not None:
        return given | {"seqlens_k": lengths, "page_table": table}
    if starts is None:
        return given | {"seqlens_k": lengths}
    if lengths.shape != starts[:-1].shape:
        raise ValueError(f"seqused_k has shape {tuple(lengths.shape)}, and must have one entry fewer than cum_seq_k")
    places = {"cache_slots": torch.zeros_like(lengths), "cache_starts": starts[:-1], "seqlens_k": starts[:-1] + lengths}
    return given | places | {name: given[name].unsqueeze(0) for name in "kv"}  # packed keys are a cache of one slot


def _band(causal: bool, left: int | None, right: int | None) -> tuple[int | None, int | None]:
    """A negative size is no limit."""
    if left is None and right is None:
        return band_of(causal, None)
    return band_of(causal, [None if size is None or size < 0 else size for size in (left, right)])


def _laid_out_like(source: Tensor, gradient: Tensor) -> Tensor:
    """It is so already, unless the source repeats values or has a strided last dimension."""
    if gradient.stride() == source.stride():
        return gradient
    promised = torch.empty_like(source)
    return gradient if Layout.of(gradient).steps() == Layout.of(promised).steps() else promised.copy_(gradient)


OPS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _heads_first_forward,
    "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
}
