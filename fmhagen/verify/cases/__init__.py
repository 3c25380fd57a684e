"""The cases. Each covers a kind of fault that users have reported against attention kernels.

A case states its problem densely and the trial lays it out, so most cases run under every batch and cache layout.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fmhagen.runtime.interface import Interface
from fmhagen.verify.cases import calls, sequences, shapes, unseen, values, views
from fmhagen.verify.trial import Trial


@dataclass(frozen=True)
class Case:
    run: Callable[[Trial], None]
    applies: Callable[[Interface], bool] = lambda interface: True


def _has_lengths(interface: Interface) -> bool:
    return interface.varlen or interface.cache != "dense"


def _rounds_to_fp16(interface: Interface) -> bool:
    return interface.arguments["out"].dtype == "fp16" and not interface.v_is_k


def _can_merge(interface: Interface) -> bool:
    """Cutting the keys into parts would move a mask's diagonal, and a score's positions."""
    unplaced = interface.mask.left is None and interface.mask.right is None and interface.score is None
    return unplaced and not interface.normalized


CASES = {
    case.run.__name__: case
    for case in (
        Case(shapes.whole_tiles),
        Case(shapes.ragged),
        Case(shapes.many_tiles),
        Case(shapes.random_shapes),
        Case(shapes.few_queries),
        Case(shapes.grouped_heads),
        Case(shapes.empty),
        Case(shapes.large_extents),
        Case(values.visible_keys),
        Case(values.negative_logits),
        Case(values.growing_maximum),
        Case(values.scale),
        Case(values.scale_extreme, lambda interface: interface.score is None),  # which may overflow by itself
        Case(values.huge_logits, lambda interface: interface.score is None),  # which fp32 would drown
        Case(values.largest_values, _rounds_to_fp16),
        Case(values.nan_key),
        Case(values.softcap, lambda interface: interface.softcap is not None),
        Case(values.sinks, lambda interface: "sinks" in interface.tensors),
        Case(unseen.later_tokens, lambda interface: interface.mask.right is not None),
        Case(unseen.unseen_keys, lambda interface: interface.mask.open_side is not None),
        Case(views.garbage_past_the_end),
        Case(views.views),
        Case(views.unaddressable_views),
        Case(views.large_offsets),
        Case(sequences.lengths, _has_lengths),
        Case(sequences.wrong_lengths, lambda interface: interface.cache != "dense"),
        Case(sequences.wrong_offsets, lambda interface: interface.varlen),
        Case(sequences.pages, lambda interface: interface.cache == "paged"),
        Case(sequences.wrong_pages, lambda interface: interface.cache == "paged"),
        Case(calls.split_counts, lambda interface: interface.decode),
        Case(calls.batch_independence, lambda interface: interface.decode),
        Case(calls.split_keys, _can_merge),
        Case(calls.repeatability),
        Case(calls.wrong_tensors),
        Case(views.fenced),  # last, as nothing can run after a fault
    )
}


def cases_for(interface: Interface) -> list[str]:
    return [name for name, case in CASES.items() if case.applies(interface)]
