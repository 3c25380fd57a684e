"""The cases. Each covers a kind of fault that users have reported against attention kernels.

A case states its problem densely and the trial lays it out, so most cases run under every batch and cache layout,
and in both directions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fmhagen.runtime.interface import Direction, Interface
from fmhagen.verify.cases import calls, gradients, jobs, sequences, shapes, unseen, values, views
from fmhagen.verify.forward_trial import splits_keys


@dataclass(frozen=True)
class Case:
    run: Callable[[Any], None]  # takes the trial of its direction
    applies: Callable[[Interface], bool] = lambda interface: True
    only: Direction | None = None


def _has_lengths(interface: Interface) -> bool:
    return interface.varlen or interface.cache != "dense"


def _rounds_to_fp16(interface: Interface) -> bool:
    return interface.arguments["out"].dtype == "fp16" and not interface.v_is_k


def _can_merge(interface: Interface) -> bool:
    """Cutting the keys into parts would move a mask's diagonal, and a score's positions."""
    unplaced = interface.mask.left is None and interface.mask.right is None and interface.score is None
    return unplaced and not interface.normalized


def _scales_freely(interface: Interface) -> bool:
    """A score may overflow by itself, and fp16 cannot hold gradients that differ by a factor of 1e30."""
    return interface.score is None and (interface.direction, interface.dtype) != ("backward", "fp16")


_ALL = (
    Case(shapes.whole_tiles),
    Case(shapes.ragged),
    Case(shapes.many_tiles),
    Case(shapes.random_shapes),
    Case(shapes.few_queries),
    Case(shapes.grouped_heads),
    Case(shapes.empty),
    Case(shapes.large_extents),
    Case(jobs.few_ctas, only="backward"),
    Case(jobs.few_key_tiles, only="backward"),
    Case(jobs.many_strips, only="backward"),
    Case(jobs.scratch_size, only="backward"),
    Case(values.visible_keys, only="forward"),
    Case(gradients.visible_keys, only="backward"),
    Case(gradients.one_key, only="backward"),
    Case(gradients.through_the_lse, only="backward"),
    Case(gradients.expanded_gradients, only="backward"),
    Case(values.negative_logits),
    Case(values.growing_maximum),
    Case(values.scale),
    Case(values.scale_extreme, _scales_freely),
    Case(values.huge_logits, lambda interface: interface.score is None),  # which fp32 would drown
    Case(values.largest_values, _rounds_to_fp16, only="forward"),
    Case(values.nan_key, only="forward"),
    Case(values.softcap, lambda interface: interface.softcap is not None),
    Case(values.sinks, lambda interface: "sinks" in interface.tensors),
    Case(unseen.later_tokens, lambda interface: interface.mask.right is not None, only="forward"),
    Case(unseen.unseen_keys, lambda interface: interface.mask.open_side is not None),
    Case(views.garbage_past_the_end),
    Case(views.views),
    Case(views.unaddressable_views),
    Case(views.large_offsets),
    Case(sequences.lengths, _has_lengths),
    Case(sequences.short_sequences, only="forward"),
    Case(sequences.mixed_steps, lambda interface: interface.planned, only="forward"),
    Case(sequences.wrong_lengths, lambda interface: interface.cache != "dense"),
    Case(sequences.wrong_offsets, lambda interface: interface.varlen, only="forward"),
    Case(gradients.wrong_offsets, lambda interface: interface.varlen, only="backward"),
    Case(sequences.pages, lambda interface: interface.cache == "paged", only="forward"),
    Case(sequences.wrong_pages, lambda interface: interface.cache == "paged", only="forward"),
    Case(calls.split_counts, splits_keys, only="forward"),
    Case(calls.batch_independence, splits_keys, only="forward"),
    Case(calls.split_keys, _can_merge, only="forward"),
    Case(calls.repeatability),
    Case(calls.side_by_side, only="forward"),
    Case(calls.wrong_tensors),
    Case(views.fenced),  # last, as nothing can run after a fault
)

CASES = {case.run.__name__: case for case in _ALL if case.only != "backward"}
GRADIENT_CASES = {case.run.__name__: case for case in _ALL if case.only != "forward"}


def cases_of(interface: Interface) -> dict[str, Case]:
    return CASES if interface.direction == "forward" else GRADIENT_CASES


def cases_for(interface: Interface) -> list[str]:
    return [name for name, case in cases_of(interface).items() if case.applies(interface)]
