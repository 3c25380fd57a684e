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


def _band_of(function: MaskFunction, length: int | None = None) -> Band:
    """`length` is above the position of every query and key. A side of -1 hides a query's own key."""
    seen = _distances(function, length)
    left, right = (None if reach == math.inf else int(max(reach, -1)) for reach in (seen.high, -seen.low))
    return left, right


# torch.compile cannot trace a look inside a closure. It can make one itself while it traces, if all that is inside is
# constant. An overlay holds a tensor, so there the graph must break.
band_at_trace_time: Callable[[MaskFunction], Band] = torch.compiler.assume_constant_result(lambda f: _band_of(f))
band_at_run_time: Callable[[MaskFunction, int], Band] = torch.compiler.disable(_band_of)


def _distances(function: MaskFunction, length: int | None) -> Distances:
    """Transformers composes a mask from closures. Reading those is exact, and evaluates no seq x seq matrix."""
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
            return functools.reduce(operator.and_, (_distances(part, length) for part in parts))
        case "or_masks", parts:
            try:
                return functools.reduce(operator.or_, (_distances(part, length) for part in parts))
            except TypeError:
                pass
        # These overlays change nothing where a row is one sequence, lies in one chunk, and has no image.
        case "packed_sequence_mask_function", sequences if _all(sequences.diff() == 0):
            return Distances()
        case "remap_positions_for_packed_sequence", inner, positions if _all(positions.diff() == 1):
            return _distances(inner, None)
        case "chunked_overlay", size, _:
            if length is not None and length <= size:
                return Distances()
            raise ValueError(f"fmhagen has no chunks, and this sequence can outgrow one of {size}: {OTHERWISE}")
        case "blockwise_overlay", blocks if _all(blocks < 0):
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


def _all(conditions: Tensor) -> bool:
    """A meta tensor has no values, and so stands for the inputs that can run."""
    return conditions.is_meta or bool(conditions.all())
