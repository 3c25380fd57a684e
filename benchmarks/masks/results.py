"""What one run measured, as it is stored in JSON."""

from typing import Literal

import pydantic

from benchmarks.results import Timing


class Figure(Timing):
    """One contender in one direction. Its work is that of the visible pairs."""

    graphed: bool  # whether it could be timed from a CUDA graph
    scratch_bytes: int | None = None  # its peak of memory, beyond what it returns


class Measured(pydantic.BaseModel):
    """One row."""

    figures: dict[str, dict[str, Figure]] = {}  # by direction, then by contender
    errors: dict[str, tuple[float, float]] = {}  # by contender: on the original inputs, and on the dequantised ones
    refusals: dict[str, str] = {}  # of the backends that do not take the problem
    failures: dict[str, str] = {}

    @property
    def right(self) -> bool:
        return not (self.failures or any(each.misses for row in self.figures.values() for each in row.values()))


class Results(pydantic.BaseModel):
    format: Literal[1] = 1
    gpu: str = "unknown GPU"
    versions: dict[str, str] = {}
    rows: dict[str, Measured] = {}  # by label
