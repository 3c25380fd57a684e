"""flash_attn's meanings in float64, for one sequence."""

import math

import torch


def attention(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None, softmax_scale=None, factors=1):
    """(out, lse) of (seq, heads, dim) tensors."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    behind = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q) - torch.arange(len(k), device=q.device)
    if slopes is not None:
        scores = scores - slopes.view(-1, 1, 1) * behind.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2) * factors, v), scores.logsumexp(2)


def rotated(tensor, cos, sin, interleaved):
    """`cos` and `sin` have a row for each of the tensor's, or one for all."""
    result, count = tensor.double(), cos.shape[1]
    for pair in range(count):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + count)
        x, y, c, s = tensor[..., first].double(), tensor[..., second].double(), cos[:, pair, None], sin[:, pair, None]
        result[..., first], result[..., second] = x * c - y * s, x * s + y * c
    return result.to(tensor.dtype)
