"""The cases. Each covers a kind of fault that users have reported against attention kernels.

A case states its problem densely and the trial lays it out, so most cases run under every batch and cache layout,
and in both directions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fmhagen.runtime.interface import Direction, Interface
from fmhagen.verify.cases import (
    caches,
    calls,
    chosen,
    conditions,
    dropout,
    fp8,
    gradients,
    jobs,
    mask_views,
    masks,
    sequences,
    shapes,
    unseen,
    values,
    views,
    weights,
)
from fmhagen.verify.forward_trial import splits_keys
from fmhagen.verify.visibility import chooses_keys, is_biased, labels_of, mask_tensors_of


@dataclass(frozen=True)
class Case:
    run: Callable[[Any], None]  # takes the trial of its direction
    applies: Callable[[Interface], bool] = lambda interface: True
    only: Direction | None = None


def _has_lengths(interface: Interface) -> bool:
    return interface.varlen or interface.cache != "dense"


def _only_reads(interface: Interface) -> bool:
    return not interface.appends


def _has_maximum(interface: Interface) -> bool:
    return interface.offset is None


def _has_offset(interface: Interface) -> bool:
    return interface.offset is not None


def _has_bare_offset(interface: Interface) -> bool:
    """Of a softmax whose logits are its scores."""
    return _has_offset(interface) and not (interface.pointwise or interface.softcap or interface.score)


def _takes_huge_logits(interface: Interface) -> bool:
    """fp32 would drown what a score adds to them."""
    return _has_maximum(interface) and interface.score is None


def _rounds_to_fp16(interface: Interface) -> bool:
    return (
        _has_maximum(interface)
        and interface.arguments["out"].dtype == "fp16"
        and not (interface.v_is_k or interface.drops)
    )


def _can_merge(interface: Interface) -> bool:
    """Cutting the keys into parts would move a mask's diagonal, and the positions that other steps go by."""
    unplaced = interface.mask.left is None and interface.mask.right is None and interface.score is None
    return unplaced and interface.where is None and not (interface.normalized or interface.drops)


def _scales_freely(interface: Interface) -> bool:
    """A score may overflow by itself, and fp16 cannot hold gradients that differ by a factor of 1e30."""
    return _takes_huge_logits(interface) and (interface.direction, interface.dtype) != ("backward", "fp16")


def _is_fp8(interface: Interface) -> bool:
    return interface.kv_dtype is not None


def _has_bf16_queries_on_fp8(interface: Interface) -> bool:
    return _is_fp8(interface) and interface.arguments["q"].dtype == "bf16"


def _weighs_fp8_by_one(interface: Interface) -> bool:
    """Equal scores have weights of 1. Any other weight would be rounded in the same way for every key."""
    return _is_fp8(interface) and _has_maximum(interface) and interface.score is None


def _has_mask(interface: Interface) -> bool:
    return "attn_mask" in interface.arguments


def _has_labels(interface: Interface) -> bool:
    return bool(labels_of(interface))


def _has_mask_tensors(interface: Interface) -> bool:
    return bool(mask_tensors_of(interface))


def _has_mask_strides(interface: Interface) -> bool:
    return any(len(interface.arguments[name].caller_dims) > 1 for name in mask_tensors_of(interface))


def _can_be_long(interface: Interface) -> bool:
    """A bias's gradient is quadratic."""
    return interface.where is not None and "d_attn_mask" not in interface.arguments


def _fits_most_positions(interface: Interface) -> bool:
    """The reference holds K and V in float64. A score may leave the keys that have a V no weight."""
    narrow = interface.head_dim_qk + interface.head_dim_v <= 256
    return interface.patterned and narrow and not interface.v_is_k and interface.score is None


_ALL = (
    Case(shapes.whole_tiles),
    Case(shapes.ragged),
    Case(shapes.many_tiles),
    Case(shapes.random_shapes),
    Case(shapes.few_queries),
    Case(shapes.grouped_heads),
    Case(shapes.empty, _only_reads),
    Case(shapes.large_extents),
    Case(jobs.few_ctas, only="backward"),
    Case(jobs.few_key_tiles, only="backward"),
    Case(jobs.many_strips, only="backward"),
    Case(jobs.scratch_size, lambda interface: interface.direction == "backward" or interface.patterned),
    Case(values.visible_keys, only="forward"),
    Case(gradients.visible_keys, only="backward"),
    Case(gradients.one_key, only="backward"),
    Case(gradients.through_the_lse, lambda interface: not interface.pointwise, only="backward"),
    Case(gradients.expanded_gradients, only="backward"),
    Case(values.negative_logits, _has_maximum),
    Case(values.growing_maximum, _has_maximum),
    Case(values.scale, _has_maximum),
    Case(values.scale_extreme, _scales_freely),
    Case(values.huge_logits, _takes_huge_logits),
    Case(weights.far_logits, _has_offset),
    Case(weights.any_scale, _has_offset),
    Case(weights.beyond_the_maximum, _has_bare_offset, only="forward"),
    Case(values.largest_values, _rounds_to_fp16, only="forward"),
    Case(values.nan_key, only="forward"),
    Case(values.softcap, lambda interface: interface.softcap is not None),
    Case(values.sinks, lambda interface: "sinks" in interface.tensors),
    Case(fp8.known_scales, _weighs_fp8_by_one, only="forward"),
    Case(fp8.head_scales, _is_fp8, only="forward"),
    Case(fp8.odd_scales, _is_fp8, only="forward"),
    Case(fp8.far_queries, _has_bf16_queries_on_fp8, only="forward"),
    Case(fp8.every_code, _is_fp8, only="forward"),
    Case(fp8.long_sum, _weighs_fp8_by_one, only="forward"),
    Case(fp8.long_mean, _is_fp8, only="forward"),
    Case(dropout.any_probability, lambda interface: interface.drops),
    Case(unseen.later_tokens, lambda interface: interface.mask.right is not None, only="forward"),
    Case(unseen.unseen_keys, lambda interface: interface.mask.open_side is not None),
    Case(masks.full_blocks, lambda interface: interface.patterned),
    Case(masks.skipped_tiles, lambda interface: interface.patterned),
    Case(masks.most_positions, _fits_most_positions, only="forward"),
    Case(masks.dead_rows, _has_mask),
    Case(masks.mask_broadcasts, _has_mask),
    Case(masks.dense_bias, is_biased),
    Case(masks.changed_masks, _has_mask_tensors),
    Case(conditions.label_edges, _has_labels),
    Case(conditions.extreme_labels, _has_labels),
    Case(conditions.long_condition, _can_be_long),
    Case(chosen.chosen_counts, chooses_keys),
    Case(chosen.repeated_indices, chooses_keys),
    Case(chosen.wrong_indices, chooses_keys),
    Case(views.garbage_past_the_end),
    Case(views.views),
    Case(views.unaddressable_views, _only_reads),
    Case(views.large_offsets),
    Case(mask_views.mask_views, _has_mask_tensors),
    Case(mask_views.mask_offsets, _has_mask_strides),
    Case(sequences.lengths, _has_lengths),
    Case(sequences.short_sequences, only="forward"),
    Case(sequences.mixed_steps, lambda interface: interface.planned, only="forward"),
    Case(sequences.wrong_lengths, lambda interface: interface.cache != "dense" and _only_reads(interface)),
    Case(caches.wrong_places, lambda interface: interface.cache == "pooled" and _only_reads(interface), only="forward"),
    Case(caches.appended, lambda interface: interface.appends, only="forward"),
    Case(sequences.wrong_offsets, lambda interface: interface.varlen, only="forward"),
    Case(gradients.wrong_offsets, lambda interface: interface.varlen, only="backward"),
    Case(sequences.pages, lambda interface: interface.cache == "paged", only="forward"),
    Case(sequences.wrong_pages, lambda interface: interface.cache == "paged", only="forward"),
    Case(calls.split_counts, splits_keys, only="forward"),
    Case(calls.batch_independence, lambda interface: splits_keys(interface) and not interface.drops, only="forward"),
    Case(calls.split_keys, _can_merge, only="forward"),
    Case(calls.repeatability),
    Case(calls.side_by_side, only="forward"),
    Case(calls.wrong_tensors),
    Case(views.fenced),  # last, as nothing can run after a fault
    Case(mask_views.mask_fenced, _has_mask_tensors),
)

CASES = {case.run.__name__: case for case in _ALL if case.only != "backward"}
GRADIENT_CASES = {case.run.__name__: case for case in _ALL if case.only != "forward"}


def cases_of(interface: Interface) -> dict[str, Case]:
    return CASES if interface.direction == "forward" else GRADIENT_CASES


def cases_for(interface: Interface) -> list[str]:
    return [name for name, case in cases_of(interface).items() if case.applies(interface)]
