"""The function that a model calls for its mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fmhagen.integrations.transformers.bands import MaskFunction, band_at_run_time, band_at_trace_time
from fmhagen.integrations.transformers.packing import starts_of
from fmhagen.integrations.transformers.visible import OTHERWISE, Spans, Visible, query_starts


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visible | None = None,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: object = None,
    **_: Any,
) -> Visible:
    if isinstance(attention_mask, Visible):  # with a static cache, `generate` has been here before the model
        return attention_mask
    plain = allow_is_causal_skip or allow_is_bidirectional_skip or mask_function is masking_utils.causal_mask_function
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if plain and not chunked:
        band, first = band_at_trace_time(mask_function), None
    else:
        band, first = band_at_run_time(mask_function, kv_offset + kv_length)
    (left, right), sizes = band, (batch_size, q_length, kv_length)
    if first is not None:
        if attention_mask is not None or first.shape != (batch_size, q_length) or kv_length != q_length:
            raise ValueError(f"fmhagen takes packed sequences only with no attention_mask and no cache: {OTHERWISE}")
        return Visible(band, sizes, starts=starts_of(first))
    # The diagonal ends at the last query's own key. Past it, a static cache is still empty.
    diagonal_end = q_offset + q_length - kv_offset
    written = diagonal_end if right == 0 else kv_length
    banded = left is not None or right is not None
    if not banded and _is_whole(attention_mask, kv_offset + kv_length):
        return Visible(band)
    if right == 0 and not isinstance(written, Tensor) and _is_whole(attention_mask, kv_offset + written):
        return Visible(band, sizes, written=None if written == kv_length else written)
    present = (torch.arange(kv_length, device=device) < written).expand(batch_size, -1)
    if attention_mask is not None:
        padded = torch.nn.functional.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
        present = present & padded[:, kv_offset:]
    return Visible(band, sizes, spans=_spans(present, q_length, diagonal_end if banded else None))


def _is_whole(attention_mask: Tensor | None, length: int) -> bool:
    """Whether there is no padding. Where there are no values to look at, the way for padding is right for any."""
    if attention_mask is None:
        return True
    if attention_mask.is_meta or is_tracing(attention_mask):
        return False
    return attention_mask.shape[1] >= length and bool(attention_mask.all())


def _spans(present: Tensor, q_length: int, diagonal_end: int | Tensor | None) -> Spans:
    batch, kv_length = present.shape
    positions, rows = (torch.arange(count, device=present.device) for count in (kv_length, batch))
    start = present.byte().argmax(1)
    end = start + present.sum(1)
    whole = (present == ((positions >= start[:, None]) & (positions < end[:, None]))).all()
    _require(whole, "attention_mask has padding between tokens, and fmhagen takes it only before and after them")
    queries = torch.full_like(end, q_length)
    if diagonal_end is not None:
        _require((end <= diagonal_end).all(), "fmhagen's windows cannot reach keys that come after the last query")
        queries = queries + end - diagonal_end
    keys, rows = (torch.stack(column, dim=1).flatten().int() for column in ((start, end, end), (rows, rows, rows)))
    return Spans(query_starts(queries, q_length), keys, rows)


def _require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition.is_meta and not condition:
        raise ValueError(f"{message}: {OTHERWISE}")
