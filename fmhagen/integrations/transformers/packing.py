"""Sequences that are packed in one row. Each way of declaring them becomes `cu_seqlens` over the flattened batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from fmhagen.integrations.transformers.visible import BLOCK, OTHERWISE, SEQUENCE, Visible

_NO_TILING = "fmhagen needs cu_seq_lens_q and cu_seq_lens_k to be equal, and to rise from 0 to the number of keys"
_UNREAD = "position_ids restart, and fmhagen cannot read them while it is traced: pass cu_seq_lens_q and cu_seq_lens_k"
_READINGS = WeakIdKeyDictionary()


def starts_of(first: Tensor) -> Tensor:
    """`first` marks each token of (batch, seq) that begins a sequence. A row always begins one."""
    marks = torch.nn.functional.pad(first[:, 1:], (1, 0), value=True).flatten()
    return torch.nn.functional.pad(marks, (0, 1), value=True).nonzero().flatten().int()


def last_queries(starts: Tensor, seq_q: int, seq_k: int) -> Tensor:
    """The same sequences, in a layer that computes only the last `seq_q` tokens of each row."""
    if seq_q == seq_k:
        return starts
    return starts // seq_k * seq_q + (starts % seq_k - (seq_k - seq_q)).clamp(min=0)


def starts_in_layer(module: torch.nn.Module, visible: Visible, k: Tensor, others: dict[str, Any]) -> Tensor | None:
    """None if each row is one sequence. `k` is (batch, seq, heads, dim)."""
    batch, seq = k.shape[:2]
    padded = visible.spans is not None or visible.present is not None
    if others.get("cu_seq_lens_q") is not None or others.get("cu_seq_lens_k") is not None:
        if batch != 1 or padded:
            raise ValueError("fmhagen takes cu_seq_lens_q for a batch of one row, with no attention_mask")
        return _declared(others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k"), seq).to(k.device, torch.int32)
    if visible.starts is not None:
        return visible.starts.to(k.device)
    # Transformers' masks overlook packing when there is a cache, and in some models always. Training on such a mask
    # would mix the sequences without a word, so we look for ourselves, as its FlashAttention backend does.
    positions = others.get("position_ids")
    labels = visible.labels or {}
    causal = visible.band[1] == 0 or BLOCK in labels
    if not (isinstance(positions, Tensor) and module.training and causal) or padded or SEQUENCE in labels:
        return None
    if positions.is_meta or positions.dim() != 2 or positions.shape[0] not in (1, batch) or positions.shape[1] != seq:
        return None
    if is_tracing(positions):
        torch._assert_async(~_restarts(positions)[:, 1:].any(), _UNREAD)
        return None
    starts: Tensor | None = _read_once(_restarting, (positions,), batch)
    return None if starts is None else starts.to(k.device)


def _declared(queries: Tensor | None, keys: Tensor | None, tokens: int) -> Tensor:
    if not (isinstance(queries, Tensor) and isinstance(keys, Tensor)) or keys.dim() != 1 or queries.shape != keys.shape:
        raise ValueError("fmhagen needs cu_seq_lens_q and cu_seq_lens_k together, as 1D tensors of one length")
    if is_tracing(keys):
        torch._assert_async(_tiles(queries, keys, tokens), _NO_TILING)
    elif not keys.is_meta and not _read_once(lambda *given: bool(_tiles(*given)), (queries, keys), tokens):
        raise ValueError(f"{_NO_TILING}, which is {tokens} in this layer: {OTHERWISE}")
    return keys


def _tiles(queries: Tensor, keys: Tensor, tokens: int) -> Tensor:
    return (queries == keys).all() & (keys.diff() >= 0).all() & (keys[:1] == 0).any() & (keys[-1:] == tokens).any()


def _restarts(positions: Tensor) -> Tensor:
    return positions == positions.amin(1, keepdim=True)


def _restarting(positions: Tensor, batch: int) -> Tensor | None:
    starts = starts_of(_restarts(positions).expand(batch, -1))
    return starts if len(starts) > batch + 1 else None


def _read_once(read: Callable[..., Any], tensors: tuple[Tensor, ...], size: int) -> Any:
    """Every layer gets the same tensors, and each reading makes the host wait for the GPU."""
    if any(tensor.is_inference() for tensor in tensors):  # there is no telling whether they were written to
        return read(*tensors, size)
    state = (size, *((id(tensor), tensor._version) for tensor in tensors))
    if (known := _READINGS.get(tensors[0])) is None or known[0] != state:
        _READINGS[tensors[0]] = known = (state, read(*tensors, size))
    return known[1]
