"""From the function by which Transformers describes a mask to the band that it is."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fmhagen.integrations.transformers.distances import Distances, distances_of
from fmhagen.integrations.transformers.visible import OTHERWISE, Band

MaskFunction = Callable[..., Any]


def _band_of(function: MaskFunction, length: int | None = None, first: Tensor | None = None) -> Band:
    """`length` is above the position of every query and key. A side of -1 hides a query's own key."""
    seen = _distances(function, length, first)
    left, right = (None if reach == math.inf else int(max(reach, -1)) for reach in (seen.high, -seen.low))
    return left, right


def _band_and_packing(function: MaskFunction, length: int) -> tuple[Band, Tensor | None]:
    """The band within a sequence and, if rows hold several, which tokens begin one."""
    match _unmake(function):
        case "and_masks", (inner, overlay) if (first := _first_tokens(overlay)) is not None:
            return _band_of(inner, length, first), first
        case "or_masks", (inner, overlay) if _is_empty_overlay(overlay):
            return _band_and_packing(inner, length)
    return _band_of(function, length), None


def _first_tokens(overlay: MaskFunction) -> Tensor | None:
    match _unmake(overlay):
        case "packed_sequence_mask_function", ids if not _all(ids.diff() == 0) and _all(ids.diff() >= 0):
            first: Tensor = ids.diff(prepend=ids[:, :1] - 1) != 0
            return first
    return None


def _is_empty_overlay(overlay: MaskFunction) -> bool:
    """Multimodal models add their image blocks to a mask of text too."""
    made = _unmake(overlay)
    return made[0] == "blockwise_overlay" and _all(made[1] < 0)


# torch.compile cannot trace a look inside a closure. It can make one itself while it traces, if all that is inside is
# constant. An overlay holds a tensor, so there the graph must break.
band_at_trace_time: Callable[[MaskFunction], Band] = torch.compiler.assume_constant_result(lambda f: _band_of(f))
band_at_run_time: Callable[[MaskFunction, int], tuple[Band, Tensor | None]] = torch.compiler.disable(_band_and_packing)


def _distances(function: MaskFunction, length: int | None, first: Tensor | None) -> Distances:
    """Transformers composes a mask from closures. Reading those is exact, and evaluates no seq x seq matrix.

    With `first`, which marks where packed sequences begin, the answer holds within each of them.
    """
    if function is masking_utils.causal_mask_function:
        return Distances(low=0)
    if function is masking_utils.bidirectional_mask_function:
        return Distances()
    match made := _unmake(function):
        case "sliding_window_overlay", size:
            return Distances(high=size - 1)
        case "sliding_window_bidirectional_overlay", reach:
            return Distances(-reach, reach)
        case "and_masks", parts:
            return functools.reduce(operator.and_, (_distances(part, length, first) for part in parts))
        case "or_masks", parts:
            try:
                return functools.reduce(operator.or_, (_distances(part, length, first) for part in parts))
            except TypeError:
                pass
        # These overlays change nothing where a row is one sequence, lies in one chunk, and has no image.
        case "packed_sequence_mask_function", sequences if _all(sequences.diff() == 0):
            return Distances()
        case "remap_positions_for_packed_sequence", inner, positions if _count_up(positions, first):
            return _distances(inner, None, first)
        case "chunked_overlay", size, _:
            if length is not None and length <= size:
                return Distances()
            raise ValueError(f"fmhagen has no chunks, and this sequence can outgrow one of {size}: {OTHERWISE}")
        case "blockwise_overlay", _ if _is_empty_overlay(function):
            return Distances(math.inf, -math.inf)
        case (_,) if (seen := distances_of(function)) is not None:
            return seen
    raise ValueError(f"fmhagen has causal, sliding and full masks, and this one comes from {made[0]}: {OTHERWISE}")


def _unmake(function: MaskFunction) -> tuple[Any, ...]:
    """The name of the function of masking_utils that made this one, then its arguments in alphabetical order."""
    name = getattr(function, "__qualname__", repr(function))
    cells = getattr(function, "__closure__", None)
    if not cells or function.__module__ != masking_utils.__name__:
        return (f"{function.__module__}.{name}",)
    return name.partition(".")[0], *(cell.cell_contents for cell in cells)


def _count_up(positions: Tensor, first: Tensor | None) -> bool:
    by_one = positions.diff() == 1
    return _all(by_one if first is None else by_one | first[:, 1:])


def _all(conditions: Tensor) -> bool:
    """A meta tensor has no values, and so stands for the inputs that can run."""
    return conditions.is_meta or bool(conditions.all())
