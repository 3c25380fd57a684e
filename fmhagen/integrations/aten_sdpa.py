"""What stands in for torch's choice of a backend, which prefers cuDNN and keeps its flash backend from many calls."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmhagen.integrations.sdpa import autocast, scaled_dot_product_attention
from fmhagen.runtime.call import fp8, route

_DTYPES = (torch.bfloat16, torch.float16)
_WIDEST = 512
_COLUMNS = 8  # a kernel's head dims are multiples of this


def choose(
    device: str,
    torchs: Any,
    keys: torch.DispatchKeySet,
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
    """aten::scaled_dot_product_attention, where `torchs` is torch's own kernel for it.

    What the flash op takes goes to it, as that is the op which context parallel and checkpoint policies know.
    """
    if query.device.type == device and torch.backends.cuda.flash_sdp_enabled() and not _any_nested(query, key, value):
        q, k, v = autocast(query, key, value)  # a transform comes before torch's own cast
        is_flash = attn_mask is None and _suit_flash(q, k, v, is_causal, enable_gqa)
        if (obstacle := _obstacle(q, v, is_flash)) is None:
            return _ours(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, is_flash)
        warnings.warn(f"this attention runs on torch's kernels and not on fmhagen's: {obstacle}", stacklevel=3)
    out: Tensor = torchs.call_boxed(
        keys, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out


def _ours(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    is_flash: bool,
) -> Tensor:
    if dropout_p and _is_cut_by_sequence(q):
        raise ValueError(
            f"dropout_p is {dropout_p}, and must be 0 where query is sharded by sequence: "
            "torch's context parallel keeps only its last step's seed for the backward"
        )
    width_qk, width_v = q.shape[-1], v.shape[-1]
    if width_qk % _COLUMNS:
        if k.shape[-1:] != (width_qk,):
            raise ValueError(f"key has shape {tuple(k.shape)}, and must have query's head dim of {width_qk}")
        q, k, scale = _padded(q), _padded(k), int(width_qk) ** -0.5 if scale is None else scale
    if width_v % _COLUMNS:
        v = _padded(v)
    out: Tensor
    if is_flash and not _may_skip_op(q, k, v):
        out = torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v, dropout_p, causal, scale=scale)[0]
    else:
        out = scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)
    return out[..., :width_v] if width_v % _COLUMNS else out


def _any_nested(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Torch packs those, and calls the flash op where it can."""
    return query.is_nested or key.is_nested or value.is_nested


def _suit_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool, grouped: bool) -> bool:
    """The op broadcasts nothing, has one head dim, and aligns a causal mask at the other corner."""
    q, k = query.shape, key.shape
    if len(q) != 4 or len(k) != 4 or k != value.shape:
        return False
    return bool(q[0] == k[0] and (grouped or q[1] == k[1]) and (not causal or q[2] == k[2]) and q[3] == k[3])


def _may_skip_op(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The op costs the host several launches' time. Nothing misses it in plain inference, if the result lies alike."""
    if type(q) is not Tensor or not route.is_quiet():
        return False
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return False
    batch, heads, seq, columns = q.stride()
    return batch >= heads >= columns and (q.shape[2] == 1 or batch >= seq >= heads)


def _obstacle(query: Tensor, value: Tensor, is_flash: bool) -> str | None:
    if query.dtype not in _DTYPES:
        return f"query is {query.dtype}"
    if value.dtype in fp8.NAMES:
        return f"value is {value.dtype}"
    for name, tensor in (("query", query), ("value", value)):
        if tensor.dim() < 2 or not 0 < tensor.shape[-1] <= _WIDEST:
            return f"{name} has no head dim from 1 to {_WIDEST}"
    if not is_flash and _is_cut_by_sequence(query):
        return "query is sharded by sequence, and the call has an attn_mask or shapes that the flash op does not take"
    return None


def _is_cut_by_sequence(query: Tensor) -> bool:
    return any(placement.is_shard(2) for placement in getattr(query, "placements", ()))


def _padded(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % _COLUMNS))
