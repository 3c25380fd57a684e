"""The arguments of `attention` that narrow a layer's band: conditions, mask tensors, biases and chosen keys."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fmhagen.integrations.transformers.rules import all_of, same
from fmhagen.integrations.transformers.visible import OTHERWISE, SEQUENCE, Visible

_HIDING = -1e3  # a bias below which a key has no weight
_TILE_ROWS = 128
_SOFT = "fmhagen takes chosen keys only with a mask that shows or hides a key, and this one also holds a bias"


def narrowing(
    visible: Visible,
    q: Tensor,
    k: Tensor,
    starts: Tensor | None,
    bias: Tensor | None,
    indices: Tensor | None,
    drops: bool,
) -> dict[str, Any]:
    """`q` and `k` are (batch, seq, heads, dim). The keys may have been cut to those that a cache has written."""
    batch, seq_k = k.shape[:2]
    options: dict[str, Any] = {}
    if isinstance(visible.written, Tensor):
        options["seqlens_k"] = visible.written.int().expand(batch).contiguous()
    elif visible.written is not None and visible.written > seq_k:
        raise ValueError(f"its mask has queries that come after the last key: {OTHERWISE}")
    where, labels = visible.where, dict(visible.labels or {})
    if visible.present is not None:
        where, labels["present"] = all_of(where, "present[k_pos]"), visible.present.int()
    if starts is not None:
        tokens = torch.arange(batch * seq_k, dtype=torch.int32, device=k.device).view(batch, seq_k)
        where = all_of(where, same(SEQUENCE))
        labels[SEQUENCE] = torch.searchsorted(starts, tokens, right=True, out_int32=True)
    if where is not None:
        options |= {"where": where, "labels": {name: each[:, :seq_k] for name, each in labels.items()}}
    masks = [each for each in (visible.tensor, bias) if each is not None]
    if visible.written is not None:
        masks = [each[..., :seq_k] for each in masks]
    if indices is not None:
        if indices.dim() != 3 or indices.shape[:2] != q.shape[:2] or indices.is_floating_point():
            raise ValueError(f"indices must be (batch, queries, chosen) integers: {OTHERWISE}")
        plain = where is None and bias is None and not drops
        if plain and _serves_indices(visible.tensor) and _gathering_pays(q, k, indices):
            return options | {"indices": (_seen(indices, masks[0], seq_k) if masks else indices).int()}
        masks.append(_selected(indices, seq_k))
    if masks:
        mask = functools.reduce(_both, masks)
        options["attn_mask"] = mask if mask.dtype in (torch.bool, q.dtype) else mask.float()
    return options


def _serves_indices(mask: Tensor | None) -> bool:
    """Chosen keys are the same for all heads, and their gradients are not deterministic."""
    fits = mask is None or (mask.shape[1] == 1 and not mask.requires_grad)
    return fits and not torch.are_deterministic_algorithms_enabled()


def _gathering_pays(q: Tensor, k: Tensor, indices: Tensor) -> bool:
    """Each query loads its own keys. Under a mask all the keys are loaded once for a whole tile of rows."""
    rows = q.shape[1] * (q.shape[2] // k.shape[2])
    return q.shape[1] * indices.shape[2] * _TILE_ROWS <= k.shape[1] * max(rows, _TILE_ROWS)


def _seen(indices: Tensor, mask: Tensor, seq_k: int) -> Tensor:
    """An indexer fills its quota even with keys that the mask hides."""
    seen = mask[:, 0].expand(*indices.shape[:2], seq_k).gather(2, indices.long().clamp(0, seq_k - 1))
    if seen.is_floating_point():
        torch._assert_async(((seen == 0) | (seen < _HIDING)).all(), _SOFT)
        seen = seen == 0
    return torch.where(seen, indices, -1)


def _selected(indices: Tensor, seq_k: int) -> Tensor:
    places = torch.where((indices >= 0) & (indices < seq_k), indices, seq_k).long()
    marks = torch.zeros(*indices.shape[:2], seq_k + 1, dtype=torch.bool, device=indices.device)
    return marks.scatter(2, places, True)[:, None, :, :seq_k]


def _both(first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() and second.is_floating_point():
        return first + second
    seen, other = (second, first) if first.is_floating_point() else (first, second)
    return torch.where(seen, other, -math.inf) if other.is_floating_point() else seen & other
