"""The band of a mask function that a model wrote itself, found by calling it on symbols in place of indices.

The symbols can only be added, subtracted and compared, and refuse what is no statement about q_idx - kv_idx.
So an answer holds for every length, which no sample of the mask's values could show.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch


class _Symbol:
    def __bool__(self) -> NoReturn:
        raise TypeError("a symbol has no one value")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a symbol has no one value")


@dataclass(frozen=True, eq=False)
class Distances(_Symbol):
    """The values of q_idx - kv_idx from `low` to `high`, both included."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    def touches(self, other: "Distances") -> bool:
        return max(self.low, other.low) <= min(self.high, other.high) + 1

    def __and__(self, other: "Distances") -> "Distances":
        return Distances(max(self.low, other.low), min(self.high, other.high))

    def __or__(self, other: "Distances") -> "Distances":
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        if not self.touches(other):
            raise TypeError("there is a gap between the two")
        return Distances(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True, eq=False)
class _Sum(_Symbol):
    """q * q_idx + kv * kv_idx + constant."""

    q: int
    kv: int
    constant: int = 0

    def __add__(self, other: "_Sum | int") -> "_Sum":
        if isinstance(other, int):
            return _Sum(self.q, self.kv, self.constant + other)
        return _Sum(self.q + other.q, self.kv + other.kv, self.constant + other.constant)

    def __neg__(self) -> "_Sum":
        return _Sum(-self.q, -self.kv, -self.constant)

    def __sub__(self, other: "_Sum | int") -> "_Sum":
        return self + -other

    def __abs__(self) -> "_Magnitude":
        return _Magnitude(self)

    def __le__(self, other: "_Sum | int") -> Distances:
        match self - other:
            case _Sum(1, -1, constant):
                return Distances(high=-constant)
            case _Sum(-1, 1, constant):
                return Distances(low=constant)
        raise TypeError("this depends on more than the distance")

    def __lt__(self, other: "_Sum | int") -> Distances:
        return self + 1 <= other

    def __ge__(self, other: "_Sum | int") -> Distances:
        return -self <= -other

    def __gt__(self, other: "_Sum | int") -> Distances:
        return -self < -other


@dataclass(frozen=True, eq=False)
class _Magnitude(_Symbol):
    inner: _Sum

    def __le__(self, limit: int) -> Distances:
        return (self.inner <= limit) & (-self.inner <= limit)

    def __lt__(self, limit: int) -> Distances:
        return self <= limit - 1


def distances_of(function: Callable[..., Any]) -> Distances | None:
    """None if the function does anything else with its arguments."""
    try:
        with torch.device("cpu"):  # where a constant that it makes can be read
            seen = function(_Symbol(), _Symbol(), _Sum(1, 0), _Sum(0, 1))
        if isinstance(seen, Distances):
            return seen
        return Distances() if seen is True or (seen.shape == () and seen.is_cpu and seen) else None
    except (TypeError, AttributeError, IndexError, ValueError, RuntimeError):
        return None
