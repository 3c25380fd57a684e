"""From the function by which Transformers describes a mask to the rule that it is."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from fmhagen.codegen.spec import conditions
from fmhagen.codegen.spec.expressions import ScoreError
from fmhagen.integrations.transformers.distances import Distances, distances_of
from fmhagen.integrations.transformers.rules import Frame, NoRuleError, Rule, all_of, holds, same
from fmhagen.integrations.transformers.symbols import condition_of
from fmhagen.integrations.transformers.visible import BLOCK, SEQUENCE, Band

MaskFunction = Callable[..., Any]

_MOST_LABELS = 3  # a kernel takes four, and a layer may add one for padding or packing
_NOTHING = Rule(Distances(math.inf, -math.inf))


class Reading(NamedTuple):
    band: Band
    where: str | None
    labels: dict[str, Tensor]
    sees_ahead: bool
    first: Tensor | None = None  # if the band holds within packed sequences, the tokens that begin one


def _without_tensors(function: MaskFunction) -> tuple[Band, str | None] | None:
    try:
        return _for_the_kernel(_rule(function, None, None))
    except NoRuleError:
        return None


def _read(function: MaskFunction, frame: Frame, may_be_ragged: bool) -> Reading | None:
    """None if only a tensor says this mask."""
    try:
        rule, first = _rule_and_packing(function, frame, may_be_ragged)
        band, where = _for_the_kernel(rule)
        return Reading(band, where, _labels_of(where, frame), rule.sees_ahead, first)
    except NoRuleError:
        return None


# torch.compile cannot trace a look inside a closure. It can make one itself while it traces, if all that is inside is
# constant. An overlay holds a tensor, so there the graph must break.
read_at_trace_time: Callable[[MaskFunction], tuple[Band, str | None] | None] = torch.compiler.assume_constant_result(
    lambda function: _without_tensors(function)
)
read_at_run_time: Callable[[MaskFunction, Frame, bool], Reading | None] = torch.compiler.disable(_read)


def _for_the_kernel(rule: Rule) -> tuple[Band, str | None]:
    """A kernel's band always holds the diagonal, so one that does not is said by the condition."""
    reaches = (rule.seen.high, -rule.seen.low)
    left, right = (None if reach == math.inf else int(max(reach, 0)) for reach in reaches)
    return (left, right), rule.text() if min(reaches) < 0 else rule.where


def _labels_of(where: str | None, frame: Frame) -> dict[str, Tensor]:
    if where is None:
        return {}
    try:
        longest = conditions.parse(f"{all_of(where, same(SEQUENCE))}", (*frame.labels, SEQUENCE))
    except ScoreError as error:
        raise NoRuleError("the condition is too long") from error
    used = {leaf.name for leaf in conditions.leaves(longest) if isinstance(leaf, conditions.Label)}
    if len(labels := {name: each for name, each in frame.labels.items() if name in used}) > _MOST_LABELS:
        raise NoRuleError("the condition has too many labels")
    return labels


def _rule_and_packing(function: MaskFunction, frame: Frame, may_be_ragged: bool) -> tuple[Rule, Tensor | None]:
    match _unmake(function):
        case "and_masks", (inner, overlay) if (first := _first_tokens(overlay)) is not None:
            rule = _rule(inner, frame, first)
            if may_be_ragged and first.shape == (frame.batch, frame.q_length) and not _for_the_kernel(rule)[1]:
                return rule, first
            return rule & _rule(overlay, frame, None), None
        case "or_masks", (inner, overlay) if _is_empty_overlay(overlay):
            return _rule_and_packing(inner, frame, may_be_ragged)
    return _rule(function, frame, None), None


def _first_tokens(overlay: MaskFunction) -> Tensor | None:
    match _unmake(overlay):
        case "packed_sequence_mask_function", ids if not holds(ids.diff() == 0) and holds(ids.diff() >= 0):
            first: Tensor = ids.diff(prepend=ids[:, :1] - 1) != 0
            return first
    return None


def _is_empty_overlay(overlay: MaskFunction) -> bool:
    """Multimodal models add their image blocks to a mask of text too."""
    made = _unmake(overlay)
    return made[0] == "blockwise_overlay" and holds(made[1] < 0)


def _rule(function: MaskFunction, frame: Frame | None, first: Tensor | None) -> Rule:
    """Transformers composes a mask from closures. Reading those is exact, and evaluates no seq x seq matrix.

    With `first`, which marks where packed sequences begin, the answer holds within each of them.
    """
    if function is masking_utils.causal_mask_function:
        return Rule(Distances(low=0))
    if function is masking_utils.bidirectional_mask_function:
        return Rule(Distances())
    match _unmake(function):
        case "sliding_window_overlay", size:
            return Rule(Distances(high=size - 1))
        case "sliding_window_bidirectional_overlay", reach:
            return Rule(Distances(-reach, reach))
        case "and_masks", parts:
            return functools.reduce(operator.and_, (_rule(part, frame, first) for part in parts), Rule(Distances()))
        case "or_masks", parts:
            return functools.reduce(operator.or_, (_rule(part, frame, first) for part in parts), _NOTHING)
        case (_,) if (seen := distances_of(function)) is not None:
            return Rule(seen)
    if frame is None:
        raise NoRuleError("this mask holds a tensor")
    return _overlay(function, frame, first)


def _overlay(function: MaskFunction, frame: Frame, first: Tensor | None) -> Rule:
    """An overlay that changes nothing gives no condition, so that its mask stays a band."""
    match _unmake(function):
        case "packed_sequence_mask_function", sequences:
            if holds(sequences.diff() == 0):
                return Rule(Distances())
            return _apart(frame, SEQUENCE, frame.look_up(sequences))
        case "remap_positions_for_packed_sequence", inner, positions:
            if not _count_up(positions, first) or positions.shape != (frame.batch, frame.kv_length):
                raise NoRuleError("distances between these positions are not those between the tokens")
            return _rule(inner, frame._replace(positions=positions), first)
        case "chunked_overlay", size, padding:
            if frame.positions is None and frame.kv_offset + frame.kv_length <= size:
                return Rule(Distances())
            return _apart(frame, "chunk", (frame.keys() - padding[:, None]) // size)
        case "blockwise_overlay", blocks:
            return _NOTHING if holds(blocks < 0) else _blocks(frame, frame.look_up(blocks))
    return Rule(Distances(), condition_of(function, frame))


def _apart(frame: Frame, name: str, groups: Tensor) -> Rule:
    frame.require_queries()
    return Rule(Distances(), same(frame.label(name, groups)))


def _blocks(frame: Frame, blocks: Tensor) -> Rule:
    rows, text = frame.rows(), blocks < 0
    if holds(text | (rows < 0) | (rows >= frame.q_length)):  # as when text is generated after an image
        return _NOTHING
    block = frame.label(BLOCK, blocks)
    return Rule(Distances(), f"{same(block)} and {block}[q_pos] >= 0", holds(text | (rows < frame.q_length)))


def _unmake(function: MaskFunction) -> tuple[Any, ...]:
    """The name of the function of masking_utils that made this one, then its arguments in alphabetical order."""
    cells = getattr(function, "__closure__", None)
    if not cells or function.__module__ != masking_utils.__name__:
        return (None,)
    return function.__qualname__.partition(".")[0], *(cell.cell_contents for cell in cells)


def _count_up(positions: Tensor, first: Tensor | None) -> bool:
    by_one = positions.diff() == 1
    return holds(by_one if first is None else by_one | first[:, 1:])
