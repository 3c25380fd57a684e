"""The reference's gradients by autograd, a block at a time, and the size of the terms that each one sums."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface
from fmhagen.verify import reference
from fmhagen.verify.inputs import Inputs

BLOCK_ELEMENTS = 2**23  # autograd keeps a dozen tensors of this size

# A logit's slope may itself be a difference that cancels, as a saturated tanh's is. fp32 gets it to about 2^-22.
_LEAST_SLOPE = 2.0**-12
_LOGIT_ERROR = 2.0**-20  # of a logit in fp32, relative to the numbers that it is made of

Gradients = dict[str, Tensor]
"""By the name of the input. Those of q, k and v are shaped as in `Inputs`. A bias has one for each score."""


class Upstream(NamedTuple):
    """The gradients of the results. Both start (batch, seq, heads), as `Inputs.q` does."""

    d_out: Tensor
    d_lse: Tensor | None = None


class _Block(NamedTuple):
    """The reference's graph for some rows of some sequences."""

    batches: slice
    rows: slice
    seen: Tensor
    listings: Tensor | None
    kept: Tensor | None
    leaves: dict[str, Tensor]  # a sink has an element for each row, and a parameter or a bias one for each score
    scores: Tensor
    logits: Tensor
    weights: Tensor
    out: Tensor
    lse: Tensor


@dataclass(frozen=True)
class Terms:
    """What the gradients are sums of.

    `squares` has the sums of the squared terms of each vector of a gradient: first over its columns, then for the
    largest column. A bias has one such pair. `live` says which vectors of q, k and v, and which elements of a bias,
    have any terms. `peak` is each row's largest weight, where a key that is listed twice has two.

    ReLU's slope jumps at 0. `doubt` bounds what the logits that fp32 cannot tell from there add to each vector.
    """

    squares: dict[str, Tensor]
    live: dict[str, Tensor]
    peak: Tensor
    doubt: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def zeros(cls, inputs: Inputs, bias: bool = False) -> Self:
        zeros, shapes = inputs.q.new_zeros, _shapes(inputs, bias)
        vectors = {name: (1,) if name == "attn_mask" else shape[:3] for name, shape in shapes.items()}
        squares = {name: zeros((*shape, 2), dtype=torch.float64) for name, shape in vectors.items()}
        rows, keys = (zeros((*vectors[name], 1), dtype=torch.bool) for name in "qk")
        scores = {"attn_mask": zeros(shapes["attn_mask"], dtype=torch.bool)} if bias else {}
        return cls(squares, {"q": rows, "k": keys, "v": keys, **scores}, zeros(vectors["q"], dtype=torch.float64))


def gradients(
    inputs: Inputs,
    upstream: Upstream,
    interface: Interface,
    scale: float,
    dtype: torch.dtype = torch.float64,
    terms: Terms | None = None,
    bias: bool = False,
) -> Gradients:
    """With every step rounded to `dtype`. Any `terms` are filled in on the way. `bias` asks for attn_mask's."""
    wide = torch.promote_types(dtype, torch.float32)
    found = {name: inputs.q.new_zeros(shape, dtype=wide) for name, shape in _shapes(inputs, bias).items()}
    # On autograd's own thread, a first GEMM makes torch warn that there is no CUDA context.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for block in _blocks(inputs, interface, scale, dtype, bias):
            d_out, d_lse = (t if t is None else t[block.batches, block.rows].to(dtype) for t in upstream)
            assert d_out is not None
            if terms:
                _add_terms(terms, block, d_out, d_lse, scale, interface)
            if terms and interface.function == "relu":
                _add_doubt(terms, found, block, d_out, scale, interface)
            results, seeds = ([block.out], [d_out]) if d_lse is None else ([block.out, block.lse], [d_out, d_lse])
            parts = torch.autograd.grad(results, list(block.leaves.values()), seeds, materialize_grads=True)
            for name, part in zip(block.leaves, parts, strict=True):
                if name == "attn_mask":
                    found[name][block.batches, :, block.rows] = part
                elif name in inputs.others:
                    found[name] += part.sum((0, 2, 3))
                else:
                    found[name][block.batches, block.rows if name == "q" else slice(None)] += part
    return {name: t.to(dtype) if name in (*"qkv", "attn_mask") else t for name, t in found.items()}


def _shapes(inputs: Inputs, bias: bool) -> dict[str, tuple[int, ...]]:
    """Of the gradients."""
    tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.others}
    fixed = ("attn_mask", "constant_")
    shapes = {
        name: tuple(t.shape) for name, t in tensors.items() if t.is_floating_point() and not name.startswith(fixed)
    }
    batch, seq_q, heads, _ = inputs.q.shape
    return shapes | {"attn_mask": (batch, heads, seq_q, inputs.k.shape[1])} if bias else shapes


def _blocks(inputs: Inputs, interface: Interface, scale: float, dtype: torch.dtype, bias: bool) -> Iterator[_Block]:
    """A derivative may be NaN where the mask applies, so the leaves are cut off from such places."""
    q, k, v = inputs
    wide = torch.promote_types(dtype, torch.float32)
    sight = reference.Sight(inputs, interface)
    parameters = reference.parameters_of(inputs, interface)
    batch_blocks, row_blocks = reference.blocks_of(inputs, BLOCK_ELEMENTS)
    for batches in batch_blocks:
        keys, values = (reference.fresh(t[batches], dtype).requires_grad_() for t in (k, v))
        for rows in row_blocks:
            where, exists = sight.of(batches, rows), sight.exists(batches, rows)
            where = where._replace(seen=where.seen & exists)
            leaves = {"q": reference.fresh(q[batches, rows], dtype).requires_grad_(), "k": keys, "v": values}
            scores = _only(reference.scores_of(leaves["q"], keys, scale), where.seen)
            leaves |= {name: t.to(wide).expand_as(scores).requires_grad_() for name, t in parameters.items()}
            cut = {name: _only(leaves[name], where.seen) for name in parameters}
            if bias and where.bias is not None:
                leaves["attn_mask"] = where.bias.detach().to(wide).expand_as(scores).requires_grad_()
                where = where._replace(bias=leaves["attn_mask"])
            logits = reference.logits_of(scores, cut, inputs.first_head, interface, where)
            sinks = inputs.others.get("sinks")
            if sinks is not None:
                leaves["sinks"] = sinks = sinks.to(wide).view(-1, 1, 1).expand(*scores.shape[:3], 1).requires_grad_()
                sinks = _only(sinks, exists & (sinks > -math.inf))
            out, lse, weights = reference.weighted(logits, values, sinks, where.listings, interface, where.kept)
            weights, factors = weights * exists, (where.seen, where.listings, where.kept)
            yield _Block(batches, rows, *factors, leaves, scores, logits, weights, out, lse)


def _only(tensor: Tensor, where: Tensor) -> Tensor:
    """The same values, with a gradient only `where`."""
    return tensor.where(where, tensor.detach())


@torch.no_grad()
def _add_terms(
    terms: Terms, block: _Block, d_out: Tensor, d_lse: Tensor | None, scale: float, interface: Interface
) -> None:
    """A logit's gradient is P (dO . V - dO . O + dLSE). A product counts at its likely size, given its vectors.

    With pointwise weights it is their slope times dO . V.
    """
    batches, rows, squares = block.batches, block.rows, terms.squares
    q, k, v, out, d_out = (_squares(t) for t in (*(block.leaves[name] for name in "qkv"), block.out, d_out))
    group, dim = q.shape[1] // k.shape[1], block.out.shape[3]
    k, v = (t.repeat_interleave(group, dim=1) for t in (k, v))
    weights, sink_weight = block.weights[..., :-1], block.weights[..., -1:]
    of_row = d_out[..., :1] * out[..., :1] / dim + (0 if d_lse is None else d_lse.mT.unsqueeze(3).square())
    seen = block.seen.expand_as(weights)
    weights_squared = slopes_squared = weights.square()
    if interface.pointwise:  # nothing makes a row's weights add up to 1, so all may be too small to have their digits
        least = seen * weights.new_tensor(torch.finfo(DTYPES[interface.dtype]).smallest_normal)
        own = (weights > 0).double() if interface.function == "relu" else weights * (1 + _LEAST_SLOPE - weights)
        weights_squared, slopes_squared, of_row = (weights + least).square(), (own + least).square(), 0 * of_row
    kept_squared = 1 if block.kept is None else block.kept.square()
    of_key = slopes_squared * kept_squared * (d_out[..., :1] / dim * v[..., :1].mT)
    of_score = of_key + weights_squared * of_row
    if "attn_mask" in squares and of_score.numel():
        squares["attn_mask"][0, 0] += of_score.sum()
        squares["attn_mask"][0, 1].clamp_(min=of_score.max())
        terms.live["attn_mask"][batches, :, rows] = seen
    if interface.softcap or interface.score:
        by_score, by_parameter = _slopes(block)
        of_score *= by_score.square()
        for name, slope in by_parameter.items():
            by_row = (of_key * slope.square()).sum(3) + of_row[..., 0] * (weights * slope).sum(3).square()
            squares[name] += by_row.sum((0, 2)).unsqueeze(1)
    if "sinks" in squares:
        squares["sinks"] += (sink_weight.square() * of_row).sum((0, 2))
    squares["q"][batches, rows] = (of_score @ k).transpose(1, 2) * scale**2
    for name, by_head in [("k", of_score.mT @ q * scale**2), ("v", (weights_squared * kept_squared).mT @ d_out)]:
        squares[name][batches] += torch.unflatten(by_head, 1, (-1, group)).sum(2).transpose(1, 2)
    terms.live["q"][batches, rows, :, 0] = seen.any(3).mT
    terms.live["k"][batches, :, :, 0] |= torch.unflatten(seen.any(2), 1, (k.shape[1] // group, group)).any(2).mT
    each = block.weights if block.listings is None else block.weights / pad(block.listings, (0, 1)).clamp(min=1)
    terms.peak[batches, rows] = each.amax(3).mT


@torch.no_grad()
def _add_doubt(terms: Terms, like: Gradients, block: _Block, d_out: Tensor, scale: float, interface: Interface) -> None:
    group, offset = d_out.shape[2] // block.leaves["k"].shape[2], interface.offset or 0
    q, k = _squares(block.leaves["q"]).sqrt(), _squares(block.leaves["k"]).sqrt().repeat_interleave(group, dim=1)
    by_score, by_parameter = _slopes(block) if interface.softcap or interface.score else (1, {})
    # The roundings of a product mostly cancel. What is added to a score is near the offset less that score.
    sizes = by_score * abs(scale) * q[..., :1] * k[..., :1].mT / 4 + block.scores.abs() + abs(offset)
    near = block.seen & ((block.logits - offset).abs() < _LOGIT_ERROR * (sizes + (interface.softcap or 0) / 2))
    by_logit = reference.scores_of(d_out, block.leaves["v"], 1.0).abs() * near
    by_product = by_logit * by_score * abs(scale)
    by_key = torch.unflatten(by_product.mT @ q[..., 1:], 1, (-1, group)).sum(2).transpose(1, 2)
    parts: dict[str, tuple[slice | tuple[slice, ...], Tensor]] = {
        "q": ((block.batches, block.rows), (by_product @ k[..., 1:]).transpose(1, 2)),
        "k": (block.batches, by_key),
        "attn_mask": ((block.batches, slice(None), block.rows), by_logit),
        **{name: (slice(None), (by_logit * slope).sum((0, 2, 3))) for name, slope in by_parameter.items()},
    }
    for name in parts.keys() & like.keys():
        if name not in terms.doubt:
            terms.doubt[name] = torch.zeros_like(like[name][..., :1] if name in "qk" else like[name])
        terms.doubt[name][parts[name][0]] += parts[name][1]


def _slopes(block: _Block) -> tuple[Tensor, dict[str, Tensor]]:
    """How much a logit changes with its score, and with each parameter."""
    names = [name for name in block.leaves if name not in (*"qkv", "sinks", "attn_mask")]
    sources, ones = [block.scores, *(block.leaves[name] for name in names)], torch.ones_like(block.logits)
    slopes = torch.autograd.grad(block.logits, sources, ones, retain_graph=True, materialize_grads=True)
    by_score, *by_parameter = (slope.abs().where(block.seen, 0) + _LEAST_SLOPE for slope in slopes)
    return by_score, dict(zip(names, by_parameter, strict=True))


def _squares(vectors: Tensor) -> Tensor:
    """From (batch, seq, heads, dim) to (batch, heads, seq, 2): the squares of the norm and of the largest element."""
    norms = [torch.linalg.vector_norm(vectors, order, dim=3) for order in (2, math.inf)]
    return torch.stack(norms, dim=3).square().transpose(1, 2)
