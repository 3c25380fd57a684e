"""One call of attention, described without its tensors, and a row of such calls that are timed in turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

TORCH = "torch"  # its fastest backend. The results have the backends' names after it
HELD = ", SMs held"  # follows a contender's name
HELD_SMS = 4
ELEMENT_BYTES = 2


class Group(NamedTuple):
    """Sequences of equal lengths. The keys include those of the queries."""

    sequences: int
    queries: int
    keys: int


@dataclass(frozen=True)
class Case:
    """In bf16. A causal mask is bottom-right. A paged batch is ragged too, and a dense one has one group."""

    groups: tuple[Group, ...]
    layout: Literal["dense", "ragged", "paged"] = "paged"
    heads: tuple[int, int] = (32, 8)
    head_dim: int = 128
    causal: bool = True
    v_in_k: int | None = None  # V is so many of K's first columns
    page: int = 16
    table_keys: int = 32768
    spread: float = 1.0  # the standard deviation of the logits
    softcap: float | None = None
    num_splits: int | None = None

    @property
    def head_dim_v(self) -> int:
        return self.v_in_k or self.head_dim

    @property
    def query_counts(self) -> list[int]:
        return [group.queries for group in self.groups for _ in range(group.sequences)]

    @property
    def key_counts(self) -> list[int]:
        return [group.keys for group in self.groups for _ in range(group.sequences)]

    @property
    def flops(self) -> int:
        """Of the two products, over the pairs of a query and a key that it sees."""
        pairs = sum(n * (q * k - self.causal * q * (q - 1) // 2) for n, q, k in self.groups)
        return 2 * pairs * self.heads[0] * (self.head_dim + self.head_dim_v)

    @property
    def bytes_moved(self) -> int:
        """Q, K and V read once, and O written."""
        query = self.heads[0] * (self.head_dim + self.head_dim_v)
        key = self.heads[1] * self.head_dim * (1 if self.v_in_k else 2)
        return ELEMENT_BYTES * sum(n * (q * query + k * key) for n, q, k in self.groups)

    def growth_from(self, smaller: "Case") -> float:
        """In bytes or in operations, whichever grew more."""
        return max(self.flops / smaller.flops, self.bytes_moved / smaller.bytes_moved)


@dataclass(frozen=True)
class Row:
    label: str
    cases: Mapping[str, Case]  # our calls, by their names in the results
    peers: tuple[str, ...] = ()  # they get the first case
    held: bool = False  # whether each contender is also timed with some SMs held by other streams

    @property
    def case(self) -> Case:
        return next(iter(self.cases.values()))
