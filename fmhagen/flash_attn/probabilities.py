"""The weights that `return_attn_probs` shows, for tests. No kernel holds them all, so PyTorch works them out again."""

import itertools
import math

import torch
from torch import Tensor

from fmhagen.api.choice import Band
from fmhagen.api.fp8 import output_dtype
from fmhagen.flash_attn.translate import SLOPES
from fmhagen.runtime.call import dropout
from fmhagen.runtime.call.tensors import Tensors

_ROUNDING = 128  # of both extents, as in flash_attn


@torch.no_grad()
def probabilities(
    given: Tensors, band: Band, scale: float | None, cap: float | None, longest: tuple[int, int] | None
) -> Tensor:
    """As (batch, heads, seq_q, seq_k), relative to each row's largest. It is empty without dropout."""
    q, k = given["q"].to(output_dtype(given)), given["k"]
    if dropout.KEY not in given:
        return q.new_empty(0)
    if "page_table" in given:
        raise ValueError("return_attn_probs cannot be used with both block_table and dropout_p")
    queries, keys = (_sequences(each, given.get(name)) for each, name in ((q, "cu_seqlens_q"), (k, "cu_seqlens_k")))
    extents = (-(-int(size) // _ROUNDING) * _ROUNDING for size in longest or (q.shape[1], k.shape[1]))
    found = q.new_zeros((len(queries), q.shape[-2], *extents))
    for index, (own_q, own_k) in enumerate(zip(queries, keys, strict=True)):
        if len(own_q) > found.shape[2] or len(own_k) > found.shape[3]:
            raise ValueError(f"sequence {index} is longer than max_seqlen_q or max_seqlen_k")
        if len(own_q) and len(own_k):
            found[index, :, : len(own_q), : len(own_k)] = _signed_weights(given, index, own_q, own_k, band, scale, cap)
    return found


def _sequences(tensor: Tensor, offsets: Tensor | None) -> list[Tensor]:
    return list(tensor) if offsets is None else [tensor[a:b] for a, b in itertools.pairwise(offsets.tolist())]


def _signed_weights(
    given: Tensors, index: int, q: Tensor, k: Tensor, band: Band, scale: float | None, cap: float | None
) -> Tensor:
    (seq_q, heads, dim), (left, right) = q.shape, (math.inf if side is None else side for side in band)
    head, token, key = (torch.arange(count, device=q.device) for count in (heads, seq_q, len(k)))
    head, token = head.view(-1, 1, 1), token.view(-1, 1)
    logits = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(heads // k.shape[1], dim=1))
    logits *= dim**-0.5 if scale is None else scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    ahead = key - token - (len(k) - seq_q)
    if SLOPES in given:
        logits -= given[SLOPES][index].view(-1, 1, 1) * ahead.abs()
    seen = (ahead >= -left) & (ahead <= right)
    weights = (logits - logits.masked_fill(~seen, -math.inf).amax(2, keepdim=True)).exp()
    kept = dropout.factors(given[dropout.KEY], head.new_full((), index), head, token, key) > 0
    least = torch.finfo(q.dtype).smallest_normal * torch.finfo(q.dtype).eps  # so that a dropped one stays below 0
    return torch.where(kept, weights, -weights.clamp(min=least)).masked_fill(~seen, 0)
