"""Which keys a row sees, in plain PyTorch: the band, and what narrows it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fmhagen.codegen.spec import conditions, expressions
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Interface, Mask, member_of

HIDING_BIAS = -2.1e38  # at or below which a bias hides its key

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "//": lambda number, divisor: torch.floor_divide(number, divisor.clamp(min=1)),
    "%": lambda number, divisor: torch.remainder(number, divisor.clamp(min=1)),
    "neg": torch.neg,
    "abs": torch.abs,
    "min": torch.minimum,
    "max": torch.maximum,
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
    "==": torch.eq,
    "!=": torch.ne,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
}


class Positions(NamedTuple):
    """These broadcast to (batch, heads, rows, keys)."""

    q: Tensor  # each row's diagonal key
    k: Tensor
    seen: Tensor  # whole in every dimension but the heads
    bias: Tensor | None = None
    listings: Tensor | None = None  # how often a row's indices name the key
    constants: Mapping[str, Tensor] = {}  # by argument
    kept: Tensor | None = None  # dropout's factor for each weight


def is_biased(interface: Interface) -> bool:
    return "attn_mask" in interface.arguments and interface.arguments["attn_mask"].dtype != "bool"


def chooses_keys(interface: Interface) -> bool:
    return "indices" in interface.arguments


def labels_of(interface: Interface) -> list[str]:
    return [name for name in interface.inputs if interface.arguments[name].group == "labels"]


def mask_tensors_of(interface: Interface) -> list[str]:
    return [*labels_of(interface), *(name for name in ("attn_mask", "indices") if name in interface.arguments)]


def positions(mask: Mask, rows: slice, seq_k: int, row_counts: Tensor, key_counts: Tensor) -> Positions:
    """Under the band alone."""
    row_counts, key_counts = row_counts.view(-1, 1, 1, 1), key_counts.view(-1, 1, 1, 1)
    k_pos = torch.arange(seq_k, device=key_counts.device)
    q_pos = torch.arange(rows.start, rows.stop, rows.step or 1, device=key_counts.device).view(1, 1, -1, 1)
    if mask.align == "bottom_right":
        q_pos = q_pos + key_counts - row_counts
    seen = (k_pos < key_counts).expand(-1, -1, q_pos.shape[2], -1)
    if mask.left is not None:
        seen = seen & (k_pos >= q_pos - mask.left)
    if mask.right is not None:
        seen = seen & (k_pos <= q_pos + mask.right)
    return Positions(q_pos, k_pos, seen)


def under_condition(
    band: Positions, where: str, labels: Mapping[str, Tensor], key_counts: Tensor, heads: Tensor
) -> Positions:
    """`labels` are (batch, keys), by argument, and `heads` has the number of each."""
    if not band.seen.numel():
        return band
    nearest = band.q.minimum(key_counts.view(-1, 1, 1, 1) - 1).clamp(min=0)
    values: dict[object, Tensor] = {"q_pos": band.q.int(), "k_pos": band.k.int(), "head": heads.int().view(-1, 1, 1)}
    for name, label in labels.items():
        values[conditions.Label(member_of(name), "k_pos")] = label[:, None, None]
        values[conditions.Label(member_of(name), "q_pos")] = label.gather(1, nearest.flatten(1)).view_as(nearest)
    return band._replace(seen=band.seen & _evaluate(_parsed(where, tuple(map(member_of, labels))), values))


def under_mask(band: Positions, mask: Tensor) -> Positions:
    if mask.dtype == torch.bool:
        return band._replace(seen=band.seen & mask)
    return band._replace(seen=band.seen & ~(mask.float() <= HIDING_BIAS), bias=mask)


def under_indices(band: Positions, indices: Tensor) -> Positions:
    """`indices` are (batch, rows, chosen). Those that name no key are counted in a column past the last."""
    keys = len(band.k)
    columns = indices.where((indices >= 0) & (indices < keys), keys).long()
    counts = indices.new_zeros((*indices.shape[:2], keys + 1)).scatter_add_(2, columns, torch.ones_like(indices))
    listings = counts[:, None, :, :keys]
    return band._replace(seen=band.seen & (listings > 0), listings=listings)


@functools.cache
def _parsed(where: str, labels: tuple[str, ...]) -> conditions.Operation:
    try:
        return conditions.parse(where, labels)
    except expressions.ScoreError as error:
        raise KernelError(f"the module's condition cannot be read: {error}") from None


def _evaluate(term: conditions.Term, values: Mapping[object, Tensor]) -> Tensor:
    """In int32, which wraps."""
    if isinstance(term, conditions.Operation):
        return _OPERATIONS[term.sign](*(_evaluate(operand, values) for operand in term.operands))
    return values["k_pos"].new_full((), term) if isinstance(term, int) else values[term]
