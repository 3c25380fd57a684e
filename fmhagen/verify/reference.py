"""Attention in plain PyTorch, a block of rows at a time so that memory stays small."""

import math

import torch

from fmhagen.runtime.module import Mask

BLOCK_ELEMENTS = 2**25


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, scale: float, dtype: torch.dtype = torch.float64
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE with every step rounded to `dtype`. A row that sees no key gives 0 and -inf."""
    batch, seq_q, heads, dim = q.shape
    seq_k = k.shape[1]
    out = q.new_zeros((batch, seq_q, heads, v.shape[3]), dtype=dtype)
    lse = q.new_full((batch, heads, seq_q), -math.inf, dtype=dtype)
    if not q.numel() or not k.numel():
        return out, lse

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        """The views that are meant to trouble a kernel must not trouble cuBLAS."""
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    rows_at_once = max(1, BLOCK_ELEMENTS // (heads * (seq_k + dim)))
    batches_at_once = max(1, rows_at_once // (seq_q + min(seq_k, dim)))
    for batches in _blocks(batch, batches_at_once):
        keys, values = fresh(k[batches]), fresh(v[batches])
        for rows in _blocks(seq_q, rows_at_once):
            seen = visible(mask, seq_q, seq_k, torch.arange(rows.start, rows.stop, device=q.device))
            out[batches, rows], lse[batches, :, rows] = _attend(fresh(q[batches, rows]), keys, values, seen, scale)
    return out, lse


def visible(mask: Mask, seq_q: int, seq_k: int, rows: torch.Tensor) -> torch.Tensor:
    """Which keys each of the query `rows` sees, as a (rows, keys) matrix."""
    diagonal = rows + (seq_k - seq_q if mask.align == "bottom_right" else 0)
    distance = torch.arange(seq_k, device=rows.device) - diagonal[:, None]
    seen = torch.ones_like(distance, dtype=torch.bool)
    if mask.left is not None:
        seen &= distance >= -mask.left
    if mask.right is not None:
        seen &= distance <= mask.right
    return seen


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    groups = torch.unflatten(q, 2, (k.shape[2], -1))
    scores = (torch.einsum("bqhgd,bkhd->bhgqk", groups, k) * scale).masked_fill(~seen, -math.inf)
    weights = scores.softmax(-1).masked_fill(~seen, 0)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3), scores.logsumexp(-1).flatten(1, 2)


def _blocks(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
