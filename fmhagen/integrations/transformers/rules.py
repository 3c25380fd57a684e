"""A mask as the kernel takes it: a band, and a `where` condition that narrows it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fmhagen.integrations.transformers.distances import Distances


class NoRuleError(TypeError):
    """No band and no condition says this mask."""


@dataclass(frozen=True)
class Rule:
    seen: Distances
    where: str | None = None
    stays_behind: bool = False  # no query sees past the last one, though the band would let it

    @property
    def sees_ahead(self) -> bool:
        """Whether a key after the last query may be seen."""
        return self.seen.low < 0 and not self.stays_behind

    def __and__(self, other: "Rule") -> "Rule":
        return Rule(self.seen & other.seen, all_of(self.where, other.where), self.stays_behind or other.stays_behind)

    def __or__(self, other: "Rule") -> "Rule":
        if self.where is None and self.seen.is_empty:
            return other
        if other.where is None and other.seen.is_empty:
            return self
        if self.where is None and other.where is None and self.seen.touches(other.seen):
            return Rule(self.seen | other.seen)
        hull = Distances(min(self.seen.low, other.seen.low), max(self.seen.high, other.seen.high))
        return Rule(hull, f"{self.text()} or {other.text()}", not (self.sees_ahead or other.sees_ahead))

    def text(self) -> str:
        """The whole rule as a condition."""
        if self.seen.is_empty:
            return "k_pos < 0"
        low, high = self.seen.low, self.seen.high
        ahead = None if low == -math.inf else "k_pos <= q_pos" if low == 0 else f"q_pos - k_pos >= {low}"
        behind = None if high == math.inf else f"q_pos - k_pos <= {high}"
        return all_of(ahead, behind, self.where) or "k_pos >= 0"


def all_of(*conditions: str | None) -> str | None:
    given = [each for each in conditions if each is not None]
    return " and ".join(f"({each})" if " or " in each and len(given) > 1 else each for each in given) or None


def same(label: str) -> str:
    return f"{label}[q_pos] == {label}[k_pos]"


def holds(conditions: Tensor) -> bool:
    """A meta tensor has no values, and so stands for the plainest inputs."""
    return conditions.is_meta or bool(conditions.all())


class Frame(NamedTuple):
    """The queries and keys of one mask, and the labels that its rule has been given."""

    batch: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    device: torch.device | str
    labels: dict[str, Tensor]
    positions: Tensor | None = (
        None  # what a mask function gets in place of indices, where a row holds several sequences
    )

    def keys(self) -> Tensor:
        """(1 or batch, kv_length): each key as a mask function is told of it."""
        if self.positions is not None:
            return self.positions
        return torch.arange(self.kv_length, device=self.device)[None] + self.kv_offset

    def require_queries(self) -> None:
        first = self.q_offset - self.kv_offset
        if not holds(torch.as_tensor((first >= 0) & (first + self.q_length <= self.kv_length))):
            raise NoRuleError("a query that is not among the keys has no label")

    def rows(self) -> Tensor:
        """The row of the query that each key belongs to. It is negative before the first, and goes on past the last."""
        self.require_queries()
        return torch.arange(self.kv_length, device=self.device) + self.kv_offset - self.q_offset

    def look_up(self, table: Tensor) -> Tensor:
        """`table[batch_idx, kv_idx]`."""
        if table.dim() != 2 or table.shape[0] != self.batch or table.shape[1] < self.kv_offset + self.kv_length:
            raise NoRuleError("the table does not cover the keys")
        return table.to(self.device).gather(1, self.keys().expand(self.batch, -1).long())

    def label(self, name: str, values: Tensor) -> str:
        """Keeps the values, and returns the name that they got."""
        if values.is_floating_point() or not holds(values == values.int()):
            raise NoRuleError("a label is int32")
        if name in self.labels:
            name = f"{name}_{len(self.labels)}"
        self.labels[name] = values.int().expand(self.batch, self.kv_length).contiguous()
        return name
