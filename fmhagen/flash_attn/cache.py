"""A serving step on a cache, which it may first write."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmhagen.api.derive import Options
from fmhagen.api.functional import attend
from fmhagen.api.kernels import CALLS, prepare
from fmhagen.flash_attn import translate
from fmhagen.flash_attn.translate import ALIBI, NO_WINDOW, SLOPES
from fmhagen.runtime.call import autograd, route
from fmhagen.runtime.call.checks import check_dense
from fmhagen.runtime.call.memo import Prepared
from fmhagen.runtime.call.tensors import Tensors

_NAMES = {
    "k": "k_cache",
    "v": "v_cache",
    "k_new": "k",
    "v_new": "v",
    "seqlens_k": "cache_seqlens",
    "cache_slots": "cache_batch_idx",
    "cache_starts": "cache_leftpad",
}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention of (batch, seq, heads, dim) queries on a cache. The result has no gradient.

    `k` and `v` are first written into the cache, from row `cache_seqlens` on. With `rotary_cos` and `rotary_sin`, `k`
    is rotated by those rows' angles. So is `q` under a causal mask or a window, and otherwise all by the first row's.
    """
    band, cap = translate.band_from(causal, window_size), translate.cap_from(softcap) if softcap else None
    score = None if alibi_slopes is None else ALIBI
    options: tuple[Any, ...] = (*band, "bottom_right", cap, score, None, num_splits or None, bool(return_softmax_lse))
    only_reads = k is None and v is None and rotary_cos is None and rotary_sin is None and alibi_slopes is None
    if only_reads and cache_batch_idx is None and cache_leftpad is None and route.is_quiet():
        step: Any = {"q": q, "k": k_cache, "v": v_cache, "seqlens_k": cache_seqlens}
        if block_table is not None:
            step["page_table"] = block_table
        if type(cache_seqlens) is Tensor and (call := CALLS.if_plain(_as_it_is, step, options)):
            try:
                return call(step, softmax_scale)
            except (TypeError, ValueError) as error:
                raise translate.reworded(error, _NAMES) from None

    given = {"q": q, "k": k_cache, "v": v_cache}
    for key, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            check_dense(name := _NAMES.get(key, key), tensor)
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and must have four dimensions")
    _add_places(given, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append to the cache, pass all of k, v and cache_seqlens")
        given["k_new"], given["v_new"] = k, v
    if rotary_cos is not None or rotary_sin is not None:
        _add_angles(given, rotary_cos, rotary_sin)
        options += (None, None, False, False, "interleaved" if rotary_interleaved else "halves")
    if alibi_slopes is not None:
        given[SLOPES] = translate.slopes_from(alibi_slopes, given)
    if autograd.needing_gradient(given):
        given = {key: tensor.detach() if isinstance(tensor, Tensor) else tensor for key, tensor in given.items()}

    try:
        if columns := translate.odd_head_dim(q):
            return _on_padded_copies(given, options, columns**-0.5 if softmax_scale is None else softmax_scale)
        return attend(given, options, softmax_scale)
    except (TypeError, ValueError) as error:
        raise translate.reworded(error, _NAMES) from None


def _as_it_is(given: Tensors, options: tuple[Any, ...]) -> Prepared[Any]:
    """A step that `attention` takes unchanged, or else None. Either is remembered, so a warm step checks nothing."""
    with contextlib.suppress(TypeError, ValueError):
        if not autograd.needing_gradient(given):
            return prepare(given, Options(*options))
    return Prepared(None)


def _add_places(
    given: dict[str, Tensor], lengths: Any, slots: Tensor | None, starts: Tensor | None, table: Tensor | None
) -> None:
    """Where each sequence's keys are."""
    q, is_pooled = given["q"], slots is not None or starts is not None
    batch = q.shape[0]
    if table is not None:
        if is_pooled:
            raise ValueError("block_table cannot be used with cache_batch_idx or cache_leftpad")
        check_dense("block_table", table)
        given["page_table"] = table
    elif is_pooled:
        given["cache_slots"] = torch.arange(batch, dtype=torch.int32, device=q.device) if slots is None else slots
        given["cache_starts"] = torch.zeros(batch, dtype=torch.int32, device=q.device) if starts is None else starts
    elif given["k"].shape[0] > batch:
        given["k"], given["v"] = given["k"][:batch], given["v"][:batch]
    if lengths is None and (is_pooled or table is not None):
        lengths = _capacity(given)
    if isinstance(lengths, int):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    if lengths is not None:
        given["seqlens_k"] = lengths


def _add_angles(given: dict[str, Tensor], cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None or sin is None or "k_new" not in given:
        raise ValueError("for a rotary embedding, pass all of rotary_cos, rotary_sin, k and v")
    check_dense("rotary_cos", cos)
    if cos.dim() != 2 or cos.shape[0] < _capacity(given) or 2 * cos.shape[1] > given["q"].shape[3]:
        wanted = f"a row for each of the cache's {_capacity(given)} positions, and at most half of q's columns"
        raise ValueError(f"rotary_cos has shape {tuple(cos.shape)}, and must have {wanted}")
    given["rotary_cos"], given["rotary_sin"] = cos, sin


def _capacity(given: Tensors) -> int:
    return given["k"].shape[1] * (given["page_table"].shape[-1] if "page_table" in given else 1)


def _on_padded_copies(given: Tensors, options: tuple[Any, ...], scale: float) -> Any:
    wide, columns = translate.padded(given), given["q"].shape[3]
    result = attend(wide, options, scale)
    if "k_new" in given:
        for key in "kv":
            given[key].copy_(wide[key][..., :columns])
    return result[..., :columns] if isinstance(result, Tensor) else (result[0][..., :columns], result[1])
