"""`attention` under the signature and conventions of torch.nn.functional.scaled_dot_product_attention."""

import math

import torch
from torch import Tensor

from fmhagen.functional import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function, on (..., heads, seq, dim) tensors. A mask, dropout and gradients are errors.

    As in torch, `is_causal` lines the first query up with the first key.
    """
    if attn_mask is not None:
        raise ValueError(
            "attn_mask must be None, as fmhagen reads no mask: use is_causal, "
            "or fmhagen.attention for windows, padding and ragged batches"
        )
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, and must be 0, as fmhagen has no dropout")
    query, key, value = autocast(query, key, value)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    usual = len(q_shape) == len(k_shape) == len(v_shape) == 4 and q_shape[0] == k_shape[0] == v_shape[0]
    if usual and k_shape[1] == v_shape[1] and (enable_gqa or q_shape[1] == k_shape[1]):
        return _heads_first(query, key, value, is_causal, scale)
    leading = _broadcast_shape(query, key, value, enable_gqa)
    q, k, v = (_with_four_dims(tensor, leading, enable_gqa) for tensor in (query, key, value))
    return _heads_first(q, k, v, is_causal, scale).reshape(*leading, q_shape[-2], v_shape[-1])


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under torch.autocast, attention runs in its dtype: a norm or a rotation may have left the inputs in fp32."""
    if not torch.is_autocast_enabled("cuda"):
        return q, k, v
    dtype = torch.get_autocast_dtype("cuda")
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _heads_first(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out: Tensor = attention(q, k, v, causal=causal, align="top_left", scale=scale)
    return out.transpose(1, 2)


def _broadcast_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """The result's dimensions before (seq, dim)."""
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    own = 3 if grouped else 2
    if min(len(shape) for shape in shapes) < own:
        raise ValueError(f"query, key and value have shapes {shapes}, and need {own} dimensions or more")
    try:
        return (*torch.broadcast_shapes(*(shape[:-own] for shape in shapes)), *shapes[0][-own:-2])
    except RuntimeError:
        hint = "" if grouped else "; for grouped heads, pass enable_gqa=True"
        raise ValueError(f"query, key and value have shapes {shapes}, which do not broadcast{hint}") from None


def _with_four_dims(tensor: Tensor, leading: tuple[int, ...], grouped: bool) -> Tensor:
    batch = leading[:-1]
    heads = tensor.shape[-3] if grouped else math.prod(leading[-1:])
    inner = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)
