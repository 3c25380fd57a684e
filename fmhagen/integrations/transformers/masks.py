"""The function that a model calls for its mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fmhagen.integrations.transformers.models import computes_with_mask
from fmhagen.integrations.transformers.packing import starts_of
from fmhagen.integrations.transformers.reading import MaskFunction, Reading, read_at_run_time, read_at_trace_time
from fmhagen.integrations.transformers.rules import Frame, holds
from fmhagen.integrations.transformers.visible import FULL, Spans, Visible, query_starts

_UNREAD = "fmhagen cannot read attention_mask while it is traced, and then takes"


def describe_mask(*, attention_mask: Tensor | Visible | None = None, **arguments: Any) -> Visible | Tensor | None:
    if isinstance(attention_mask, Visible):  # with a static cache, `generate` has been here before the model
        return attention_mask
    if computes_with_mask(arguments.get("config")):
        mask: Tensor | None = masking_utils.eager_mask(attention_mask=attention_mask, **arguments)
        return mask
    if (visible := _without_tensor(attention_mask, **arguments)) is not None:
        return visible
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    seen = masking_utils.sdpa_mask(attention_mask=attention_mask, **arguments)
    return Visible(FULL, (arguments["batch_size"], arguments["q_length"], arguments["kv_length"]), tensor=seen)


def _without_tensor(
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: object = None,
    **_: Any,
) -> Visible | None:
    frame = Frame(batch_size, q_length, kv_length, q_offset, kv_offset, device, {})
    plain = allow_is_causal_skip or allow_is_bidirectional_skip or mask_function is masking_utils.causal_mask_function
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if plain and not chunked and (constant := read_at_trace_time(mask_function)) is not None:
        band, where = constant
        return _placed(Reading(band, where, {}, band[1] != 0), frame, attention_mask)
    reading = read_at_run_time(mask_function, frame, attention_mask is None and kv_length == q_length)
    return None if reading is None else _placed(reading, frame, attention_mask)


def _placed(reading: Reading, frame: Frame, attention_mask: Tensor | None) -> Visible | None:
    """The rule, with the padding and the cache's end. None if the kernel cannot line the queries up with the keys."""
    band, where, kv_length, kv_offset = reading.band, reading.where, frame.kv_length, frame.kv_offset
    sizes = (frame.batch, frame.q_length, kv_length)
    if reading.first is not None:
        return Visible(band, sizes, starts=starts_of(reading.first))
    # The diagonal ends at the last query's own key. Past it, a static cache is still empty.
    diagonal = band[0] is not None or band[1] is not None or (where is not None and "q_pos" in where)
    end = frame.q_offset + frame.q_length - kv_offset if diagonal else kv_length
    fixed = not isinstance(end, Tensor)
    written = None if fixed and end == kv_length else end
    whole = attention_mask is None or (not isinstance(end, Tensor) and _is_whole(attention_mask, kv_offset + end))
    if where is None and whole and (not diagonal or (fixed and band[1] == 0)):
        return Visible(band, sizes, written) if diagonal else Visible(band)
    positions = torch.arange(kv_length, device=frame.device)
    present = (positions < (kv_length if reading.sees_ahead else end)).expand(frame.batch, -1)
    if attention_mask is not None:
        padded = torch.nn.functional.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
        present = present & padded[:, kv_offset:]
    ahead = reading.sees_ahead and written is not None
    if ahead and not _holds(~present | (positions < end), f"{_UNREAD} no keys that come after the last query"):
        return None
    if where is None and (spans := _spans(present, frame.q_length, end if diagonal else None)) is not None:
        return Visible(band, sizes, written, spans, present=None if attention_mask is None else present)
    if fixed and end > kv_length:
        return None
    return Visible(band, sizes, written, where=where, labels=reading.labels, present=None if whole else present.int())


def _is_whole(attention_mask: Tensor, length: int) -> bool:
    """Whether there is no padding. Where there are no values to look at, the way for padding is right for any."""
    if attention_mask.is_meta or is_tracing(attention_mask):
        return False
    return attention_mask.shape[1] >= length and bool(attention_mask.all())


def _spans(present: Tensor, q_length: int, diagonal_end: int | Tensor | None) -> Spans | None:
    """None if there is padding between tokens."""
    batch, kv_length = present.shape
    positions, rows = (torch.arange(count, device=present.device) for count in (kv_length, batch))
    start = present.byte().argmax(1)
    end = start + present.sum(1)
    inside = (positions >= start[:, None]) & (positions < end[:, None])
    if not _holds(present == inside, f"{_UNREAD} no padding between tokens"):
        return None
    queries = torch.full_like(end, q_length)
    if diagonal_end is not None:
        queries = queries + end - diagonal_end
    keys, rows = (torch.stack(column, dim=1).flatten().int() for column in ((start, end, end), (rows, rows, rows)))
    return Spans(query_starts(queries, q_length), keys, rows)


def _holds(conditions: Tensor, otherwise: str) -> bool:
    """A graph has one route, and checks on the GPU that it is the right one."""
    if not is_tracing(conditions):
        return holds(conditions)
    torch._assert_async(conditions.all(), otherwise)
    return True
