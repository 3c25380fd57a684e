"""The mask that the Transformers backend hands to a model.

A model asks for a mask once a step, and passes it to the attention of each layer. Ours is no tensor but a description:
the band that a query sees, and where each sequence lies inside its padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

Band = tuple[int | None, int | None]
MaskFunction = Callable[..., Any]

OTHERWISE = 'use attn_implementation="sdpa" or "eager" for this'


class Spans(NamedTuple):
    """A padded batch as a ragged one, in which each row starts three sequences.

    They are its own queries and keys, the queries in its right padding, and the keys from there to the next row's.
    """

    queries: Tensor  # cu_seqlens_q
    keys: Tensor  # counted from the start of the row
    rows: Tensor


class Visible(NamedTuple):
    band: Band
    shape: tuple[int, int, int] | None = None  # the batch, queries and keys that it holds for; None for any
    written: int | None = None  # keys of a static cache that hold anything
    spans: Spans | None = None

    @property
    def ndim(self) -> int:
        """Transformers leaves a mask alone unless it has two dimensions."""
        return 4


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
    **_: Any,
) -> Visible:
    if isinstance(attention_mask, Visible):  # with a static cache, `generate` has been here before the model
        return attention_mask
    plain = allow_is_causal_skip or allow_is_bidirectional_skip or mask_function is masking_utils.causal_mask_function
    left, right = band = (_band_at_trace_time if plain else _band_at_run_time)(mask_function)
    shape = (batch_size, q_length, kv_length)
    # The diagonal ends at the last query's own key. Past it, a static cache is still empty.
    diagonal_end = q_offset + q_length - kv_offset
    written = diagonal_end if right == 0 else kv_length
    banded = left is not None or right is not None
    if not banded and _is_whole(attention_mask, kv_offset + kv_length):
        return Visible(band)
    if right == 0 and not isinstance(written, Tensor) and _is_whole(attention_mask, kv_offset + written):
        return Visible(band, shape, written=None if written == kv_length else written)
    present = (torch.arange(kv_length, device=device) < written).expand(batch_size, -1)
    if attention_mask is not None:
        padded = torch.nn.functional.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
        present = present & padded[:, kv_offset:]
    return Visible(band, shape, spans=_spans(present, q_length, diagonal_end if banded else None))


def _band_of(function: MaskFunction) -> Band:
    """Transformers composes a mask from closures. Reading those is exact, and evaluates no seq x seq matrix."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    match made := _unmake(function):
        case "sliding_window_overlay", size:
            return size - 1, None
        case "sliding_window_bidirectional_overlay", reach:
            return reach, reach
        case "and_masks", parts:
            sides = zip(*map(_band_of, parts), strict=True)
            left, right = (min((limit for limit in side if limit is not None), default=None) for side in sides)
            return left, right
        # These overlays change nothing where a row is one sequence, and a multimodal model's prompt has no image.
        case "packed_sequence_mask_function", sequences if (sequences.diff() == 0).all():
            return None, None
        case "remap_positions_for_packed_sequence", inner, positions if (positions.diff() == 1).all():
            return _band_of(inner)
        case "or_masks", (inner, overlay):
            made = _unmake(overlay)
            if made[0] == "blockwise_overlay" and (made[1] < 0).all():
                return _band_of(inner)
    raise ValueError(f"fmhagen has causal, sliding and full masks, and this one comes from {made[0]}: {OTHERWISE}")


# torch.compile cannot trace a look inside a closure. It can make one itself while it traces, if all that is inside is
# constant. An overlay holds a tensor, so there the graph must break.
_band_at_trace_time: Callable[[MaskFunction], Band] = torch.compiler.assume_constant_result(lambda f: _band_of(f))
_band_at_run_time: Callable[[MaskFunction], Band] = torch.compiler.disable(_band_of)


def _unmake(function: MaskFunction) -> tuple[Any, ...]:
    """The name of the function of masking_utils that made this one, then its arguments in alphabetical order."""
    name = getattr(function, "__qualname__", repr(function))
    cells = getattr(function, "__closure__", None)
    if not cells or function.__module__ != masking_utils.__name__:
        return (f"{function.__module__}.{name}",)
    return name.partition(".")[0], *(cell.cell_contents for cell in cells)


def _is_whole(attention_mask: Tensor | None, length: int) -> bool:
    """Whether there is no padding. A trace cannot look, and so takes the way that is right for any."""
    if attention_mask is None:
        return True
    return not is_tracing(attention_mask) and attention_mask.shape[1] >= length and bool(attention_mask.all())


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
        queries = (queries + end - diagonal_end).clamp(min=0)
    first = rows * q_length
    columns = ((first, first + queries, first + q_length), (start, end, end), (rows, rows, rows))
    return Spans(*(torch.stack(column, dim=1).flatten().int() for column in columns))


def _require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(f"{message}: {OTHERWISE}")
