"""Attention in plain PyTorch, a block of rows at a time so that memory stays small."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from fmhagen.codegen.spec import expressions
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Interface, Mask, member_of
from fmhagen.verify.inputs import Inputs, integers, packed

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


class Positions(NamedTuple):
    """These broadcast to (batch, 1, rows, keys)."""

    q: torch.Tensor  # each row's diagonal key
    k: torch.Tensor
    seen: torch.Tensor


def attention(
    inputs: Inputs, interface: Interface, scale: float, dtype: torch.dtype = torch.float64
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE with every step rounded to `dtype`. A ragged batch's are packed into a batch of one."""
    q, k, v = inputs
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=dtype)
    lse = q.new_zeros(q.shape[:3], dtype=dtype)
    row_counts, key_counts = integers(inputs.row_counts, q.device), integers(inputs.key_counts, q.device)
    parameters = parameters_of(inputs, interface)
    batch_blocks, row_blocks = blocks_of(inputs, BLOCK_ELEMENTS)
    for batches in batch_blocks:
        keys, values = fresh(k[batches], dtype), fresh(v[batches], dtype)
        for rows in row_blocks:
            where = positions(interface.mask, rows, k.shape[1], row_counts[batches], key_counts[batches])
            scores = scores_of(fresh(q[batches, rows], dtype), keys, scale)
            logits = logits_of(scores, parameters, inputs.first_head, interface, where)
            sinks = inputs.others["sinks"].view(-1, 1, 1) if "sinks" in inputs.others else None
            out[batches, rows], lse[batches, rows], _ = weighted(logits, values, sinks)
    if interface.varlen:
        out, lse = packed(out, inputs.rows), packed(lse, inputs.rows)
    return out, lse.mT


def blocks_of(inputs: Inputs, elements: int) -> tuple[list[slice], list[slice]]:
    """Parts of the batch and of the rows, such that one of each makes about so many scores."""
    (batch, seq_q, heads, dim), seq_k = inputs.q.shape, inputs.k.shape[1]
    rows_at_once = max(1, elements // (heads * (seq_k + dim)))
    return _blocks(batch, max(1, rows_at_once // max(1, seq_q + min(seq_k, dim)))), _blocks(seq_q, rows_at_once)


def fresh(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def positions(mask: Mask, rows: slice, seq_k: int, row_counts: torch.Tensor, key_counts: torch.Tensor) -> Positions:
    row_counts, key_counts = row_counts.view(-1, 1, 1, 1), key_counts.view(-1, 1, 1, 1)
    k_pos = torch.arange(seq_k, device=key_counts.device)
    q_pos = torch.arange(rows.start, rows.stop, device=key_counts.device).view(1, 1, -1, 1)
    if mask.align == "bottom_right":
        q_pos = q_pos + key_counts - row_counts
    seen = (k_pos < key_counts).expand(-1, -1, rows.stop - rows.start, -1)
    if mask.left is not None:
        seen = seen & (k_pos >= q_pos - mask.left)
    if mask.right is not None:
        seen = seen & (k_pos <= q_pos + mask.right)
    return Positions(q_pos, k_pos, seen)


def parameters_of(inputs: Inputs, interface: Interface) -> dict[str, torch.Tensor]:
    """By argument, shaped to go with the scores."""
    return {n: t.view(-1, 1, 1) for n, t in inputs.others.items() if interface.arguments[n].group == "parameters"}


def scores_of(q: torch.Tensor, k: torch.Tensor, scale: float) -> torch.Tensor:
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
    if interface.softcap is not None:
        scores = interface.softcap * torch.tanh(scores / interface.softcap)
    if interface.score is not None:
        named = {member_of(name): tensor for name, tensor in parameters.items()}
        try:
            expression = expressions.parse(interface.score, named)
        except expressions.ScoreError as error:
            raise KernelError(f"the module's score cannot be read: {error}") from None
        heads = first_head + torch.arange(scores.shape[1], device=scores.device).view(-1, 1, 1)
        wide = torch.promote_types(scores.dtype, torch.float32)  # 16 bits cannot hold a position
        values = {"score": scores, "q_pos": where.q, "k_pos": where.k, "head": heads, **named}
        scores = _evaluate(expression, {name: t.to(wide) for name, t in values.items()}).to(scores.dtype)
    return scores.masked_fill(~where.seen, -math.inf)


def _evaluate(expression: expressions.Expression, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if isinstance(expression, expressions.Apply):
        return _OPERATIONS[expression.operation](*(_evaluate(argument, values) for argument in expression.arguments))
    return values[expression] if isinstance(expression, str) else values["score"].new_full((), expression)


def weighted(
    logits: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output and the LSE, both starting (batch, rows, heads), and the weights, with the sink's after the keys'."""
    sinks = logits.new_full((), -math.inf) if sinks is None else sinks.to(logits.dtype)
    with_sink = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], dim=3)
    weights = with_sink.softmax(3).masked_fill(with_sink.isneginf(), 0)
    groups = torch.unflatten(weights[..., :-1], 1, (v.shape[2], logits.shape[1] // v.shape[2]))
    return torch.einsum("bhgqk,bkhd->bqhgd", groups, v).flatten(2, 3), with_sink.logsumexp(3).mT, weights


def _blocks(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
