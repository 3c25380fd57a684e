"""Attention over part of the keys, and how the parts combine."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch


class Partial(NamedTuple):
    """What a kernel with `normalize: false` returns, all in fp32.

    Attention over these keys alone is `out / row_sum`, and its LSE is `row_max + log(row_sum)`. `row_max` is the
    offset that the exponentials used, which may lie a little below the largest score. It is a constant to autograd,
    so gradients are right for whatever does not depend on that choice. A ragged batch has no batch dimension.
    """

    out: torch.Tensor  # (batch, seq, heads, dim)
    row_max: torch.Tensor  # (batch, heads, seq); -inf for a row that sees no key
    row_sum: torch.Tensor  # (batch, heads, seq)


def merge(parts: Iterable[Partial]) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE, in fp32, of attention over all the parts' keys together. Both are differentiable."""
    parts = _checked(parts)
    maxima = torch.stack([part.row_max for part in parts])
    # Where no part saw a key, any finite offset gives weights of 0; -inf would give NaN.
    offset = maxima.detach().amax(0).clamp(min=torch.finfo(maxima.dtype).min)
    weights = (maxima - offset).exp()
    total = (weights * torch.stack([part.row_sum for part in parts])).sum(0)
    empty = total == 0
    total = total.masked_fill(empty, 1)  # dividing by 0 would make NaN gradients, even where they are not used
    shares = (weights / total).masked_fill(empty, 0)
    out = torch.zeros_like(parts[0].out)
    for part, share in zip(parts, shares, strict=True):
        out.addcmul_(part.out, share.mT.unsqueeze(-1))
    return out, (offset + total.log()).masked_fill(empty, -math.inf)


def _checked(parts: Iterable[Partial]) -> list[Partial]:
    parts = list(parts)
    if not parts:
        raise ValueError("merge needs at least one Partial")
    for index, part in enumerate(parts):
        if not isinstance(part, Partial):
            raise TypeError(f"merge takes a list of Partials, and item {index} is a {type(part).__name__}")
        first = parts[0].out
        if first.dim() not in (3, 4):
            raise ValueError(f"parts[0].out has shape {tuple(first.shape)}, and must end in (seq, heads, dim)")
        rows = (*first.shape[:-3], first.shape[-2], first.shape[-3])
        for name, tensor, shape in zip(Partial._fields, part, (tuple(first.shape), rows, rows), strict=True):
            if tensor.shape != shape or tensor.device != first.device:
                raise ValueError(
                    f"parts[{index}].{name} is {tuple(tensor.shape)} on {tensor.device}, "
                    f"and must be {shape} on {first.device} to go with parts[0].out"
                )
    return parts
