"""The attention function that each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import band_of
from fmhagen.api.functional import attention
from fmhagen.integrations.sdpa import autocast
from fmhagen.integrations.transformers import batching, packing
from fmhagen.integrations.transformers.narrowing import narrowing
from fmhagen.integrations.transformers.visible import FULL, OTHERWISE, Spans, Visible
from fmhagen.runtime.call import fp8, route

# Arguments that would change the result; `sinks`, unlike `s_aux`, differs from query to query. Models also pass many
# that mean nothing to attention, so a new release of Transformers needs a look before pyproject.toml admits it.
_REFUSED = ("block_indices", "sinks")
# Layers whose results in the padding reach the tokens after it, through a convolution that has no mask.
_READ_PADDING = ("RecurrentGemmaAttention",)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    *,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_the_rest(attention_mask, others)
    if key.dtype in fp8.NAMES:
        raise ValueError(f"key is {key.dtype}, and a layer passes no scales: call fmhagen.attention on an FP8 cache")
    sinks = None if s_aux is None else s_aux.float()
    if batching.is_step(attention_mask, others):
        given = others | {"attention_mask": attention_mask, "position_bias": position_bias, "indices": indices}
        return batching.attend(module, query, key, value, given, scale=scaling, softcap=softcap, sinks=sinks), None
    if isinstance(attention_mask, Tensor):
        visible = Visible(FULL, tensor=attention_mask)
    else:
        visible = _without_mask(module, query, others) if attention_mask is None else attention_mask
    q, k, v = (tensor.transpose(1, 2) for tensor in autocast(query, key, value))
    if visible.sizes is not None and visible.sizes != (q.shape[0], q.shape[1], k.shape[1]):
        raise ValueError(f"fmhagen got other queries or keys than its mask was made for: {OTHERWISE}")
    holes = visible.present is not None and visible.spans is None
    narrowed = holes or any(each is not None for each in (visible.where, visible.tensor, position_bias, indices))
    if (narrowed or visible.spans is None) and not (visible.written is None or isinstance(visible.written, Tensor)):
        k, v = k[:, : visible.written], v[:, : visible.written]
    starts = None if isinstance(attention_mask, Tensor) else packing.starts_in_layer(module, visible, k, others)
    options: dict[str, Any] = {"window": visible.band, "scale": scaling, "softcap": softcap, "sinks": sinks}
    if drops := bool(dropout) and module.training:  # some layers leave it to eager attention to look at their mode
        options["dropout_p"] = dropout
    reads_padding = type(module).__name__ in _READ_PADDING
    try:
        if narrowed:
            options |= narrowing(visible, q, k, starts, position_bias, indices, drops)
            if not (reads_padding or (sinks is None and _may_blind_padding(attention_mask, q))):
                return attention(q, k, v, **options), None
            out, lse = attention(q, k, v, **options, return_lse=True)
            return _with_mean(out, value.transpose(1, 2), lse.isneginf().mT[..., None]), None
        if starts is not None:
            queries = packing.last_queries(starts, q.shape[1], k.shape[1])
            return _ragged(q, k.flatten(0, 1), v.flatten(0, 1), queries, starts, **options), None
        if (spans := visible.spans) is None:
            return attention(q, k, v, **options), None
        # Autograd is slow through views that overlap themselves, as _padded's may.
        if drops or _has_derivative(q, k, v, sinks):
            keys = spans.keys.add(spans.rows, alpha=k.shape[1])
            out = _ragged(q, k.flatten(0, 1), v.flatten(0, 1), spans.queries, keys, **options)
        else:
            direct = q.is_meta or (route.is_quiet() and route.are_plain({"q": q, "k": k, "v": v}))
            out = (_padded if direct else _padded_op)(q, k, v, list(spans), sinks, *visible.band, scaling, softcap)
        return _with_left_padding(out, v, spans) if reads_padding else out, None
    except ValueError as error:  # it speaks of tensors that the model's user never saw
        error.args = (f"fmhagen cannot run the attention of {type(module).__name__}: {error}",)
        raise


def _refuse_the_rest(attention_mask: object, others: dict[str, Any]) -> None:
    if not (attention_mask is None or isinstance(attention_mask, Visible) or _is_mask(attention_mask)):
        raise ValueError(
            f"fmhagen takes a layer's mask only as a 4D tensor of booleans or floats, which this is not: {OTHERWISE}"
        )
    if others.get("output_attentions"):
        raise ValueError('fmhagen never stores attention weights: use attn_implementation="eager" for them')
    for name in _REFUSED:
        if others.get(name) is not None:
            raise ValueError(f"fmhagen's attention takes no {name}: {OTHERWISE}")


def _is_mask(mask: object) -> bool:
    """With fewer dimensions it may mark the padding, as FlashAttention's does, and would broadcast all the same."""
    return isinstance(mask, Tensor) and mask.dim() == 4 and (mask.dtype is torch.bool or mask.is_floating_point())


def _may_blind_padding(mask: object, q: Tensor) -> bool:
    """A model that builds its own additive mask may leave the padding no key to see, and then read the result there.

    A step of one token has no padding among its queries.
    """
    return isinstance(mask, Tensor) and mask.is_floating_point() and q.shape[1] > 1


def _without_mask(module: torch.nn.Module, query: Tensor, others: dict[str, Any]) -> Visible:
    """Eager attention then sees every key, whatever `sliding_window` says. So do we, unless causality is declared."""
    if (causal := others.get("is_causal")) is None:
        causal = getattr(module, "is_causal", False)
        # Transformers' own layers have an eager attention that ignores this attribute, and some have it wrong.
        if causal and type(module).__module__.startswith("transformers."):
            if query.shape[2] > 1:
                raise ValueError(
                    f"fmhagen cannot tell what {type(module).__name__} sees, as it is marked causal and got no mask: "
                    'give it a mask or is_causal, or use attn_implementation="eager"'
                )
            causal = False
    return Visible(band_of(causal, others.get("sliding_window") if causal else None))


def _with_left_padding(out: Tensor, v: Tensor, spans: Spans) -> Tensor:
    """A causal query in the left padding sees no key."""
    if out.shape[1] == 1:
        return out
    queries, keys = (starts[1::3] - starts[::3] for starts in (spans.queries, spans.keys))
    blind = torch.arange(out.shape[1], device=out.device) < (queries - keys)[:, None]
    return _with_mean(out, v, blind[..., None, None])


def _with_mean(out: Tensor, v: Tensor, blind: Tensor) -> Tensor:
    """The kernel gives 0 to a query that sees no key, and eager attention the mean of V."""
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], dim=2)
    return torch.where(blind, mean.to(out.dtype), out)


def _has_derivative(*tensors: Tensor | None) -> bool:
    needed = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    return needed or route.has_forward_mode()


def _ragged(q: Tensor, k: Tensor, v: Tensor, queries: Tensor, keys: Tensor, **options: Any) -> Tensor:
    """`q` is a batch, and `k` and `v` are one long sequence."""
    out: Tensor = attention(q.flatten(0, 1), k, v, cu_seqlens_q=queries, cu_seqlens_k=keys, **options)
    return torch.unflatten(out, 0, q.shape[:2])


def _padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: list[Tensor],
    sinks: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    queries, keys, rows = spans
    if (pitch := _pitch(k)) is None or _pitch(v) != pitch:
        k, v = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (k, v))
        pitch = k.shape[1]
    k, v, keys = _end_to_end(k, pitch), _end_to_end(v, pitch), keys.add(rows, alpha=pitch)
    return _ragged(q, k, v, queries, keys, window=(left, right), scale=scale, softcap=softcap, sinks=sinks)


def _pitch(tensor: Tensor) -> int | None:
    """How many steps along a sequence lead to the start of the next."""
    batch, seq, *_ = tensor.stride()
    return batch // seq if seq and batch % seq == 0 else None


def _end_to_end(tensor: Tensor, pitch: int) -> Tensor:
    """The batch as one long sequence, with no copy. In a heads-first cache, other heads' keys fill the gaps."""
    batch, seq, heads, dim = tensor.shape
    return tensor.as_strided(((batch - 1) * pitch + seq, heads, dim), tensor.stride()[1:])


# A compiler is free to change strides, so the views above must be made when the graph runs.
_padded_op = torch.library.custom_op("fmhagen::padded_attention", _padded, mutates_args=())


@_padded_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))
