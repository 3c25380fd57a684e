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
    (batch, seq_q, heads, dim), seq_k = q.shape, k.shape[1]
    out = q.new_zeros((batch, seq_q, heads, v.shape[3]), dtype=dtype)
    lse = q.new_zeros((batch, seq_q, heads), dtype=dtype)
    row_counts, key_counts = integers(inputs.row_counts, q.device), integers(inputs.key_counts, q.device)

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    rows_at_once = max(1, BLOCK_ELEMENTS // (heads * (seq_k + dim)))
    for batches in _blocks(batch, max(1, rows_at_once // max(1, seq_q + min(seq_k, dim)))):
        keys, values = fresh(k[batches]), fresh(v[batches])
        for rows in _blocks(seq_q, rows_at_once):
            where = positions(interface.mask, rows, seq_k, row_counts[batches], key_counts[batches])
            groups = torch.unflatten(fresh(q[batches, rows]), 2, (k.shape[2], heads // k.shape[2]))
            scores = torch.einsum("bqhgd,bkhd->bhgqk", groups, keys).flatten(1, 2) * scale
            logits = _adjusted(scores, inputs, interface, where).masked_fill(~where.seen, -math.inf)
            out[batches, rows], lse[batches, rows] = _weighted(logits, values, inputs.others.get("sinks"))
    if interface.varlen:
        out, lse = packed(out, inputs.rows), packed(lse, inputs.rows)
    return out, lse.mT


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


def _adjusted(scores: torch.Tensor, inputs: Inputs, interface: Interface, where: Positions) -> torch.Tensor:
    if interface.softcap is not None:
        scores = interface.softcap * torch.tanh(scores / interface.softcap)
    if interface.score is None:
        return scores
    heads = inputs.first_head + torch.arange(scores.shape[1], device=scores.device)
    parameters = {member_of(n): t for n, t in inputs.others.items() if interface.arguments[n].group == "parameters"}
    per_head = {name: values.view(-1, 1, 1) for name, values in (parameters | {"head": heads}).items()}
    try:
        expression = expressions.parse(interface.score, parameters)
    except expressions.ScoreError as error:
        raise KernelError(f"the module's score cannot be read: {error}") from None
    wide = torch.promote_types(scores.dtype, torch.float32)  # 16 bits cannot hold a position
    values = {"score": scores, "q_pos": where.q, "k_pos": where.k, **per_head}
    return _evaluate(expression, {name: t.to(wide) for name, t in values.items()}).to(scores.dtype).expand_as(scores)


def _evaluate(expression: expressions.Expression, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if isinstance(expression, expressions.Apply):
        return _OPERATIONS[expression.operation](*(_evaluate(argument, values) for argument in expression.arguments))
    return values[expression] if isinstance(expression, str) else values["score"].new_full((), expression)


def _weighted(logits: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """From (batch, heads, rows, keys) to the output and the LSE, both starting (batch, rows, heads)."""
    sinks = logits.new_full((1,), -math.inf) if sinks is None else sinks.to(logits.dtype)
    with_sink = torch.cat([logits, sinks.view(-1, 1, 1).expand(*logits.shape[:3], 1)], dim=3)
    weights = with_sink.softmax(3)[..., :-1].masked_fill(logits.isneginf(), 0)
    groups = torch.unflatten(weights, 1, (v.shape[2], logits.shape[1] // v.shape[2]))
    return torch.einsum("bhgqk,bkhd->bqhgd", groups, v).flatten(2, 3), with_sink.logsumexp(3).mT


def _blocks(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
