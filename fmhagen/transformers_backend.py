"""`attn_implementation="fmhagen"` for Hugging Face Transformers.

A model asks a backend for a mask once a step, and passes it to the backend's attention in each layer. Ours is no
tensor but a description: the band that a query sees, and where each sequence lies inside its padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmhagen.derive import DECODE_TOKENS, band_of
from fmhagen.functional import attention
from fmhagen.runtime import ops
from fmhagen.sdpa import autocast

try:
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    from transformers.utils.import_utils import is_tracing
except ImportError as error:
    raise ImportError(f"this needs Transformers 5.17 or later: pip install 'fmhagen[transformers]' ({error})") from None

Band = tuple[int | None, int | None]

_OTHERWISE = 'use attn_implementation="sdpa" or "eager" for this'
# Arguments that would change the result. Models also pass many that mean nothing to attention.
_REFUSED = ("position_bias", "indices", "block_indices", "cu_seq_lens_q")


def register_transformers() -> None:
    """Let Transformers' models take `attn_implementation="fmhagen"`."""
    AttentionInterface.register("fmhagen", _attend)
    AttentionMaskInterface.register("fmhagen", _describe_mask)


class Spans(NamedTuple):
    """A padded batch as a ragged one. Each row makes three sequences, with these boundaries inside the row:

    its queries and keys; the queries in its right padding, with no keys; the keys up to the next row's, with no queries.
    """

    queries: Tensor  # cu_seqlens_q
    keys: Tensor  # counted from the start of the row
    rows: Tensor


class Visible(NamedTuple):
    band: Band
    keys: int | None = None  # how many hold anything, where that is the same in every row
    spans: Spans | None = None

    @property
    def ndim(self) -> int:
        """Transformers leaves a mask alone unless it has two dimensions."""
        return 4


def _describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visible | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Visible:
    if isinstance(attention_mask, Visible):  # with a static cache, `generate` has been here before the model
        return attention_mask
    left, right = _band_of(mask_function)
    # The diagonal ends at the last query's own key. Past it, a static cache is still empty.
    diagonal_end = None if left is None and right is None else q_offset + q_length - kv_offset
    written = diagonal_end if right == 0 else kv_length
    if isinstance(written, int | torch.SymInt) and _is_whole(attention_mask, kv_offset + written):
        if diagonal_end is None or written == diagonal_end:
            return Visible((left, right), keys=written)
    present = (torch.arange(kv_length, device=device) < written).expand(batch_size, -1)
    if attention_mask is not None:
        padded = torch.nn.functional.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
        present = present & padded[:, kv_offset:]
    return Visible((left, right), spans=_spans(present, q_length, diagonal_end))


@torch.compiler.assume_constant_result
def _band_of(function: Callable[..., Any]) -> Band:
    """Transformers composes a mask from closures. Reading those is exact, and evaluates no seq x seq matrix."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    maker, setting = _unmake(function)
    if maker == "sliding_window_overlay":
        return setting - 1, None
    if maker == "sliding_window_bidirectional_overlay":
        return setting, setting
    if maker == "and_masks":
        left, right = (
            min((limit for limit in side if limit is not None), default=None)
            for side in zip(*map(_band_of, setting), strict=True)
        )
        return left, right
    if maker == "or_masks" and len(setting) == 2:
        maker, blocks = _unmake(setting[1])
        if maker == "blockwise_overlay" and (blocks < 0).all():  # a multimodal model's prompt with no image in it
            return _band_of(setting[0])
    raise ValueError(f"fmhagen has causal, sliding and full masks, and this one comes from {maker}: {_OTHERWISE}")


def _unmake(function: Callable[..., Any]) -> tuple[str, Any]:
    """The function of masking_utils that made this one, and its argument."""
    name = getattr(function, "__qualname__", repr(function))
    cells = getattr(function, "__closure__", None)
    if not cells or function.__module__ != masking_utils.__name__:
        return f"{function.__module__}.{name}", None
    return name.partition(".")[0], cells[0].cell_contents


def _is_whole(attention_mask: Tensor | None, length: int) -> bool:
    """Whether there is no padding. A trace cannot look, and so takes the way that is right for any."""
    if attention_mask is None:
        return True
    return not is_tracing(attention_mask) and attention_mask.shape[1] >= length and bool(attention_mask.all())


def _spans(present: Tensor, q_length: int, diagonal_end: int | Tensor | None) -> Spans:
    batch, kv_length = present.shape
    positions, rows = (torch.arange(count, device=present.device) for count in (kv_length, batch))
    start = present.byte().argmax(1)
    end = start + present.sum(1)
    whole = (present == ((positions >= start[:, None]) & (positions < end[:, None]))).all()
    _require(whole, "attention_mask has padding between tokens, and fmhagen takes it only before and after them")
    queries = torch.full_like(end, q_length)
    if diagonal_end is not None:
        _require((end <= diagonal_end).all(), "fmhagen's windows cannot reach keys that come after the last query")
        queries = (queries + end - diagonal_end).clamp(min=0)
    first = rows * q_length
    columns = ((first, first + queries, first + q_length), (start, end, end), (rows, rows, rows))
    return Spans(*(torch.stack(column, dim=1).flatten().int() for column in columns))


def _require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(f"{message}: {_OTHERWISE}")


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_the_rest(attention_mask, dropout, others)
    ops.refuse_gradients({"query": query, "key": key, "value": value, "sinks": s_aux})
    visible = attention_mask if isinstance(attention_mask, Visible) else _without_mask(module, others)
    q, k, v = (tensor.transpose(1, 2) for tensor in autocast(query, key, value))
    sinks = None if s_aux is None else s_aux.detach().float()
    if visible.spans is not None:
        padded = _padded_op if ops.is_traced(q) else _padded
        return padded(q, k, v, list(visible.spans), sinks, *visible.band, scaling, softcap), None
    if visible.keys is not None and visible.keys != k.shape[1] and visible.band[1] == 0:
        k, v = k[:, : visible.keys], v[:, : visible.keys]
    return attention(q, k, v, window=visible.band, scale=scaling, softcap=softcap, sinks=sinks), None


def _refuse_the_rest(attention_mask: object, dropout: float, others: dict[str, Any]) -> None:
    if not (attention_mask is None or isinstance(attention_mask, Visible)):
        raise ValueError(f"fmhagen reads no mask tensor but the model's 2D attention_mask: {_OTHERWISE}")
    if dropout:
        raise ValueError(f"fmhagen has no dropout: call model.eval(), or {_OTHERWISE}")
    if others.get("output_attentions"):
        raise ValueError('fmhagen never stores attention weights: use attn_implementation="eager" for them')
    for name in _REFUSED:
        if others.get(name) is not None:
            raise ValueError(f"fmhagen's attention takes no {name}: {_OTHERWISE}")


def _without_mask(module: torch.nn.Module, others: dict[str, Any]) -> Visible:
    """Some layers, such as those of vision encoders, ask for no mask and say in their arguments what they see."""
    causal = others.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    return Visible(band_of(causal, others.get("sliding_window")))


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
    out: Tensor = attention(
        q.flatten(0, 1),
        _end_to_end(k, pitch),
        _end_to_end(v, pitch),
        window=(left, right),
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        cu_seqlens_q=queries,
        cu_seqlens_k=keys.add(rows, alpha=pitch),
        decode=q.shape[1] <= DECODE_TOKENS,
    )
    return out.unflatten(0, q.shape[:2])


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
