"""`attention` under the signature and conventions of torch.nn.functional.scaled_dot_product_attention."""

import math
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Options, band_of
from fmhagen.api.functional import attention
from fmhagen.api.kernels import CALLS, prepare
from fmhagen.runtime.call import autograd, checks, fp8, masks, route, tensors
from fmhagen.runtime.call.kernel import Call
from fmhagen.runtime.call.memo import Prepared, Shapes
from fmhagen.runtime.call.tensors import Tensors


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
    """Torch's function, on (..., heads, seq, dim) tensors.

    As in torch, `is_causal` lines the first query up with the first key. With `attn_mask` too, both apply.
    """
    q, k, v = autocast(query, key, value)
    given, align = {"q": q, "k": k, "v": v}, "top_left"
    if attn_mask is not None and masks.is_causal_bias(attn_mask):
        is_causal, align = True, _align_of(attn_mask, q, k, is_causal)
    elif attn_mask is not None:
        given["attn_mask"] = _autocast_mask(attn_mask)
    if scale is not None and isinstance(scale, Tensor) and not scale.is_cpu:
        scale = scale.cpu()
    if not dropout_p and route.is_quiet() and (call := CALLS.if_plain(_prepare, given, (is_causal, align, enable_gqa))):
        out: Tensor = call(given, scale)
        return out
    return _through_views(is_causal, align, enable_gqa, given, scale, dropout_p)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under torch.autocast, attention runs in its dtype: a norm or a rotation may have left the inputs in fp32."""
    if not torch.is_autocast_enabled("cuda"):
        return q, k, v
    dtype = torch.get_autocast_dtype("cuda")
    q, k, v = (each.to(dtype) if _is_autocast(each) else each for each in (q, k, v))
    return q, k, v


def _autocast_mask(mask: Tensor) -> Tensor:
    if not torch.is_autocast_enabled("cuda") or not _is_autocast(mask):
        return mask
    dtype = torch.get_autocast_dtype("cuda")
    return mask if mask.dtype is dtype else _without_repeats(mask).to(dtype).expand(mask.shape)


def _without_repeats(mask: Tensor) -> Tensor:
    """What to copy of an expanded mask. One that needs a gradient gets it in its whole shape."""
    if mask.requires_grad or torch.compiler.is_compiling():
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _align_of(bias: Any, q: Tensor, k: Tensor, is_causal: bool) -> str:
    """Of one of torch's CausalBias objects."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if (sizes := (bias.seq_len_q, bias.seq_len_kv)) != (q.shape[-2], k.shape[-2]):
        raise ValueError(f"attn_mask is a CausalBias of size {sizes}, and must be {(q.shape[-2], k.shape[-2])}")
    return "top_left" if bias.variant.name == "UPPER_LEFT" else "bottom_right"


def _is_autocast(tensor: object) -> bool:
    """As in torch, float64 and integers stay as they are. So does FP8, which is never copied."""
    return isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


def _prepare(given: Tensors, options: tuple[bool, str, bool]) -> Prepared[Call]:
    """A tensor and its transpose have one address, so warm calls need no views.

    Those that broadcast do, and so does autograd.
    """
    causal, align, grouped = options
    broadcasts = _broadcasts(given["q"], given["k"], given["v"], grouped)
    if masks.KEY in given:
        checks.check_dense(masks.KEY, given[masks.KEY])
    reaches = tensors.reaches_of(given)  # torch's own error for a view of freed memory names no cause

    def with_views(given: Tensors, scale: float | None) -> Tensor:
        tensors.check_memory(given, reaches)
        return _through_views(causal, align, grouped, given, scale)

    if broadcasts or autograd.needing_gradient(given):
        return Prepared(with_views)
    tensors.check_memory(given, reaches)
    call, resize = prepare(_views(given), Options(*band_of(causal, None), align=align), heads_first=True)

    def resized(given: Tensors, shapes: Shapes) -> Call | None:
        if resize is None or not _are_usual(shapes[0], shapes[1], shapes[2], grouped):
            return None
        try:
            views = _views(given)
        except RuntimeError:  # of freed memory
            return None
        return resize(views, [view.shape for view in views.values()])

    return Prepared(call, resized)


def _views(given: Tensors) -> Tensors:
    return {name: tensor if name == masks.KEY else tensor.transpose(1, 2) for name, tensor in given.items()}


def _through_views(
    causal: bool, align: str, grouped: bool, given: Tensors, scale: float | None, dropout_p: float = 0.0
) -> Tensor:
    options = {"causal": causal, "align": align, "scale": scale, "dropout_p": dropout_p}
    query, key, value, mask = given["q"], given["k"], given["v"], given.get(masks.KEY)
    if not _broadcasts(query, key, value, grouped):
        return _heads_first(query, key, value, mask, options)
    leading = _broadcast_shape(query, key, value, grouped)
    if key.dtype in fp8.NAMES:
        raise ValueError("key is in FP8, so nothing may broadcast: pass (batch, heads, seq, dim), and see enable_gqa")
    q, k, v = (_with_four_dims(tensor, leading, grouped) for tensor in (query, key, value))
    if k.shape[1] != v.shape[1]:
        k, v = _with_common_heads(q.shape[1], k, v)
    if mask is not None:
        mask = _with_one_batch(mask, (*leading, query.shape[-2], key.shape[-2]))
    return _heads_first(q, k, v, mask, options).reshape(*leading, query.shape[-2], value.shape[-1])


def _heads_first(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out: Tensor = attention(q, k, v, attn_mask=mask, **options)
    return out.transpose(1, 2)


def _broadcasts(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_dense(name, tensor)
    return not _are_usual(query.shape, key.shape, value.shape, grouped)


def _are_usual(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], grouped: bool) -> bool:
    """Whether the shapes are (batch, heads, seq, dim), with nothing to broadcast."""
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (grouped or q[1] == k[1])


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


def _with_one_batch(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """With four dimensions at most, as `_with_four_dims` has folded the batch."""
    checks.check_dense(masks.KEY, mask)
    extents = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != whole for size, whole in extents):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, and must broadcast to {scores}")
    if len(scores) <= 4 or mask.dim() <= 3:
        return mask
    mask = _without_repeats(mask)
    batch = mask.shape[:-3] if math.prod(mask.shape[:-3]) == 1 else scores[:-3]
    return mask.expand(*batch, *mask.shape[-3:]).flatten(0, -4)


def _with_common_heads(heads_q: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Torch groups the query's heads over the key's and over the value's separately."""
    heads_k, heads_v = k.shape[1], v.shape[1]
    if not heads_k or not heads_v or heads_q % heads_k or heads_q % heads_v:
        raise ValueError(f"query has {heads_q} heads, which key's {heads_k} and value's {heads_v} must both divide")
    heads = math.lcm(int(heads_k), int(heads_v))
    k, v = (each.unsqueeze(2).expand(-1, -1, heads // each.shape[1], -1, -1).flatten(1, 2) for each in (k, v))
    return k, v
