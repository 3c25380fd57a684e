"""Attention in plain PyTorch, a block of rows at a time so that memory stays small."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch

from fmhagen.codegen.spec import expressions
from fmhagen.runtime.call import dropout
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Interface, member_of
from fmhagen.verify import visibility
from fmhagen.verify.inputs import Inputs, integers, packed
from fmhagen.verify.quantised import fp8_type, score_scales, stored
from fmhagen.verify.visibility import Positions

BLOCK_ELEMENTS = 2**25

_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "neg": torch.neg,
    "abs": torch.abs,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "min": torch.minimum,
    "max": torch.maximum,
}
_POINTWISE = {"sigmoid": torch.sigmoid, "relu": torch.relu}


class Sight:
    """What the rows of a problem see."""

    def __init__(self, inputs: Inputs, interface: Interface) -> None:
        self._inputs, self._interface, device = inputs, interface, inputs.q.device
        self.row_counts, self.key_counts = integers(inputs.row_counts, device), integers(inputs.key_counts, device)

    def of(self, batches: slice, rows: slice) -> Positions:
        inputs, interface, others = self._inputs, self._interface, self._inputs.others
        key_counts = self.key_counts[batches]
        heads = inputs.first_head + torch.arange(inputs.q.shape[2], device=inputs.q.device)
        where = visibility.positions(interface.mask, rows, inputs.k.shape[1], self.row_counts[batches], key_counts)
        if interface.where is not None:
            labels = {name: others[name][batches] for name in visibility.labels_of(interface)}
            where = visibility.under_condition(where, interface.where, labels, key_counts, heads)
        if "attn_mask" in others:
            mask = others["attn_mask"].expand(len(inputs.q), -1, inputs.q.shape[1], inputs.k.shape[1])
            where = visibility.under_mask(where, mask[batches, :, rows])
        if "indices" in others:
            where = visibility.under_indices(where, others["indices"][batches, rows])
        if dropout.KEY in others:
            sequences = inputs.first_sequence + torch.arange(len(inputs.q), device=heads.device)[batches]
            tokens = torch.arange(rows.start, rows.stop, rows.step or 1, device=heads.device)
            places = sequences.view(-1, 1, 1, 1), heads.view(-1, 1, 1), tokens.view(-1, 1), where.k
            where = where._replace(kept=dropout.factors(others[dropout.KEY], *places))
        names = (name for name in others if interface.arguments[name].group == "constants")
        return where._replace(constants={name: others[name][batches, :, None, None] for name in names})

    def exists(self, batches: slice, rows: slice) -> torch.Tensor:
        """Which of the rows are within their sequences, as (batch, 1, rows, 1)."""
        numbers = torch.arange(rows.start, rows.stop, device=self.row_counts.device).unsqueeze(1)
        return numbers < self.row_counts[batches].view(-1, 1, 1, 1)

    def pairs(self, batches: slice = slice(None), rows: slice | None = None) -> torch.Tensor:
        """Whether a row exists and sees a key, as (batch, 1 or heads, rows, keys)."""
        rows = rows or slice(0, self._inputs.q.shape[1])
        return self.of(batches, rows).seen & self.exists(batches, rows)


def attention(
    inputs: Inputs,
    interface: Interface,
    scale: float,
    dtype: torch.dtype = torch.float64,
    fp8_weights: bool = False,
    drift: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE with every step rounded to `dtype`. A ragged batch's are packed into a batch of one.

    Pointwise weights have no use for the LSE of their logits, but it tells which rows see no key, or a NaN.
    `fp8_weights` rounds P to e4m3, and `drift` raises each product of a q and a k by that share of |q| |k|.
    """
    q, _, v = inputs
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=dtype)
    lse = q.new_zeros(q.shape[:3], dtype=dtype)
    sinks = inputs.others["sinks"].view(-1, 1, 1) if "sinks" in inputs.others else None
    for place, where, logits, values in _logit_blocks(inputs, interface, scale, dtype, drift):
        out[place], lse[place], _ = weighted(logits, values, sinks, where.listings, interface, where.kept, fp8_weights)
    if interface.varlen:
        out, lse = packed(out, inputs.rows), packed(lse, inputs.rows)
    return out, lse.mT


def peaks(inputs: Inputs, interface: Interface, scale: float) -> torch.Tensor:
    """Each row's largest logit, as (batch, rows, heads) and packed as the output is. It is -inf where there is none."""
    found = inputs.q.new_full(inputs.q.shape[:3], -math.inf, dtype=torch.float64)
    for place, _, logits, _ in _logit_blocks(inputs, interface, scale, torch.float64):
        found[place] = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(3).mT
    return packed(found, inputs.rows) if interface.varlen else found


def _logit_blocks(
    inputs: Inputs, interface: Interface, scale: float, dtype: torch.dtype, drift: float = 0.0
) -> Iterator[tuple[tuple[slice, slice], Positions, torch.Tensor, torch.Tensor]]:
    """Each block's sequences and rows, what those see, their logits, and their V."""
    q, k, v = inputs
    sight = Sight(inputs, interface)
    parameters = parameters_of(inputs, interface)
    batch_blocks, row_blocks = blocks_of(inputs, BLOCK_ELEMENTS)
    q_fp8, kv_fp8 = fp8_type(interface, "q"), fp8_type(interface, "k")
    # The scales come after the product, so that equal scores stay equal however large they are.
    wide, factor = (torch.float64, scale * score_scales(inputs.others, q)) if kv_fp8 else (dtype, scale)
    for batches in batch_blocks:
        keys, values = fresh(stored(k[batches], kv_fp8), wide), fresh(stored(v[batches], kv_fp8), wide)
        if "v_scale" in inputs.others:
            values *= inputs.others["v_scale"].view(-1, 1)
        for rows in row_blocks:
            where, queries = sight.of(batches, rows), fresh(stored(q[batches, rows], q_fp8), wide)
            scores = scores_of(queries, keys, factor).to(dtype)
            if drift:
                scores += drift * scores_of(queries.norm(2, 3, True), keys.norm(2, 3, True), factor).abs()
            logits = logits_of(scores, parameters, inputs.first_head, interface, where)
            yield (batches, rows), where, logits, values.to(dtype)


def blocks_of(inputs: Inputs, elements: int) -> tuple[list[slice], list[slice]]:
    """Parts of the batch and of the rows, such that one of each makes about so many scores."""
    (batch, seq_q, heads, dim), seq_k = inputs.q.shape, inputs.k.shape[1]
    rows_at_once = max(1, elements // (heads * (seq_k + dim)))
    batch_blocks = _blocks(slice(0, batch), max(1, rows_at_once // max(1, seq_q + min(seq_k, dim))))
    return batch_blocks, [block for rows in inputs.part or [slice(0, seq_q)] for block in _blocks(rows, rows_at_once)]


def fresh(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def parameters_of(inputs: Inputs, interface: Interface) -> dict[str, torch.Tensor]:
    """By argument, shaped to go with the scores."""
    return {n: t.view(-1, 1, 1) for n, t in inputs.others.items() if interface.arguments[n].group == "parameters"}


def scores_of(q: torch.Tensor, k: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """As (batch, heads, rows, keys)."""
    groups = torch.unflatten(q, 2, (k.shape[2], q.shape[2] // k.shape[2]))
    return torch.einsum("bqhgd,bkhd->bhgqk", groups, k).flatten(1, 2) * scale


def logits_of(
    scores: torch.Tensor,
    parameters: Mapping[str, torch.Tensor],
    first_head: int,
    interface: Interface,
    where: Positions,
) -> torch.Tensor:
    wide = torch.promote_types(scores.dtype, torch.float32)  # 16 bits cannot hold a position
    if interface.softcap is not None:
        scores = interface.softcap * torch.tanh(scores / interface.softcap)
    if interface.score is not None:
        named = {member_of(name): tensor for name, tensor in {**parameters, **where.constants}.items()}
        try:
            expression = expressions.parse(interface.score, named)
        except expressions.ScoreError as error:
            raise KernelError(f"the module's score cannot be read: {error}") from None
        heads = first_head + torch.arange(scores.shape[1], device=scores.device).view(-1, 1, 1)
        values = {"score": scores, "q_pos": where.q, "k_pos": where.k, "head": heads, **named}
        scores = _evaluate(expression, {name: t.to(wide) for name, t in values.items()}).to(scores.dtype)
    if where.bias is not None:
        scores = (scores.to(wide) + where.bias.to(wide)).to(scores.dtype)
    return scores.masked_fill(~where.seen, -math.inf)


def _evaluate(expression: expressions.Expression, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if isinstance(expression, expressions.Apply):
        return _OPERATIONS[expression.operation](*(_evaluate(argument, values) for argument in expression.arguments))
    return values[expression] if isinstance(expression, str) else values["score"].new_full((), expression)


def weighted(
    logits: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    listings: torch.Tensor | None = None,
    interface: Interface | None = None,
    kept: torch.Tensor | None = None,
    fp8_weights: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output and the LSE, both starting (batch, rows, heads), and the weights, with the sink's after the keys'.

    The weights are a softmax's, unless `interface` has others, and are those before dropout.
    """
    sinks = logits.new_full((), -math.inf) if sinks is None else sinks.to(logits.dtype)
    with_sink = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], dim=3)
    if interface and interface.pointwise:
        weights, lse = _POINTWISE[interface.function](with_sink - (interface.offset or 0)), with_sink.logsumexp(3)
        weights = weights if listings is None else weights * torch.nn.functional.pad(listings, (0, 1)).to(weights.dtype)
    elif listings is None:
        weights, lse = with_sink.softmax(3), with_sink.logsumexp(3)
    else:
        weights, lse = _counted_softmax(with_sink, torch.nn.functional.pad(listings, (0, 1), value=1))
    weights = weights.masked_fill(with_sink.isneginf(), 0)
    if fp8_weights:
        unit = weights.amax(3, keepdim=True).clamp(min=1e-30) / 256  # which uses most of e4m3's range
        weights = (weights / unit).float().to(torch.float8_e4m3fn).float() * unit
    used = weights[..., :-1] if kept is None else (weights[..., :-1] * kept).to(weights.dtype)
    groups = torch.unflatten(used, 1, (v.shape[2], logits.shape[1] // v.shape[2]))
    return torch.einsum("bhgqk,bkhd->bqhgd", groups, v).flatten(2, 3), lse.mT, weights


def _counted_softmax(logits: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """And the LSE. The maximum is taken off first, as a huge logit would drown the logarithm of its count."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    peak = wide.detach().amax(3, keepdim=True).nan_to_num(neginf=0)
    shifted = wide - peak + counts.clamp(min=1).to(wide.dtype).log()
    return shifted.softmax(3).to(logits.dtype), (shifted.logsumexp(3) + peak[..., 0]).to(logits.dtype)


def _blocks(whole: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]
